-- Reads a group's starts, and deletes the entries that are old or damaged.
-- Returns each consumer and its entry.
local topic = require('topic')
local early_reply = topic.open()
if early_reply then return early_reply end
local group = topic.group
if not group then return topic.no_group() end

local ENTRY_TTL = 24 * 3600e6

local stored, reply = redis.call('HGETALL', group.starts), {}
for i = 1, #stored, 2 do
  local saved, entry_at = string.match(stored[i + 1], '^(%d+) ()')
  if saved and topic.now() - saved < ENTRY_TTL then
    reply[#reply + 1] = stored[i]
    reply[#reply + 1] = string.sub(stored[i + 1], entry_at)
  else
    redis.call('HDEL', group.starts, stored[i])
  end
end
return reply
