-- Stores up to 1,000 copies from another broker, all for one group or all for every group. See driver.Mover.
-- KEYS end with purged, exporting and the stamps.
-- ARGV: 3 the time before which changes do not matter; 4 the same as a stamp; 5 the groups that must exist;
--       6 '1' for dead letters; 7 the copies' stamps; 8 their timers, with zeros for none, or '' if none has one;
--       then for each its ID, its time and its payload, and with a group its entries in failures and notes, or ''.
local topic, stamps, copies = require('topic'), require('stamps'), require('copies')
local delivery, ids = require('delivery'), require('ids')
local early_reply = topic.open()
if early_reply then return early_reply end

local MAX_AGE, PURGE_MARGIN, NO_TIMER = 120e6, 2e6, string.rep('\0', 16)

local call, group, dead = redis.call, topic.group, ARGV[6] == '1'
local since, purged_at = tonumber(ARGV[3]) or 0, tonumber(call('HGET', KEYS[#KEYS - stamps.KEY_COUNT - 1], 'at'))
if topic.now() - since > MAX_AGE then return redis.error_reply('STALE the messages were read too long ago') end
if purged_at and since < purged_at + PURGE_MARGIN then
  return redis.error_reply('STALE the topic has just been purged')
end
local live = {}
for _, other in ipairs(topic.groups) do live[other.name] = not other.deleted end
for name in string.gmatch(ARGV[5], '%S+') do
  if not live[name] then return redis.error_reply('NOGROUP ' .. name) end
end

local width = group and 5 or 3
local all, timer_of, all_timers = {}, {}, {}
for i = 1, (#ARGV - 8) / width do all[i] = ARGV[9 + width * (i - 1)] end
for i, timer in ipairs(topic.split_ids(ARGV[8])) do
  if timer ~= NO_TIMER then timer_of[i], all_timers[#all_timers + 1] = timer, timer end
end
stamps.load(all)
stamps.load(all_timers)

--- Gives a scheduled message to its groups now, since an ID cannot be both there and with one of them.
---@param id string
local function hand_out(id)
  local score = call('ZSCORE', topic.scheduled, id)
  local at = tonumber(score) or 0
  for _, other in ipairs((delivery.recipients(at, at))) do call('ZADD', other.queue, score, id) end
  call('ZREM', topic.scheduled, id)
end

--- For each of the IDs that a group already has, the set that it is in.
---@param owner Group
---@return table<string, string>
local function find_in_group(owner)
  local places = {}
  for _, key in ipairs({ owner.queue, owner.claimed, owner.dead }) do
    for _, id in ipairs(topic.filter(key, all, true)) do places[id] = key end
  end
  return places
end

--- Whether what the group already has of an ID stays, in place of the imported copy. A live copy is worth
--- more than a dead one, and one that a consumer holds would otherwise run twice at once.
---@param owner Group
---@param place string
---@param id string
---@param payload string
---@return boolean
local function stays(owner, place, id, payload)
  if place == owner.dead or place == owner.queue and not dead then return false end
  return call('HGET', topic.payloads, id) == payload
end

local places = {}
if group then
  for _, id in ipairs(topic.filter(topic.scheduled, all, true)) do
    if call('ZSCORE', topic.scheduled, id) then hand_out(id) end
  end
  places = find_in_group(group)
end

local list, times, payloads, positions, versions, timers, arrived = {}, {}, {}, {}, {}, {}, {}
local any_stamps = stamps.any()
for i, id in ipairs(all) do
  local timer, a = timer_of[i] or false, 9 + width * (i - 1)
  local stamped = timer or ids.has_name(id)
  local stamp = (stamped or any_stamps) and string.sub(ARGV[7], 12 * i - 11, 12 * i) or stamps.NONE
  if not (any_stamps and stamps.withdrawn(id, timer, stamp, dead, ARGV[4])) then
    -- Groups share a payload, so one with a higher stamp stays even when this group gets its copy.
    local newer = stamped and stamps.later(stamps.of(id).copy, stamp) and call('HGET', topic.payloads, id)
    local place, wanted = places[id], not newer
    if group then
      arrived[#arrived + 1] = id
      wanted = not place or not newer and not stays(group, place, id, ARGV[a + 2])
    end
    if wanted then
      local n = #list + 1
      list[n], times[n], payloads[n], positions[n] = id, ARGV[a + 1], newer or ARGV[a + 2], a
      if timer then versions[#versions + 1], timers[#timers + 1] = id, timer end
    end
    if stamped then stamps.raise(id, 'copy', stamp) end
  end
end

---@param owner Group
local function store_in_group(owner)
  local entries, failures, notes, earliest = {}, {}, {}, math.huge
  for i, id in ipairs(list) do
    local failure, note = ARGV[positions[i] + 3], ARGV[positions[i] + 4]
    entries[2 * i - 1], entries[2 * i] = dead and '0' or times[i], id
    earliest = math.min(earliest, tonumber(times[i]) or 0)
    if failure ~= '' then failures[#failures + 1], failures[#failures + 2] = id, failure end
    if note ~= '' then notes[#notes + 1], notes[#notes + 2] = id, note end
  end
  if not dead and earliest < topic.first_entry(owner.queue) then topic.wake(topic.format_int(earliest), owner) end
  copies.save_payloads(list, payloads)
  if next(places) then topic.withdraw(owner, list) else topic.forget_attempts(owner, list) end
  if #failures > 0 then call('HSET', owner.failures, unpack(failures)) end
  if #notes > 0 then call('HSET', owner.notes, unpack(notes)) end
  call('ZADD', dead and owner.dead or owner.queue, unpack(entries))
end

if not group then
  copies.schedule(list, payloads, times)
elseif #list > 0 then
  store_in_group(group)
end
copies.unmark(arrived)
copies.link(versions, timers, dead)
stamps.save()
topic.touch()
topic.delete_if_empty()
return #list
