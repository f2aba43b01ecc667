-- Reports on a topic, in a time that does not follow its backlog.
-- KEYS end with consumers.
-- Returns 1 if the topic exists; how many messages are kept; how many copies it has in any state;
-- and for each group its name, due, lateness, dead, consumers, and 1 if it is paused.
local topic, ids = require('topic'), require('ids')
local early_reply = topic.open()
if early_reply then return early_reply end

local call, format_int = redis.call, topic.format_int
local now = topic.clamped_now()

local consumers = {}
for _, consumer in ipairs(call('ZRANGE', KEYS[#KEYS], format_int(topic.now()), '+inf', 'BYSCORE')) do
  local name = string.match(consumer, '^%S*')
  consumers[name] = (consumers[name] or 0) + 1
end

---@param group Group
---@return number due, number lateness
local function backlog(group)
  local due, earliest = 0, now
  --- Adds a range of scores. Unless they are times, the first member has to tell its own.
  local function add(key, from, to, scores_are_times)
    local first = call('ZRANGE', key, from, to, 'BYSCORE', 'LIMIT', 0, 1, 'WITHSCORES')
    if #first == 0 then return end
    local at = scores_are_times and tonumber(first[2]) or ids.start(first[1], call('HGET', group.failures, first[1]))
    due, earliest = due + call('ZCOUNT', key, from, to), at > 0 and math.min(earliest, at) or earliest
  end
  add(topic.scheduled, format_int(group.since), format_int(now), true)
  add(group.queue, '(0', format_int(now), true)
  add(group.queue, '-inf', '0', false)
  -- Nobody holds the claims of an expired lease, and only a consumer's next claim would requeue them.
  local most = math.ceil(500 / #topic.groups)
  for _, token in ipairs(call('ZRANGE', group.leases, '-inf', format_int(topic.now()), 'BYSCORE', 'LIMIT', 0, most)) do
    if string.find(token, '^%d+$') then add(group.claimed, token, token, false) end
  end
  return due, now - earliest
end

local owned_since = topic.owned_since()
local owned = owned_since > 0 and format_int(owned_since) or '-inf'
local copies, groups = call('ZCOUNT', topic.scheduled, owned, '+inf'), {}
for _, group in ipairs(topic.groups) do
  if not group.deleted then
    local dead, due, lateness = call('ZCARD', group.dead), backlog(group)
    local paused = call('HEXISTS', group.failures, 'paused')
    groups[#groups + 1] = { group.name, due, lateness, dead, consumers[group.name] or 0, paused }
    copies = copies + call('ZCARD', group.queue) + call('ZCARD', group.claimed) + dead
  end
end
local kept = #groups == 0 and call('ZCOUNT', topic.scheduled, owned, format_int(now)) or 0
return { call('EXISTS', topic.meta), kept, copies, groups }
