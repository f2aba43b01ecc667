-- Reads a page from each of some sets, and keeps the messages whose time is still ahead.
-- ARGV: 3 the most entries to look at in each; 4 the most bytes of payloads, or 0 for no payloads;
--       then for each set its name and a cursor.
--   scheduled  what no group has yet
--   queue      what the group may claim later
--   released   what a consumer has handed back to the front of the queue
--   claimed    what the group's consumers hold
-- Returns the time, and for each set the next cursor and topic.read of the messages.
local topic, pages, ids = require('topic'), require('pages'), require('ids')
local early_reply = topic.open()
if early_reply then return early_reply end
local group = topic.group
if ARGV[2] ~= '' and not group then return topic.no_group() end

local now, count, max_bytes = topic.now(), tonumber(ARGV[3]) or 1, tonumber(ARGV[4]) or 0

---@type table<string, Range>
local ranges = { scheduled = { key = topic.scheduled, above = now } }
if group then
  ranges.queue = { key = group.queue, above = now }
  ranges.released = { key = group.queue, up_to = 0 }
  ranges.claimed = { key = group.claimed }
end

local reply = { now } ---@type any[]
for a = 5, #ARGV, 3 do
  local range = ranges[ARGV[a]]
  local members, more = pages.members(range, ARGV[a + 1], ARGV[a + 2], count)
  local failures = group and #members > 0 and redis.call('HMGET', group.failures, unpack(members)) or {}
  local ahead, last = {}, members[#members]
  for i, id in ipairs(members) do
    if #id == 16 and ids.start(id, failures[i]) > now then ahead[#ahead + 1] = id end
  end
  local fitting = max_bytes > 0 and pages.fit(ahead, max_bytes) or ahead
  if #fitting < #ahead then last, more = fitting[#fitting], true end
  reply[#reply + 1] = pages.cursor(range, last, more)
  reply[#reply + 1] = pages.read(group, fitting, max_bytes == 0)
end
return reply
