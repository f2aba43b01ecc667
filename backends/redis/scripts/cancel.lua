-- Deletes up to 1,000 messages and timers, wherever they are.
-- ARGV: 3 the messages' IDs; 4 the timers' IDs; 5 the most dead letters of timers to delete;
--       6 '1' if the caller will wait for replicas or the disk.
-- Returns 1 if the timers may have more dead letters, so that it must run again, else 0.
local topic = require('topic')
local early_reply = topic.open()
if early_reply then return early_reply end

local call, step = redis.call, tonumber(ARGV[5]) or 1
local ids, timers, letters = topic.split_ids(ARGV[3]), topic.split_ids(ARGV[4]), {}
if #timers > 0 then
  for _, latest in ipairs(call('HMGET', topic.timers, unpack(timers))) do
    if latest then ids[#ids + 1] = latest end
  end
  letters = topic.pop_versions(topic.letters, timers, step)
  for _, letter in ipairs(letters) do ids[#ids + 1] = letter end
end
if #ids > 0 then
  for _, group in ipairs(topic.groups) do topic.withdraw(group, ids) end
  call('ZREM', topic.scheduled, unpack(ids))
  topic.delete(ids)
end
if ARGV[6] == '1' then topic.touch() end
topic.delete_if_empty()
return #letters >= step and 1 or 0
