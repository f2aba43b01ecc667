-- A module: how an export knows that a copy is still the one that it read.
--
-- Reading a copy leaves a mark in the hash exporting: the batch's label, and the copy's fingerprint. A two-broker
-- call or an import deletes the mark, and any other write changes the fingerprint, also by the first release.
-- A copy that a consumer could get meanwhile is also held: its score is raised to the end of the hold.
local topic, ids = require('topic'), require('ids')
local call = redis.call

-- A hold outlasts the ten seconds that a batch may take, and a consumer's lookahead.
local export = { HOLD = 15e6 }

--- The sorted set that a source reads, unless its group is gone.
---@param source string 'scheduled', 'kept', 'queue' or 'dead'
---@return string?
function export.key(source)
  if source == 'scheduled' or source == 'kept' then return topic.scheduled end
  return topic.group and topic.group[source]
end

--- By position, the payloads of named messages and of timers' versions. A put can change those and keep the score.
---@param list string[] at least one
---@return table<integer, string|false>
local function replaceable_payloads(list)
  local timers = call('EXISTS', topic.versions) == 1 and call('HMGET', topic.versions, unpack(list)) or {}
  local wanted, positions, payloads = {}, {}, {}
  for i, id in ipairs(list) do
    if timers[i] or ids.has_name(id) then wanted[#wanted + 1], positions[#wanted + 1] = id, i end
  end
  if #wanted == 0 then return payloads end
  for i, payload in ipairs(call('HMGET', topic.payloads, unpack(wanted))) do payloads[positions[i]] = payload end
  return payloads
end

--- The mark that each of the IDs would get now, or false if the source no longer has it, and their scores.
---@param source string
---@param label string
---@param list string[] at least one
---@return (string|false)[], string[]
function export.marks(source, label, list)
  local scores, marks = call('ZMSCORE', export.key(source) or '', unpack(list)), {}
  local contents = source == 'dead' and call('HMGET', topic.group.failures, unpack(list)) or replaceable_payloads(list)
  for i, score in ipairs(scores) do
    marks[i] = score and label .. (contents[i] and redis.sha1hex(score .. contents[i]) or score)
  end
  return marks, scores
end

return export
