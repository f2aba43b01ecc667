-- Makes a stamped change on up to 1,000 keys. See driver.Change.
-- KEYS end with exporting and the stamps.
-- ARGV: 3 'put', 'replace' or 'cancel'; 4 the stamp; 5 the keys; 6 the most earlier versions of timers to visit;
--       7 the cursor of the last run, or ''; for a put, each key's ID, due time and payload.
-- Returns a list with a cursor if it must run again, else an empty one. Run twice, it stores nothing more.
local topic, stamps, copies, ids = require('topic'), require('stamps'), require('copies'), require('ids')
local early_reply = topic.open()
if early_reply then return early_reply end

local call, later = redis.call, stamps.later
local cancel, stamp, keys, step = ARGV[3] == 'cancel', ARGV[4], topic.split_ids(ARGV[5]), tonumber(ARGV[6]) or 1

--- The timers' earlier versions that this change may withdraw, from the cursor on, and the next cursor.
---@param timers string[]
---@return string[], string?
local function earlier_versions(timers)
  local index, versions, cursor = cancel and topic.letters or topic.redriven, {}, ARGV[7]
  if #timers == 0 or call('EXISTS', index) == 0 then return versions end
  local last_id = string.rep('\255', 16)
  for _, timer in ipairs(timers) do
    if cursor == '' or string.sub(cursor, 1, 16) == timer then
      local from = '(' .. (cursor == '' and timer or cursor)
      cursor = ''
      local entries = call('ZRANGE', index, from, '[' .. timer .. last_id, 'BYLEX', 'LIMIT', 0, step - #versions)
      for _, entry in ipairs(entries) do
        versions[#versions + 1] = string.sub(entry, 17)
        if #versions >= step then return versions, entry end
      end
    end
  end
  return versions
end

--- Stores the messages that no other change outranks. It returns the versions among them, and their timers.
---@return string[], string[]
local function put()
  local all, list, dues, payloads, versions, timers = {}, {}, {}, {}, {}, {}
  for i = 1, #keys do
    if ARGV[5 + 3 * i] ~= keys[i] then all[#all + 1] = ARGV[5 + 3 * i] end
  end
  stamps.load(all)
  for i, key in ipairs(keys) do
    local id = ARGV[5 + 3 * i]
    local timer = key ~= id and key
    if later(stamp, stamps.of(id).copy) and not stamps.withdrawn(id, timer, stamp, false, stamp) then
      stamps.raise(id, 'copy', stamp)
      local n = #list + 1
      list[n], dues[n], payloads[n] = id, ARGV[6 + 3 * i], ARGV[7 + 3 * i]
      if timer then versions[#versions + 1], timers[#timers + 1] = id, timer end
    end
  end
  copies.schedule(list, payloads, dues)
  return versions, timers
end

--- Those of the IDs whose copy has a lower stamp.
---@param list string[]
---@return string[]
local function older(list)
  local found = {}
  for _, id in ipairs(list) do
    if later(stamp, stamps.of(id).copy) then found[#found + 1] = id end
  end
  return found
end

--- Removes messages wherever they are, or with spare_dead from everywhere but the dead letters.
---@param list string[]
---@param spare_dead boolean
local function withdraw(list, spare_dead)
  if #list == 0 then return end
  call('ZREM', topic.scheduled, unpack(list))
  if not spare_dead then
    for _, group in ipairs(topic.groups) do topic.withdraw(group, list) end
    topic.delete(list)
  elseif topic.withdraw_live(list) then
    local entries = topic.letter_entries(list)
    if #entries > 0 then call('ZREM', topic.redriven, unpack(entries)) end
    return -- an export may still remove the letters that it has read, and sees for itself that the rest has gone
  end
  copies.unmark(list)
end

local timers, named, unnamed = {}, {}, {}
stamps.load(keys)
for _, key in ipairs(keys) do
  stamps.raise(key, 'changed', stamp)
  if cancel then stamps.raise(key, 'cancelled', stamp) end
  table.insert(ids.is_timer(key) and timers or ids.has_name(key) and named or unnamed, key)
end

-- A put replaces a timer's last version only in the run that stores the new one.
local versions, cursor = earlier_versions(timers)
if #timers > 0 and (cancel or not cursor) then
  for _, last in ipairs(call('HMGET', topic.timers, unpack(timers))) do
    if last then versions[#versions + 1] = last end
  end
end
stamps.load(versions)

local new_versions, their_timers = {}, {}
if ARGV[3] == 'put' and not cursor then new_versions, their_timers = put() end
withdraw(older(versions), not cancel)
if not cursor then
  withdraw(older(named), false)
  withdraw(unnamed, false)
end
copies.link(new_versions, their_timers, false)
-- The stamps are stored last, since Redis does not roll back a script that fails.
stamps.save()
topic.delete_if_empty()
return { cursor }
