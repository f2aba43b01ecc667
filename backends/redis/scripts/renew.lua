-- Extends leases, and finds which of up to 1,000 claims they no longer hold.
-- ARGV: for each lease its token, its new length or '' to leave it, and IDs.
-- Returns for each lease 0 if it has ended, else the positions of the IDs, from 0,
-- that were withdrawn; and last 1 if the group is paused, else 0.
local topic = require('topic')
local early_reply = topic.open()
if early_reply then return early_reply end

local call, group = redis.call, topic.group
local now, reply = topic.now(), {}
for a = 3, #ARGV, 3 do
  local token, length = ARGV[a], ARGV[a + 1]
  if group and call('ZSCORE', group.leases, token) then
    if length ~= '' then call('ZADD', group.leases, topic.format_int(now + length), token) end
    local withdrawn = {}
    for i, owner in ipairs(call('ZMSCORE', group.claimed, unpack(topic.split_ids(ARGV[a + 2])))) do
      if owner ~= token then withdrawn[#withdrawn + 1] = i - 1 end
    end
    reply[#reply + 1] = withdrawn
  else
    reply[#reply + 1] = 0
  end
end
reply[#reply + 1] = group and call('HEXISTS', group.failures, 'paused') or 0
return reply
