-- Counts messages.
-- Returns scheduled, kept, and for each group its name, due, dead and retrying.
local topic = require('topic')
local early_reply = topic.open()
if early_reply then return early_reply end

local call, format_int = redis.call, topic.format_int
local now = format_int(topic.clamped_now())

--- Counts what a group's queue holds for later. First attempts are there too, just before they are due.
--- It tells those apart among a bounded number, so under a burst the count can be too high.
---@param group Group
---@return number
local function count_retrying(group)
  local attempted = call('HLEN', group.failures)
  if attempted == 0 then return 0 end
  local count = call('ZCOUNT', group.queue, '(' .. now, '+inf')
  local soon, most = format_int(now + 2e6), math.ceil(1000 / #topic.groups)
  for _, id in ipairs(call('ZRANGE', group.queue, '(' .. now, soon, 'BYSCORE', 'LIMIT', 0, most)) do
    count = count - 1 + call('HEXISTS', group.failures, id)
  end
  return math.min(count, attempted)
end

local groups = {}
for _, group in ipairs(topic.groups) do
  if not group.deleted then
    local due = call('ZCOUNT', topic.scheduled, format_int(group.since), now)
      + call('ZCOUNT', group.queue, '-inf', now) + call('ZCARD', group.claimed)
    groups[#groups + 1] = { group.name, due, call('ZCARD', group.dead), count_retrying(group) }
  end
end
local kept = #groups == 0 and call('ZCOUNT', topic.scheduled, format_int(topic.owned_since()), now) or 0
return { call('ZCOUNT', topic.scheduled, '(' .. now, '+inf'), kept, groups }
