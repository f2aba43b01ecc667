-- A module: what an ID says of its message. See driver.ID.
local ids = {}

--- The due time, or 0 for a member that is no ID.
---@param id string
---@return number
function ids.due(id) return #id == 16 and struct.unpack('>I6', id) * 1000 or 0 end

--- When a message is to start, given its entry in a group's failures.
---@param id string
---@param failure string|false|nil
---@return number
function ids.start(id, failure)
  if not failure then return ids.due(id) end
  return math.max(ids.due(id), tonumber(string.match(failure, '^%d+ (%d+) ')) or 0)
end

--- Whether the ID comes from a name: a named message's, or a timer's.
---@param id string
---@return boolean
function ids.has_name(id)
  local version = string.byte(id, 7) or 0
  return version >= 0x80 and version <= 0x8f
end

---@param id string
---@return boolean
function ids.is_timer(id) return string.byte(id) == 0xfe and ids.has_name(id) end

return ids
