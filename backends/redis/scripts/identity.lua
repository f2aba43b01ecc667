-- Returns the namespace's random name. Every use of two brokers begins here, so it also checks their ACL.
-- KEYS: identity. ARGV: the name to store if there is none.
require('expiring').check(KEYS[1])
redis.call('HSETNX', KEYS[1], 'name', ARGV[1])
return redis.call('HGET', KEYS[1], 'name')
