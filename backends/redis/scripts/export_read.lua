-- Reads a batch to export, marks it, and holds what a consumer could get. It passes over what another batch has.
-- KEYS end with exporting and the stamps.
-- ARGV: 3 the source; 4 and 5 a cursor; 6 the most messages; 7 and bytes; 8 the batch's token, of 16 bytes.
--   scheduled  what is due after the hold
--   kept       what is due, while there is no group
--   queue      all of a group's queue
--   dead       its dead letters
-- Returns the next cursor, the batch's label, topic.read of it, and its stamps unless the topic has none.
local topic, pages, export = require('topic'), require('pages'), require('export')
local stamps, expiring = require('stamps'), require('expiring')
local early_reply = topic.open()
if early_reply then return early_reply end

local call, source, token, exporting = redis.call, ARGV[3], ARGV[8], KEYS[#KEYS - stamps.KEY_COUNT]
local key, now = export.key(source), topic.clamped_now()
if not key then return topic.no_group() end
local hold_end = topic.format_int(now + export.HOLD)

local range = { key = key } ---@type Range
if source == 'scheduled' then
  range.above = now + export.HOLD
elseif source == 'kept' then
  local owned_since = topic.owned_since()
  range.above, range.up_to = owned_since > 0 and owned_since - 1 or nil, now
  for _, group in ipairs(topic.groups) do
    if not group.deleted then return { {}, '', pages.read(nil, {}), '' } end
  end
end

local members, more = pages.members(range, ARGV[4], ARGV[5], tonumber(ARGV[6]) or 1)
local fitting = pages.fit(members, tonumber(ARGV[7]) or 1)
local cursor = pages.cursor(range, fitting[#fitting], more or #fitting < #members)

local list = fitting
if #fitting > 0 and call('EXISTS', exporting) == 1 then
  list = {}
  for i, mark in ipairs(call('HMGET', exporting, unpack(fitting))) do
    if not mark or string.sub(mark, 1, 16) == token or (tonumber(string.sub(mark, 17, 32)) or 0) < now then
      list[#list + 1] = fitting[i]
    end
  end
end
if #list == 0 then return { cursor, '', pages.read(nil, {}), '' } end

expiring.check(exporting)
if source == 'kept' or source == 'queue' then
  local entries = {}
  for i, id in ipairs(list) do entries[2 * i - 1], entries[2 * i] = hold_end, id end
  call('ZADD', key, 'GT', unpack(entries))
end
local label, fields = token .. hold_end, {}
for i, mark in ipairs((export.marks(source, label, list))) do fields[2 * i - 1], fields[2 * i] = list[i], mark end
expiring.set(exporting, fields)

local highest = {}
if stamps.any() then
  local versions, timers = topic.find_versions(list)
  local key_of = {}
  for i, version in ipairs(versions) do key_of[version] = timers[i] end
  stamps.load(list)
  stamps.load(timers)
  for i, id in ipairs(list) do
    local own, change = stamps.of(id).copy, stamps.of(key_of[id] or id).changed
    highest[i] = stamps.later(change, own) and change or own
  end
end
return { cursor, label, pages.read(topic.group, list), table.concat(highest) }
