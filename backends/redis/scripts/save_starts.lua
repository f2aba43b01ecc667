-- Replaces a consumer's entry in its group's starts.
-- ARGV: 3 the consumer; 4 the entry, or '' to delete it.
local topic = require('topic')
local early_reply = topic.open()
if early_reply then return early_reply end
local group = topic.group
if not group then return topic.no_group() end

if ARGV[4] == '' then return redis.call('HDEL', group.starts, ARGV[3]) end
return redis.call('HSET', group.starts, ARGV[3], topic.format_int(topic.now()) .. ' ' .. ARGV[4])
