-- Finds the copies of one message that are not dead.
-- ARGV: 3 a message's ID or a timer's; 4 the timer's version to read, or '' for the last one put;
--       5 '1' to leave out the payload.
-- Returns the time; the timer's next version that may be live, or ''; the payload;
-- and for each copy its group, or '' if it is scheduled, and topic.read of it without the payload.
local topic, pages, ids = require('topic'), require('pages'), require('ids')
local early_reply = topic.open()
if early_reply then return early_reply end

local call = redis.call
local id, next_version = ARGV[3], ''
if ids.is_timer(id) then
  local last = '[' .. id .. string.rep('\255', 16)
  local entries = call('ZRANGE', topic.redriven, '(' .. id .. ARGV[4], last, 'BYLEX', 'LIMIT', 0, 1)
  next_version = string.sub(entries[1] or '', 17)
  id = ARGV[4] ~= '' and ARGV[4] or call('HGET', topic.timers, id) or id
end

local copies = {}
if call('ZSCORE', topic.scheduled, id) then
  copies = { '', pages.read(nil, { id }, true) }
else
  for _, group in ipairs(topic.groups) do
    if not group.deleted and (call('ZSCORE', group.queue, id) or call('ZSCORE', group.claimed, id)) then
      copies[#copies + 1] = group.name
      copies[#copies + 1] = pages.read(group, { id }, true)
    end
  end
end
return { topic.now(), next_version, ARGV[5] ~= '1' and call('HGET', topic.payloads, id) or '', copies }
