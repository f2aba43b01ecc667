-- A module: writes to the hashes that expire. They matter only to a move.
local topic = require('topic')

-- How long each entry is kept at least.
local expiring = { LIFE = 300e6 }

--- Stops a script whose account may not make a key expire. Redis does not roll back, so it comes before any write.
---@param key string
function expiring.check(key)
  if not redis.acl_check_cmd('PEXPIREAT', key, '0') then
    error(redis.error_reply('NOPERM this call needs +pexpireat in the ACL'))
  end
end

--- Sets fields of a hash, and when all of it expires.
---@param key string
---@param fields string[] names and values, at least one pair
---@param expiry number? the default is LIFE from now
function expiring.set(key, fields, expiry)
  redis.call('HSET', key, unpack(fields))
  redis.call('PEXPIREAT', key, topic.format_int(math.ceil((expiry or topic.now() + expiring.LIFE) / 1000)))
end

return expiring
