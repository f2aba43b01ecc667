-- Stores up to 1,000 messages, each in place of any other with its ID, and of its timer's other versions.
-- ARGV: 3 the earliest due time; 4 the longest payload's length; 5 the producer;
--       6 its sequence number, which is even; 7 the producer that first tried to
--       store these messages under that number, or ''; 8 the distinct timers that
--       the first messages are versions of; 9 the most redriven versions to withdraw;
--       then each message's due time; then each message's ID and payload.
-- Returns how many it stored, or -1 if it only withdrew redriven versions and must run again.
-- Run twice, it stores none.
local topic = require('topic')
local early_reply = topic.open()
if early_reply then return early_reply end

-- How long a producer is remembered after its last script.
local PRODUCER_TTL = 3600e6

local call = redis.call
local count = (#ARGV - 9) / 3
local earliest, largest = tonumber(ARGV[3]) or 0, tonumber(ARGV[4]) or 0
local producer, sequence, original = ARGV[5], tonumber(ARGV[6]) or 0, ARGV[7]

local last = tonumber(call('ZSCORE', topic.producers, producer))
if last and last >= sequence or original ~= '' and tonumber(call('ZSCORE', topic.producers, original)) == sequence then
  topic.touch()
  return 0
end

-- Wake before any write, so that nothing is stored if the ACL forbids publishing to the channel.
local next_scheduled = topic.first_entry(topic.scheduled)
if earliest < next_scheduled then topic.wake(ARGV[3]) end

--- Withdraws replaced versions of timers, but for their dead letters.
---@param ids string[] at least one
local function withdraw_replaced(ids)
  if call('ZREM', topic.scheduled, unpack(ids)) == #ids then
    -- The usual case: no group has any of them yet.
    call('HDEL', topic.payloads, unpack(ids))
    call('HDEL', topic.versions, unpack(ids))
    return
  end
  if topic.withdraw_live(ids) then topic.add(topic.letters, '0', topic.letter_entries(ids)) end
end

local timers = topic.split_ids(ARGV[8])
if #timers > 0 then
  local step = tonumber(ARGV[9]) or 1
  local redriven = topic.pop_versions(topic.redriven, timers, step)
  if #redriven > 0 then
    call('ZREM', topic.scheduled, unpack(redriven))
    topic.withdraw_live(redriven)
  end
  if #redriven >= step then return -1 end
end

if largest > topic.largest or next_scheduled == math.huge and call('EXISTS', topic.payloads) == 0 then
  topic.save_largest(largest)
end

local entries = {}
for i = 1, count do entries[2 * i - 1], entries[2 * i] = ARGV[9 + i], ARGV[8 + count + 2 * i] end
local now = topic.clamped_now()
if earliest < now then
  local published = topic.format_int(now)
  for i = 1, 2 * count, 2 do
    if tonumber(entries[i]) < now then entries[i] = published end
  end
end

local new = call('HSET', topic.payloads, unpack(ARGV, 10 + count))
call('ZADD', topic.scheduled, unpack(entries))
if new < count then
  local ids = {}
  for i = 1, count do ids[i] = entries[2 * i] end
  for _, group in ipairs(topic.groups) do topic.withdraw(group, ids) end
  topic.forget_versions(ids)
end

if #timers > 0 then
  local previous, replaced = call('HMGET', topic.timers, unpack(timers)), {}
  local links = {}
  for i = 1, #timers do
    local id = entries[2 * i]
    links[2 * i - 1], links[2 * i] = timers[i], id
    if previous[i] and previous[i] ~= id then replaced[#replaced + 1] = previous[i] end
  end
  call('HSET', topic.timers, unpack(links))
  for i = 1, 2 * #timers, 2 do links[i], links[i + 1] = links[i + 1], links[i] end
  call('HSET', topic.versions, unpack(links))
  if #replaced > 0 then withdraw_replaced(replaced) end
end

-- The sequence number is stored last, since Redis does not roll back a script that fails.
-- The odd number fences off the original producer's try, in case that still arrives.
if not last then call('ZREMRANGEBYSCORE', topic.producers, '-inf', topic.format_int(now - PRODUCER_TTL)) end
if original ~= '' then call('ZADD', topic.producers, topic.format_int(sequence + 1), original) end
call('ZADD', topic.producers, ARGV[6], producer)
return count
