-- A module: stores the copies that two-broker calls and imports bring.
-- KEYS end with exporting and the stamps.
local topic, stamps, ids = require('topic'), require('stamps'), require('ids')
local call = redis.call

local copies = {}

--- Keeps an export that has read these IDs from removing them, since they are no longer what it read.
---@param list string[]
function copies.unmark(list)
  local exporting = KEYS[#KEYS - stamps.KEY_COUNT]
  if #list > 0 and call('EXISTS', exporting) == 1 then call('HDEL', exporting, unpack(list)) end
end

--- Stores payloads, and returns how many are of new IDs.
---@param list string[] at least one
---@param payloads string[]
---@return integer
function copies.save_payloads(list, payloads)
  local fields, largest = {}, 1
  for i = 1, #list do
    local payload = payloads[i]
    fields[2 * i - 1], fields[2 * i] = list[i], payload
    if #payload > largest then largest = #payload end
  end
  if largest > topic.largest then topic.save_largest(largest) end
  return call('HSET', topic.payloads, unpack(fields))
end

--- Stores messages for every group, each in place of any other with its ID.
---@param list string[]
---@param payloads string[]
---@param dues string[]
function copies.schedule(list, payloads, dues)
  if #list == 0 then return end
  local now, earliest, entries = topic.clamped_now(), math.huge, {}
  local published = topic.format_int(now)
  for i = 1, #list do
    local due = ids.due(list[i])
    entries[2 * i - 1], entries[2 * i] = due < now and published or dues[i], list[i]
    if due < earliest then earliest = due end
  end
  if earliest < topic.first_entry(topic.scheduled) then topic.wake(topic.format_int(earliest)) end
  local new = copies.save_payloads(list, payloads)
  call('ZADD', topic.scheduled, unpack(entries))
  if new < #list then
    for _, group in ipairs(topic.groups) do topic.withdraw(group, list) end
  end
  copies.unmark(list)
end

--- Makes a live version its timer's last. The one before stays, where the next replacement finds it.
---@param timer string
---@param version string
---@param previous string|false
local function supersede(timer, version, previous)
  if previous and call('HEXISTS', topic.payloads, previous) == 0 then
    call('HDEL', topic.versions, previous) -- the first release left it behind
  elseif previous then
    call('ZADD', topic.letters, 0, timer .. previous)
    call('ZADD', topic.redriven, 0, timer .. previous)
  end
  if call('ZREM', topic.letters, timer .. version) == 1 then call('ZREM', topic.redriven, timer .. version) end
end

--- Lists stored messages under their timers, and withdraws no other version.
---@param versions string[]
---@param timers string[] of each version
---@param dead boolean
function copies.link(versions, timers, dead)
  if #versions == 0 then return end
  local stored, last = call('HMGET', topic.timers, unpack(timers)), {}
  local by_version, by_timer, letters = {}, {}, {}
  for i = 1, #versions do by_version[2 * i - 1], by_version[2 * i] = versions[i], timers[i] end
  local any_known = call('HSET', topic.versions, unpack(by_version)) < #versions
  for i, version in ipairs(versions) do
    local timer = timers[i]
    local previous = last[timer] or stored[i]
    if previous ~= version and dead then
      letters[#letters + 1] = timer .. version
    elseif previous ~= version then
      if previous or any_known then supersede(timer, version, previous) end
      last[timer], by_timer[#by_timer + 1] = version, timer
      by_timer[#by_timer + 1] = version
    end
  end
  if #by_timer > 0 then call('HSET', topic.timers, unpack(by_timer)) end
  topic.add(topic.letters, '0', letters)
end

return copies
