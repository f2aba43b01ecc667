-- A module: how messages reach a group's queue, from scheduled or from a consumer that has gone silent.
local topic = require('topic')
local call = redis.call

local delivery = {}

--- The groups that get a message with this due time, and the last due time, up to horizon, that has the same groups.
---@param due number
---@param horizon number
---@return Group[], number
function delivery.recipients(due, horizon)
  local groups, last = {}, horizon
  for _, group in ipairs(topic.groups) do
    if not group.deleted then
      if group.since <= math.max(due, 0) then
        groups[#groups + 1] = group
      else
        last = math.min(last, group.since - 1)
      end
    end
  end
  return groups, last
end

--- Copies the first scheduled messages to the groups' queues.
---@param count integer at least one
---@param groups Group[]
---@param except Group?
function delivery.enqueue_first(count, groups, except)
  local entries = call('ZRANGE', topic.scheduled, 0, count - 1, 'WITHSCORES')
  for i = 1, #entries, 2 do entries[i], entries[i + 1] = entries[i + 1], entries[i] end
  for _, group in ipairs(groups) do
    if group ~= except then call('ZADD', group.queue, unpack(entries)) end
  end
end

--- Requeues about budget messages of expired leases, and notes that their consumer may have died.
--- A note's first byte says so, and the rest stays.
---@param group Group
---@param budget number
---@return number next_expiry
function delivery.end_expired_leases(group, budget)
  local next_expiry, oldest = topic.first_entry(group.leases)
  while next_expiry <= topic.now() and budget > 0 do
    local ids = topic.end_lease(group, oldest)
    if #ids > 0 then
      local entries = {}
      for i, note in ipairs(call('HMGET', group.notes, unpack(ids))) do
        entries[2 * i - 1], entries[2 * i] = ids[i], '1' .. string.sub(note or '', 2)
      end
      call('HSET', group.notes, unpack(entries))
    end
    budget = budget - #ids - 5
    next_expiry, oldest = topic.first_entry(group.leases)
  end
  return next_expiry
end

return delivery
