-- A module: the stamps of two-broker calls. A stamp is 12 bytes, which compare as one big-endian number.
--
-- KEYS end with two hashes for each of 16 shards. A shard's hashes take turns of five minutes at being
-- written, and each expires as its next turn begins. Redis frees an expired key in one blocking step,
-- so the shards keep that step short, and their turns are staggered.
local topic, expiring, ids = require('topic'), require('expiring'), require('ids')
local call, byte, sub = redis.call, string.byte, string.sub

local SHARDS, NONE = 16, string.rep('\0', 12)

---@class Stamps
---@field changed string the highest of all changes on the key
---@field cancelled string the highest of its cancels
---@field copy string that of the message with this ID

local stamps = { NONE = NONE, KEY_COUNT = 2 * SHARDS }

local UNKNOWN = { changed = NONE, cancelled = NONE, copy = NONE }
local known = {} ---@type table<string, Stamps>
local raised = {} ---@type table<string, boolean>

---@param a string
---@param b string
---@return boolean
function stamps.later(a, b)
  if a == b or a == NONE then return false end
  if b == NONE then return true end
  local a_high, a_low = struct.unpack('>I6I6', a)
  local b_high, b_low = struct.unpack('>I6I6', b)
  return a_high > b_high or a_high == b_high and a_low > b_low
end

local later = stamps.later

---@param id string
---@return integer
local function shard_of(id) return (byte(id, -1) or 0) % SHARDS end

---@param shard integer
---@param turn number
---@return string
local function key_of(shard, turn) return KEYS[#KEYS - 2 * SHARDS + 2 * shard + turn % 2 + 1] end

---@param id string
---@param stored string
local function merge(id, stored)
  local found = { changed = sub(stored, 1, 12), cancelled = sub(stored, 13, 24), copy = sub(stored, 25) }
  for field, stamp in pairs(known[id] or {}) do
    if later(stamp, found[field]) then found[field] = stamp end
  end
  known[id] = found
end

local any ---@type boolean?

--- Whether the topic had any stamps when the script began.
---@return boolean
function stamps.any()
  if any == nil then
    expiring.check(KEYS[#KEYS])
    any = call('EXISTS', unpack(KEYS, #KEYS - 2 * SHARDS + 1)) > 0
  end
  return any
end

--- Reads the IDs' stamps. It must come before any other use of them.
---@param list string[]
function stamps.load(list)
  if not stamps.any() then return end
  local by_shard = {}
  for _, id in ipairs(list) do
    local shard = shard_of(id)
    local members = by_shard[shard] or {}
    by_shard[shard], members[#members + 1] = members, id
  end
  for shard, members in pairs(by_shard) do
    for turn = 0, 1 do
      local key = key_of(shard, turn)
      if call('EXISTS', key) == 1 then
        for i, stored in ipairs(call('HMGET', key, unpack(members))) do
          if stored and #stored == 36 then merge(members[i], stored) end
        end
      end
    end
  end
end

---@param id string
---@return Stamps
function stamps.of(id) return known[id] or UNKNOWN end

--- Raises one of an ID's stamps, unless it is higher already.
---@param id string
---@param field 'changed'|'cancelled'|'copy'
---@param stamp string
function stamps.raise(id, field, stamp)
  local entry = known[id] or { changed = NONE, cancelled = NONE, copy = NONE }
  if later(stamp, entry[field]) then entry[field] = stamp end
  known[id], raised[id] = entry, true
end

--- Whether a change withdraws a copy that arrives with this stamp.
---@param id string
---@param timer string|false its timer
---@param stamp string
---@param dead boolean
---@param since string cancels below this stamp do not matter
---@return boolean
function stamps.withdrawn(id, timer, stamp, dead, since)
  local own, key = known[id], known[timer or id]
  if own and own.cancelled ~= NONE and not ids.has_name(id) and not later(since, own.cancelled) then return true end
  return key ~= nil and later(timer and dead and key.cancelled or key.changed, stamp)
end

--- Writes what was raised.
function stamps.save()
  local by_shard = {}
  for id in pairs(raised) do
    local shard, entry = shard_of(id), known[id]
    local fields = by_shard[shard] or {}
    by_shard[shard], fields[#fields + 1] = fields, id
    fields[#fields + 1] = entry.changed .. entry.cancelled .. entry.copy
  end
  for shard, fields in pairs(by_shard) do
    local offset = shard * expiring.LIFE / SHARDS
    local turn = math.floor((topic.now() - offset) / expiring.LIFE)
    expiring.set(key_of(shard, turn), fields, (turn + 2) * expiring.LIFE + offset)
  end
end

return stamps
