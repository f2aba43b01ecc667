-- Removes part of what a deleted group left, and finally the group itself.
-- KEYS end with consumers.
-- ARGV: 3 the most messages to remove.
-- Returns 1 if there is more to do, else 0. It never touches a live group.
local topic = require('topic')
local early_reply = topic.open()
if early_reply then return early_reply end

local call, step = redis.call, tonumber(ARGV[3]) or 1
for position, group in ipairs(topic.groups) do
  if group.name == ARGV[2] and group.deleted then
    for _, key in ipairs({ group.queue, group.claimed, group.dead }) do
      local ids = call('ZRANGE', key, 0, step - 1)
      if #ids > 0 then
        topic.clean_up(group, ids)
        call('ZREMRANGEBYRANK', key, 0, #ids - 1)
        return 1
      end
    end
    if topic.drop_unowned(step) > 0 then return 1 end
    call('UNLINK', group.leases, group.failures, group.notes, group.starts)
    for _, consumer in ipairs(call('ZRANGE', KEYS[#KEYS], 0, -1)) do
      if #topic.groups == 1 or string.match(consumer, '^%S*') == group.name then call('ZREM', KEYS[#KEYS], consumer) end
    end
    table.remove(topic.groups, position)
    topic.save_groups()
    topic.delete_if_empty()
    break
  end
end
return 0
