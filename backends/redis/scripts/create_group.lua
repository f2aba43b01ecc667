-- Creates a group unless it exists.
-- ARGV: 3 '1' if the caller will wait for replicas or the disk.
-- Returns 1, or 0 if a deleted group of that name must be purged first.
local topic = require('topic')
local early_reply = topic.open()
if early_reply then return early_reply end
if ARGV[3] == '1' then topic.touch() end
if topic.group then return 1 end

local since = topic.clamped_now()
local first = true
for _, group in ipairs(topic.groups) do
  if group.name == ARGV[2] then return 0 end
  first = first and group.deleted
end
if first then since = topic.owned_since() end
table.insert(topic.groups, { name = ARGV[2], since = since, deleted = false })
topic.save_groups()
return 1
