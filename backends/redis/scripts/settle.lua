-- Ends up to 1,000 claims, each only if its lease still holds it.
-- ARGV: steps of six: an action, a token, IDs, a time, an entry for failures or '', and data or ''.
--   done     removes the IDs from the group
--   queue    makes them claimable from the time on, and stores the entry if there is one,
--            with the data as its entry in notes
--   bury     makes them dead letters, and stores the entry
--   letter   takes a claim's ID and a new one, and leaves the claim held. It stores a dead
--            letter of the claim's timer under the new ID, with the data as its payload
--   foreign  moves one entry that is no message of ours, of any length, to foreign
--   end      ends the lease
-- Run twice, it finds nothing held.
local topic = require('topic')
local early_reply = topic.open()
if early_reply then return early_reply end
local group = topic.group
if not group then return 0 end

local call = redis.call

--- Those of the IDs that a lease still holds.
---@param token string
---@param ids string[] at least one
---@return string[]
local function held(token, ids)
  local owners, kept = call('ZMSCORE', group.claimed, unpack(ids)), {}
  for i = 1, #ids do
    if owners[i] == token then kept[#kept + 1] = ids[i] end
  end
  return kept
end

--- Like held, for packed IDs. In a backlog they are mostly neighbours in claimed,
--- and can be checked and removed as one range: then it also returns the first's rank.
---@param token string
---@param packed string
---@return string[], integer?
local function held_range(token, packed)
  local count, first = #packed / 16, string.sub(packed, 1, 16)
  if count >= 16 and #held(token, { first, string.sub(packed, -16) }) == 2 then
    local rank = call('ZRANK', group.claimed, first)
    local ids = call('ZRANGE', group.claimed, rank, rank + count - 1)
    if table.concat(ids) == packed then return ids, rank end
  end
  return held(token, topic.split_ids(packed)), nil
end

---@param claimed string the ID of the claim that gave up on an occurrence
---@param id string
---@param failure string
---@param payload string
local function add_letter(claimed, id, failure, payload)
  if #payload > topic.largest then topic.save_largest(#payload) end
  if call('HSET', topic.payloads, id, payload) == 0 then topic.withdraw(group, { id }) end
  call('HSET', group.failures, id, failure)
  call('ZADD', group.dead, 0, id)
  local timer = call('HGET', topic.versions, claimed)
  if timer then
    call('HSET', topic.versions, id, timer)
    call('ZADD', topic.letters, 0, timer .. id)
  end
end

local has_notes ---@type boolean?

--- Replaces an ID's entries in failures and notes.
---@param id string
---@param failure string
---@param note string or '' for none
local function save_attempt(id, failure, note)
  call('HSET', group.failures, id, failure)
  if note ~= '' then
    call('HSET', group.notes, id, note)
    has_notes = true
    return
  end
  if has_notes == nil then has_notes = call('EXISTS', group.notes) == 1 end
  if has_notes then call('HDEL', group.notes, id) end
end

local wake_at ---@type string?
for a = 3, #ARGV, 6 do
  local action, token, at, failure, data = ARGV[a], ARGV[a + 1], ARGV[a + 3], ARGV[a + 4], ARGV[a + 5]
  local queued
  if action == 'end' then
    queued = #topic.end_lease(group, token) > 0
  elseif action == 'letter' then
    local ids = topic.split_ids(ARGV[a + 2])
    if #held(token, { ids[1] }) > 0 then add_letter(ids[1], ids[2], failure, data) end
  else
    local ids, rank
    if action == 'foreign' then
      ids = held(token, { ARGV[a + 2] })
    else
      ids, rank = held_range(token, ARGV[a + 2])
    end
    if #ids > 0 then
      if failure ~= '' then save_attempt(ids[1], failure, data) end
      queued = action == 'queue'
      if queued then
        topic.add(group.queue, at, ids)
      elseif action == 'bury' then
        topic.add(group.dead, '0', ids)
      else
        if action == 'foreign' then
          call('HSET', topic.foreign, ids[1], call('HGET', topic.payloads, ids[1]) or '')
        end
        topic.clean_up(group, ids)
      end
      if rank then
        call('ZREMRANGEBYRANK', group.claimed, rank, rank + #ids - 1)
      else
        call('ZREM', group.claimed, unpack(ids))
      end
    end
  end
  if queued and (not wake_at or tonumber(at) < tonumber(wake_at)) then wake_at = at end
end
if wake_at then topic.wake(wake_at, group) end
return 1
