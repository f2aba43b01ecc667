-- Reserves a span of a group's time, after its last reservation.
-- ARGV: 3 the earliest start; 4 the latest; 5 the span's length; 6 a last reservation that
--       ends after this time is ignored, or ''.
-- Returns the start, which is after the latest if nothing was reserved. Run twice, it wastes a span.
local topic = require('topic')
local early_reply = topic.open()
if early_reply then return early_reply end
local group = topic.group
if not group then return topic.no_group() end

local reserved = tonumber(redis.call('HGET', group.failures, 'reserved')) or 0
if reserved > (tonumber(ARGV[6]) or math.huge) then reserved = 0 end
local start = math.max(reserved, tonumber(ARGV[3]) or 0)
if start <= tonumber(ARGV[4]) then redis.call('HSET', group.failures, 'reserved', topic.format_int(start + ARGV[5])) end
return start
