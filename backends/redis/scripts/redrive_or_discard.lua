-- Redrives or discards up to 1,000 dead letters.
-- ARGV: 3 'redrive' or 'discard'; 4 the IDs; 5 the caller's time.
-- Returns how many of them were dead letters. Run twice, it finds none.
local topic = require('topic')
local early_reply = topic.open()
if early_reply then return early_reply end
local group = topic.group
if not group then return topic.no_group() end

local ids = topic.filter(group.dead, topic.split_ids(ARGV[4]), true)
if #ids == 0 then return 0 end
if ARGV[3] == 'redrive' then
  topic.wake('0', group)
  topic.add(group.queue, topic.format_int(topic.now()), ids)
  topic.forget_attempts(group, ids)
  -- The earlier of two clocks, so that neither delays the redrive by running ahead.
  local at = math.min(topic.now(), tonumber(ARGV[5]) or 0)
  local failure, entries = '0 ' .. topic.format_int(at - at % 1000) .. ' ', {}
  for i = 1, #ids do entries[2 * i - 1], entries[2 * i] = ids[i], failure end
  redis.call('HSET', group.failures, unpack(entries))
  topic.add(topic.redriven, '0', topic.filter(topic.letters, topic.letter_entries(ids), true))
else
  topic.clean_up(group, ids)
end
return redis.call('ZREM', group.dead, unpack(ids))
