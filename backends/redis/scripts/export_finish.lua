-- Ends an exported batch. It acts only on the copies that are still those that were read.
-- KEYS end with exporting.
-- ARGV: 3 the source; 4 the batch's label; 5 an action; 6 the IDs.
--   remove   deletes them from the source
--   release  ends their hold
--   foreign  moves one entry that is no message of ours, of any length, to foreign
-- Run twice, it finds no mark.
local topic, export, ids = require('topic'), require('export'), require('ids')
local early_reply = topic.open()
if early_reply then return early_reply end

local call, source, label, action, exporting = redis.call, ARGV[3], ARGV[4], ARGV[5], KEYS[#KEYS]
local key, group = export.key(source), topic.group
local all = action == 'foreign' and { ARGV[6] } or topic.split_ids(ARGV[6])

local marks, scores = {}, {}
if key then marks, scores = export.marks(source, label, all) end
local marked, unchanged, held, hold_end = {}, {}, {}, tonumber(string.sub(label, 17))
for i, mark in ipairs(call('HMGET', exporting, unpack(all))) do
  if mark and mark == marks[i] then
    marked[#marked + 1], unchanged[#unchanged + 1] = all[i], all[i]
    if action == 'release' and tonumber(scores[i]) == hold_end then held[#held + 1] = all[i] end
  elseif mark and string.sub(mark, 1, #label) == label then
    marked[#marked + 1] = all[i]
  end
end

if key and #held > 0 then
  local failures = group and call('HMGET', group.failures, unpack(held)) or {}
  local earliest, entries = group and 0 or topic.owned_since(), {}
  for i, id in ipairs(held) do
    entries[2 * i - 1], entries[2 * i] = topic.format_int(math.max(ids.start(id, failures[i]), earliest)), id
  end
  call('ZADD', key, 'LT', unpack(entries))
  topic.wake('0', group)
elseif key and action ~= 'release' and #unchanged > 0 then
  if action == 'foreign' then call('HSET', topic.foreign, all[1], call('HGET', topic.payloads, all[1]) or '') end
  call('ZREM', key, unpack(unchanged))
  if group then topic.clean_up(group, unchanged) else topic.delete(unchanged) end
  topic.delete_if_empty()
end
if #marked > 0 then call('HDEL', exporting, unpack(marked)) end
return #unchanged
