-- A module: reads a sorted set in pages. A cursor is the score and the member of the last entry read, or two
-- empty strings. Unlike a rank or a score alone, it holds while entries come and go, however many share a score.
local topic = require('topic')
local call = redis.call

local pages = {}

--- Compares bytes, as Redis orders members. Lua's own comparison follows the server's locale.
---@param a string
---@param b string
---@return boolean
local function sorts_after(a, b)
  for i = 1, math.min(#a, #b) do
    local difference = string.byte(a, i) - string.byte(b, i)
    if difference ~= 0 then return difference > 0 end
  end
  return #a > #b
end

--- The rank of the first entry after a cursor, whose own entry may be gone.
---@param key string
---@param score string
---@param member string
---@return integer
local function rank_after(key, score, member)
  if score == '' then return 0 end
  if call('ZSCORE', key, member) == score then return call('ZRANK', key, member) + 1 end
  local low, high = call('ZCOUNT', key, '-inf', '(' .. score), call('ZCOUNT', key, '-inf', score)
  while low < high do
    local middle = math.floor((low + high) / 2)
    if sorts_after(call('ZRANGE', key, middle, middle)[1], member) then high = middle else low = middle + 1 end
  end
  return low
end

---@class Range
---@field key string
---@field above number? only higher scores
---@field up_to number? no higher scores

--- Up to count members after a cursor, and whether the range has more.
---@param range Range
---@param score string
---@param member string
---@param count number
---@return string[], boolean
function pages.members(range, score, member, count)
  local key = range.key
  local first = rank_after(key, score, member)
  if range.above then first = math.max(first, call('ZCOUNT', key, '-inf', topic.format_int(range.above))) end
  local stop = range.up_to and call('ZCOUNT', key, '-inf', topic.format_int(range.up_to)) or call('ZCARD', key)
  if first >= stop then return {}, false end
  return call('ZRANGE', key, first, math.min(first + count, stop) - 1), first + count < stop
end

--- The first IDs whose payloads fit into max_bytes, and at least one.
---@param ids string[]
---@param max_bytes number
---@return string[]
function pages.fit(ids, max_bytes)
  if topic.largest > 0 and #ids * topic.largest <= max_bytes then return ids end
  for i = 1, #ids do
    max_bytes = max_bytes - call('HSTRLEN', topic.payloads, ids[i])
    if max_bytes < 0 and i > 1 then return { unpack(ids, 1, i - 1) } end
  end
  return ids
end

--- The cursor after a member, or nothing if the range has no more.
---@param range Range
---@param member string
---@param more boolean
---@return string[]
function pages.cursor(range, member, more) return more and { call('ZSCORE', range.key, member), member } or {} end

--- Like topic.read, also for IDs that no group has.
---@param group Group?
---@param ids string[]
---@param omit_payloads boolean?
---@return table
function pages.read(group, ids, omit_payloads)
  if group then return topic.read(group, ids, omit_payloads) end
  return { ids, (omit_payloads or #ids == 0) and {} or call('HMGET', topic.payloads, unpack(ids)), {}, {} }
end

return pages
