-- What every script on a topic shares. The Go side inlines each module that a script requires.
--
-- KEYS: meta, scheduled, payloads, foreign, producers, timers, versions, letters, redriven;
--       then queue, claimed, leases, failures, dead, notes and starts for each group, in the
--       order of ARGV[1]; then any that the script names itself.
-- ARGV: 1 the list of groups that the caller believes is stored;
--       2 the group that the call concerns, or ''; the rest is the script's own.
--
-- A script that finds another list changes nothing and returns the stored one, as
-- a string, so that the caller can name the right keys. No other reply is a string.
--
-- An ID that has a payload is either in scheduled or with one or more groups,
-- and within a group it is in just one of queue, claimed and dead. Times are Unix
-- microseconds. Redis does not roll back, so an ID is added before it is removed.
--
-- A timer's version is in versions for as long as it has a payload. The last one put is
-- also in timers. Any other lives on only as a dead letter, and is in letters, after its
-- timer's ID. A redrive adds it to redriven too, so that the next put can withdraw it
-- without visiting the letters that are still dead. An import can leave a timer with
-- several live versions, and all but the last are then kept as if they were redriven.
--
-- A group's failures hash also has the fields 'paused' and 'reserved'. The first release
-- deletes that key with the group, so a later group of the same name cannot inherit them.

---@class Group
---@field name string
---@field since number gets what comes due from then on; if deleted, when it was deleted
---@field deleted boolean its keys are still being emptied
---@field queue string
---@field claimed string
---@field leases string
---@field failures string
---@field dead string
---@field notes string
---@field starts string

local FORMAT = '1'
local call = redis.call

---@class Topic
---@field groups Group[]
---@field group Group? the one that ARGV[2] names, unless it is deleted
---@field largest number no payload is longer
local topic = {
  meta = KEYS[1], scheduled = KEYS[2], payloads = KEYS[3], foreign = KEYS[4], producers = KEYS[5],
  timers = KEYS[6], versions = KEYS[7], letters = KEYS[8], redriven = KEYS[9], groups = {},
}

