-- Pauses or resumes a group. Consumers that have seen the pause keep asking, so resuming wakes nobody.
-- ARGV: 3 '1' to pause.
local topic = require('topic')
local early_reply = topic.open()
if early_reply then return early_reply end
local group = topic.group
if not group then return topic.no_group() end

if ARGV[3] == '1' then
  redis.call('HSET', group.failures, 'paused', 1)
else
  redis.call('HDEL', group.failures, 'paused')
end
topic.touch()
return 1
