-- Claims messages under a new lease. On the way it ends expired leases, and hands
-- scheduled messages to the groups that existed when they came due.
-- ARGV: 3 the lease's token; 4 its length; 5 claim what is due by this time;
--       6 at most this many messages; 7 and bytes; 8 the most to move in one step;
--       9 is 1 if the link is slow.
-- Returns the next due time (0 for now, -1 for none), the time until the next
-- lease expires (-1 for none), the time claimed up to, and topic.read of the claims.
-- A large claim comes without payloads, which are cheaper to read outside Lua,
-- unless the link is slow: then the second round trip would cost more.
-- For a paused group it claims nothing, and returns 0.
-- Run again with the same token, it returns the claims that the lease still holds, with payloads.
local topic, delivery = require('topic'), require('delivery')
local early_reply = topic.open()
if early_reply then return early_reply end
local group = topic.group
if not group then return topic.no_group() end

local call, format_int = redis.call, topic.format_int
local token = ARGV[3]
local max_count, max_bytes, step = tonumber(ARGV[6]) or 1, tonumber(ARGV[7]) or 1, tonumber(ARGV[8]) or 1
local now = topic.now()
local horizon = math.max(topic.clamped_now(), tonumber(ARGV[5]) or 0)

local next_expiry = topic.first_entry(group.leases)
if next_expiry < math.huge and call('ZSCORE', group.leases, token) then
  return { 0, -1, horizon, topic.read(group, call('ZRANGE', group.claimed, token, token, 'BYSCORE')) }
end
if call('HEXISTS', group.failures, 'paused') == 1 then return 0 end
if next_expiry <= now then next_expiry = delivery.end_expired_leases(group, step) end

---@param ids string[] at least one
local function lease(ids)
  call('ZADD', group.leases, format_int(now + ARGV[4]), token)
  topic.add(group.claimed, token, ids)
end

--- Moves the first scheduled messages to their groups. With direct, this group's
--- share skips its queue and is claimed, which saves a third of the work.
---@param due number the first one's score
---@param direct boolean
---@return string[] claimed
local function move(due, direct)
  local groups, last = delivery.recipients(due, horizon)
  if #groups == 0 then
    topic.drop_unowned(step)
    return {}
  end
  local limit = direct and max_count or step
  local ids = call('ZRANGE', topic.scheduled, '-inf', format_int(last), 'BYSCORE', 'LIMIT', 0, limit)
  if #ids == 0 then return ids end
  if direct then
    ids = topic.limit_bytes(ids, max_bytes)
    lease(ids)
  end
  if not direct or #groups > 1 then delivery.enqueue_first(#ids, groups, direct and group or nil) end
  call('ZREMRANGEBYRANK', topic.scheduled, 0, #ids - 1)
  return direct and ids or {}
end

local ids = {}
local next_scheduled, next_queued = topic.first_entry(topic.scheduled), topic.first_entry(group.queue)
if next_scheduled <= horizon then
  ids = move(next_scheduled, next_queued > horizon and group.since <= next_scheduled)
  next_scheduled, next_queued = topic.first_entry(topic.scheduled), topic.first_entry(group.queue)
end
if #ids == 0 and next_queued <= horizon then
  -- Claim ahead only up to the first message that is still in scheduled, so as not to overtake it.
  local last = math.min(horizon, math.max(next_scheduled, now))
  ids = call('ZRANGE', group.queue, '-inf', format_int(last), 'BYSCORE', 'LIMIT', 0, max_count)
  ids = topic.limit_bytes(ids, max_bytes)
  if #ids > 0 then
    lease(ids)
    call('ZREMRANGEBYRANK', group.queue, 0, #ids - 1)
    next_queued = topic.first_entry(group.queue)
  end
end

local next_due = math.min(next_scheduled, next_queued)
return {
  next_due <= now and 0 or next_due < 2 ^ 53 and next_due or -1,
  next_expiry < 2 ^ 53 and math.max(next_expiry - now, 0) or -1,
  horizon,
  topic.read(group, ids, ARGV[9] ~= '1' and #ids * topic.largest >= 32768),
}