--- Reads the topic's meta hash. If it returns a value, the script must stop and reply with that.
---@return string|table|nil
function topic.open()
  local meta = call('HMGET', topic.meta, 'format', 'groups', 'largest')
  if meta[1] and meta[1] ~= FORMAT then
    return redis.error_reply('FORMAT the topic is stored in format ' .. meta[1]
      .. ', and this version of anydelay reads format ' .. FORMAT)
  end
  if (meta[2] or '') ~= ARGV[1] then return meta[2] or '' end
  topic.largest = tonumber(meta[3]) or 0
  for name, since, state in string.gmatch(ARGV[1], '([^ :]+):(%d+)(%S*)') do
    local k = 9 + 7 * #topic.groups
    local group = {
      name = name, since = tonumber(since), deleted = state ~= '',
      queue = KEYS[k + 1], claimed = KEYS[k + 2], leases = KEYS[k + 3], failures = KEYS[k + 4], dead = KEYS[k + 5],
      notes = KEYS[k + 6], starts = KEYS[k + 7],
    }
    topic.groups[#topic.groups + 1] = group
    if name == ARGV[2] and not group.deleted then topic.group = group end
  end
  return nil
end

---@return table
function topic.no_group() return redis.error_reply('NOGROUP ' .. ARGV[2]) end

--- Formats an integer in full. Lua's own conversion keeps only 14 digits.
---@param n number
---@return string
function topic.format_int(n) return string.format('%.0f', n) end

local started ---@type number?

--- The server's clock, read once a script.
---@return number
function topic.now()
  if not started then
    local time = call('TIME')
    started = time[1] * 1e6 + time[2]
  end
  return started
end

--- The time, but no earlier than any group's creation or deletion. If the clock stepped back,
--- a new message could otherwise be due before its only group began, and be dropped.
---@return number
function topic.clamped_now()
  local now = topic.now()
  for _, group in ipairs(topic.groups) do now = math.max(now, group.since) end
  return now
end

--- What came due before this time belonged to deleted groups alone.
---@return number
function topic.owned_since()
  local first_start, last_end = math.huge, 0
  for _, group in ipairs(topic.groups) do
    if group.deleted then
      last_end = math.max(last_end, group.since)
    else
      first_start = math.min(first_start, group.since)
    end
  end
  return first_start < math.huge and first_start or last_end
end

function topic.save_groups()
  local entries = {}
  for i, group in ipairs(topic.groups) do
    entries[i] = group.name .. ':' .. topic.format_int(group.since) .. (group.deleted and ':deleted' or '')
  end
  call('HSET', topic.meta, 'format', FORMAT, 'groups', table.concat(entries, ' '))
end

---@param size number
function topic.save_largest(size)
  call('HSET', topic.meta, 'format', FORMAT, 'largest', size)
  topic.largest = size
end

function topic.delete_if_empty()
  if #topic.groups == 0 and call('EXISTS', topic.scheduled) == 0 then
    call('UNLINK', topic.meta, topic.producers, topic.timers, topic.versions, topic.letters, topic.redriven)
  end
end

--- A write that changes nothing. WAIT and WAITAOF go by their connection's last write,
--- so after this they also cover an earlier try that another connection made.
function topic.touch() call('HSET', topic.meta, 'format', FORMAT) end

--- Publishes a wake-up: a message is due at this time, for one group or for all.
---@param at string
---@param group Group?
function topic.wake(at, group)
  call('PUBLISH', string.sub(topic.meta, 1, -#'meta' - 1) .. 'wake', group and at .. ' ' .. group.name or at)
end

--- The lowest score of a sorted set and its member, or infinity.
---@param key string
---@return number, string
function topic.first_entry(key)
  local first = call('ZRANGE', key, 0, 0, 'WITHSCORES')
  return tonumber(first[2]) or math.huge, first[1]
end

--- IDs travel as one string, which costs Redis less than an argument each.
---@param packed string
---@return string[]
function topic.split_ids(packed)
  local ids, sub = {}, string.sub
  for i = 1, #packed / 16 do ids[i] = sub(packed, 16 * i - 15, 16 * i) end
  return ids
end

---@param key string
---@param score string
---@param ids string[]
function topic.add(key, score, ids)
  if #ids == 0 then return end
  local args = {}
  for i = 1, #ids do args[2 * i - 1], args[2 * i] = score, ids[i] end
  call('ZADD', key, unpack(args))
end

--- Those of the IDs that are, or are not, in a sorted set.
---@param key string
---@param ids string[]
---@param present boolean
---@return string[]
function topic.filter(key, ids, present)
  if #ids == 0 or call('EXISTS', key) == 0 then return present and {} or ids end
  local scores, kept = call('ZMSCORE', key, unpack(ids)), {}
  for i = 1, #ids do
    if (scores[i] ~= false) == present then kept[#kept + 1] = ids[i] end
  end
  return kept
end

--- Ends a lease, and puts what it still holds at the front of the queue.
---@param group Group
---@param token string
---@return string[] requeued
function topic.end_lease(group, token)
  local ids = string.find(token, '^%d+$') and call('ZRANGE', group.claimed, token, token, 'BYSCORE') or {}
  if #ids > 0 then
    topic.add(group.queue, '0', ids)
    call('ZREM', group.claimed, unpack(ids))
  end
  call('ZREM', group.leases, token)
  return ids
end

--- Deletes what a group knows of the IDs' attempts.
---@param group Group
---@param ids string[] at least one
function topic.forget_attempts(group, ids)
  if call('EXISTS', group.failures, group.notes) == 0 then return end
  call('HDEL', group.failures, unpack(ids))
  if call('EXISTS', group.notes) == 1 then call('HDEL', group.notes, unpack(ids)) end
end

--- Removes the IDs from a group.
---@param group Group
---@param ids string[] at least one
function topic.withdraw(group, ids)
  for _, key in ipairs({ group.queue, group.claimed, group.dead }) do
    if call('EXISTS', key) == 1 then call('ZREM', key, unpack(ids)) end
  end
  topic.forget_attempts(group, ids)
end

--- Those of the IDs that are versions of a timer, and their timers.
---@param ids string[] at least one
---@return string[], string[]
function topic.find_versions(ids)
  local versions, timers = {}, {}
  if call('EXISTS', topic.versions) == 0 then return versions, timers end
  for i, timer in ipairs(call('HMGET', topic.versions, unpack(ids))) do
    if timer then versions[#versions + 1], timers[#timers + 1] = ids[i], timer end
  end
  return versions, timers
end

--- Makes the IDs no longer versions of any timer.
---@param ids string[] at least one
function topic.forget_versions(ids)
  local versions, timers = topic.find_versions(ids)
  if #versions == 0 then return end
  local ended, letters = {}, {}
  for i, latest in ipairs(call('HMGET', topic.timers, unpack(timers))) do
    if latest == versions[i] then
      ended[#ended + 1] = timers[i]
    else
      letters[#letters + 1] = timers[i] .. versions[i]
    end
  end
  if #ended > 0 then call('HDEL', topic.timers, unpack(ended)) end
  if #letters > 0 then
    call('ZREM', topic.letters, unpack(letters))
    call('ZREM', topic.redriven, unpack(letters))
  end
  call('HDEL', topic.versions, unpack(versions))
end

--- Those of the IDs that are versions of a timer, as entries for letters or redriven.
---@param ids string[] at least one
---@return string[]
function topic.letter_entries(ids)
  local entries, timers = topic.find_versions(ids)
  for i = 1, #entries do entries[i] = timers[i] .. entries[i] end
  return entries
end

--- Removes up to count of the timers' entries from letters or redriven, and returns their versions.
---@param key string
---@param timers string[]
---@param count number
---@return string[]
function topic.pop_versions(key, timers, count)
  local versions = {}
  if call('EXISTS', key) == 0 then return versions end
  local last_id = string.rep('\255', 16)
  for _, timer in ipairs(timers) do
    local found = call('ZRANGE', key, '[' .. timer, '[' .. timer .. last_id, 'BYLEX', 'LIMIT', 0, count - #versions)
    if #found > 0 then call('ZREM', key, unpack(found)) end
    for _, entry in ipairs(found) do versions[#versions + 1] = string.sub(entry, 17) end
    if #versions >= count then break end
  end
  return versions
end

--- Deletes what the topic keeps for messages that no group has, or will get.
---@param ids string[]
function topic.delete(ids)
  if #ids == 0 then return end
  call('HDEL', topic.payloads, unpack(ids))
  topic.forget_versions(ids)
end

--- Removes IDs that are not in scheduled from every group, but for their dead letters.
---@param ids string[] at least one
---@return boolean any_dead
function topic.withdraw_live(ids)
  local unowned = ids
  for _, group in ipairs(topic.groups) do
    local live = topic.filter(group.dead, ids, false)
    if #live > 0 then topic.withdraw(group, live) end
    if #live < #ids then unowned = topic.filter(group.dead, unowned, false) end
  end
  topic.delete(unowned)
  return #unowned < #ids
end

--- Cleans up after IDs that have left a group, and deletes the payloads that no other group has.
--- Checking the other groups needs no memory, unlike a reference count, and cannot drift.
---@param group Group
---@param ids string[] at least one
function topic.clean_up(group, ids)
  topic.forget_attempts(group, ids)
  for _, other in ipairs(topic.groups) do
    if other ~= group then
      ids = topic.filter(other.queue, ids, false)
      ids = topic.filter(other.claimed, ids, false)
      ids = topic.filter(other.dead, ids, false)
    end
  end
  topic.delete(ids)
end

--- Deletes up to count messages that belonged to deleted groups alone.
---@param count integer
---@return integer dropped
function topic.drop_unowned(count)
  local since = topic.owned_since()
  if since == 0 then return 0 end
  local ids = call('ZRANGE', topic.scheduled, '-inf', '(' .. topic.format_int(since), 'BYSCORE', 'LIMIT', 0, count)
  if #ids > 0 then
    topic.delete(ids)
    call('ZREMRANGEBYRANK', topic.scheduled, 0, #ids - 1)
  end
  return #ids
end

--- The first IDs, up to and including the one whose payload reaches max_bytes.
---@param ids string[]
---@param max_bytes number
---@return string[]
function topic.limit_bytes(ids, max_bytes)
  if topic.largest > 0 and (#ids - 1) * topic.largest < max_bytes then return ids end
  for i = 1, #ids - 1 do
    max_bytes = max_bytes - call('HSTRLEN', topic.payloads, ids[i])
    if max_bytes <= 0 then return { unpack(ids, 1, i) } end
  end
  return ids
end

--- The IDs, their payloads unless omitted, and their entries in failures and notes if the group has any.
---@param group Group
---@param ids string[]
---@param omit_payloads boolean?
---@return table
function topic.read(group, ids, omit_payloads)
  if #ids == 0 then return { {}, {}, {}, {} } end
  local failures, notes = {}, {}
  if call('EXISTS', group.failures, group.notes) > 0 then
    failures = call('HMGET', group.failures, unpack(ids))
    if call('EXISTS', group.notes) == 1 then notes = call('HMGET', group.notes, unpack(ids)) end
  end
  return { ids, omit_payloads and {} or call('HMGET', topic.payloads, unpack(ids)), failures, notes }
end

return topic
