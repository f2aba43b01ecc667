-- Does a step of what a claim would: it hands what is due to the groups' queues, and ends expired leases.
-- ARGV: 3 hand out what is due by this time, or '' for now; 4 the most messages.
-- Returns that time if there may be more to do, else 0.
local topic, delivery = require('topic'), require('delivery')
local early_reply = topic.open()
if early_reply then return early_reply end

local call, horizon, step = redis.call, tonumber(ARGV[3]) or topic.clamped_now(), tonumber(ARGV[4]) or 1
for _, group in ipairs(topic.groups) do
  if not group.deleted and topic.first_entry(group.leases) <= math.min(horizon, topic.now()) then
    delivery.end_expired_leases(group, step)
    return horizon
  end
end

local due = topic.first_entry(topic.scheduled)
if due > horizon then return 0 end
local groups, last = delivery.recipients(due, horizon)
if #groups == 0 then return topic.drop_unowned(step) > 0 and horizon or 0 end
local count = math.min(call('ZCOUNT', topic.scheduled, '-inf', topic.format_int(last)), step)
if count == 0 then return 0 end
delivery.enqueue_first(count, groups)
call('ZREMRANGEBYRANK', topic.scheduled, 0, count - 1)
return horizon
