package redis

import (
	"embed"
	"errors"
	"strings"

	goredis "github.com/redis/go-redis/v9"
)

//go:embed scripts/*.lua
var sources embed.FS

// Each script documents its arguments and its reply. All that write, except put, have allow-oom: a server
// at its maxmemory refuses only new messages, so that consumers and cancels can free memory.
var (
	putScript              = loadScript("put", "")
	cancelScript           = loadScript("cancel", "allow-oom")
	claimScript            = loadScript("claim", "allow-oom")
	renewScript            = loadScript("renew", "allow-oom")
	settleScript           = loadScript("settle", "allow-oom")
	createGroupScript      = loadScript("create_group", "allow-oom")
	deleteGroupScript      = loadScript("delete_group", "allow-oom")
	purgeGroupScript       = loadScript("purge_group", "allow-oom")
	redriveOrDiscardScript = loadScript("redrive_or_discard", "allow-oom")
	setPausedScript        = loadScript("set_paused", "allow-oom")
	reserveScript          = loadScript("reserve", "allow-oom")
	saveStartsScript       = loadScript("save_starts", "allow-oom")
	loadStartsScript       = loadScript("load_starts", "allow-oom")
	dropTopicScript        = loadScript("drop_topic", "allow-oom")
	statsScript            = loadScript("stats", "no-writes")
	listDeadScript         = loadScript("list_dead", "no-writes")
	// probeScript has every flag in use, and runs on a replica or a full server too.
	probeScript = loadScript("stats", "no-writes,allow-oom")
)

// loadScript inlines topic.lua, since Redis has no require.
func loadScript(name, flags string) *goredis.Script {
	shared, sharedErr := sources.ReadFile("scripts/topic.lua")
	own, ownErr := sources.ReadFile("scripts/" + name + ".lua")
	if err := errors.Join(sharedErr, ownErr); err != nil {
		panic(err)
	}
	source := strings.Replace(string(own), "require('topic')", "(function()\n"+string(shared)+"\nend)()", 1)
	return goredis.NewScript("#!lua flags=" + flags + "\n" + source)
}
