-- Deletes every message at once. UNLINK frees the memory in the background. Leases stay,
-- so that their consumers learn that the claims were withdrawn.
-- KEYS end with purged and exporting.
-- ARGV: 3 the client; 4 the number of its call, which rises.
-- Run twice, or after a later call of that client, it spares what has been put since.
local topic, expiring = require('topic'), require('expiring')
local early_reply = topic.open()
if early_reply then return early_reply end

local call, purged, exporting = redis.call, KEYS[#KEYS - 1], KEYS[#KEYS]
expiring.check(purged)
if (tonumber(call('HGET', purged, ARGV[3])) or 0) < tonumber(ARGV[4]) then
  expiring.set(purged, { 'at', topic.format_int(topic.now()), ARGV[3], ARGV[4] })
  for _, group in ipairs(topic.groups) do
    local settings = call('HMGET', group.failures, 'paused', 'reserved')
    call('UNLINK', group.queue, group.claimed, group.dead, group.failures, group.notes)
    if settings[1] then call('HSET', group.failures, 'paused', settings[1]) end
    if settings[2] then call('HSET', group.failures, 'reserved', settings[2]) end
  end
  call('UNLINK', topic.scheduled, topic.payloads, exporting)
  call('UNLINK', topic.timers, topic.versions, topic.letters, topic.redriven)
end
topic.touch()
topic.delete_if_empty()
return 1
