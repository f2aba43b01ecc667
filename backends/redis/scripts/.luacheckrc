std = "lua51"
read_globals = { "redis", "struct", "KEYS", "ARGV" }
exclude_files = { "**/redis.d.lua" }
