---@meta
-- What Redis gives a script, for the type checker.

---@type string[]
KEYS = {}

---@type string[]
ARGV = {}

---@class Redis
---@field call fun(command: string, ...: string|number): any
---@field error_reply fun(text: string): table
---@field sha1hex fun(text: string): string
---@field acl_check_cmd fun(command: string, ...: string): boolean
redis = {}

---@class Struct
---@field unpack fun(format: string, packed: string): number, number
struct = {}
