-- Says that a consumer is in its group, or has left it, and forgets those that have gone silent.
-- KEYS end with consumers.
-- ARGV: 3 the consumer's member there; 4 until when it counts, or 0 if it leaves.
local topic = require('topic')
local early_reply = topic.open()
if early_reply then return early_reply end

local call, key = redis.call, KEYS[#KEYS]
call('ZREMRANGEBYSCORE', key, '-inf', topic.format_int(topic.now()))
if ARGV[4] == '0' or not topic.group then return call('ZREM', key, ARGV[3]) end
return call('ZADD', key, ARGV[4], ARGV[3])
