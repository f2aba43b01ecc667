package redis

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/anydelay/anydelay/delay/driver"
)

const (
	oldestMajorVersion = 7
	clusterNodeTimeout = 3 * time.Second
)

// checkServer makes sure that Redis answers, and warns of settings that can lose messages.
// It returns the server's maxclients, or 0 if that is unknown.
func (b *backend) checkServer(ctx context.Context, timeout time.Duration) (maxClients int, err error) {
	bounded, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	maxClients, err = await(bounded, b, func() (int, error) {
		if cluster, ok := b.client.(*goredis.ClusterClient); ok {
			return b.checkCluster(bounded, cluster)
		}
		return b.checkNode(bounded, b.client, b.logger.Warn, false)
	})
	if err != nil {
		return 0, err
	}
	return maxClients, b.checkScripts(ctx)
}

// checkScripts refuses a server that answers like Redis but cannot run the scripts. Other
// failures may concern only the probe's topic, which an account need not have and whose node may be away.
func (b *backend) checkScripts(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, clusterNodeTimeout)
	defer cancel()
	keys, client := b.topics.get("anydelay-probe").names, b.client
	cmd, err := await(ctx, b, func() (*goredis.Cmd, error) { return probeScript.Run(ctx, client, keys, "", ""), nil })
	if err != nil || !isReply(cmd.Err()) {
		return nil //nolint:nilerr // only an error reply shows that scripts cannot run
	}
	text := cmd.Err().Error()
	forbidden := strings.HasPrefix(text, "NOPERM") && strings.Contains(text, "'evalsha'")
	if forbidden || strings.HasPrefix(text, "ERR") && !isScriptACLError(text) {
		text, _, _ = strings.Cut(text, argumentsEcho)
		return fmt.Errorf("redis: %w: the server cannot run anydelay's scripts, which need EVAL as Redis 7 and Valkey have it: %s",
			driver.ErrRefused, text)
	}
	return nil
}

// checkCluster needs just one primary to answer, since topics on the others may be of no concern.
func (b *backend) checkCluster(ctx context.Context, cluster *goredis.ClusterClient) (maxClients int, err error) {
	var mu sync.Mutex
	var limits []int // of the nodes that answered
	err = cluster.ForEachMaster(ctx, func(ctx context.Context, node *goredis.Client) error {
		ctx, cancel := context.WithTimeout(ctx, clusterNodeTimeout)
		defer cancel()
		limit, err := b.checkNode(ctx, node, b.logger.With("node", node.Options().Addr).Warn, true)
		if err == nil {
			mu.Lock()
			defer mu.Unlock()
			limits = append(limits, limit)
		}
		return err
	})
	if len(limits) > 0 && !errors.Is(err, driver.ErrRefused) {
		return slices.Min(limits), nil
	}
	return 0, err
}

func (b *backend) checkNode(
	ctx context.Context, node goredis.UniversalClient, warn func(string, ...any), inCluster bool,
) (maxClients int, err error) {
	if err := node.Ping(ctx).Err(); err != nil {
		return 0, err
	}
	// Managed services often forbid CONFIG, and INFO has all that matters here.
	sent := time.Now()
	text, err := node.Info(ctx).Result()
	if isReply(err) {
		warn("cannot check whether Redis keeps messages safe: INFO is not allowed", "error", wrapReplyError(err))
	} else if err != nil {
		return 0, err
	}
	info := parseInfo(text)
	if err := checkKind(info, inCluster); err != nil {
		return 0, err
	}
	warnOfSettings(info, sent, warn)
	if strings.HasPrefix(info["maxmemory_policy"], "volatile-") && info["maxmemory"] != "0" {
		b.evictsExpiring.Store(true)
	}
	if b.durability != nil {
		if err := b.durability.check(ctx, node, info, warn); err != nil {
			return 0, err
		}
	}
	maxClients, _ = strconv.Atoi(info["maxclients"])
	return maxClients, nil
}

// checkKind refuses a server that is too old, or not what the client is for.
func checkKind(info map[string]string, inCluster bool) error {
	major, _, _ := strings.Cut(info["redis_version"], ".")
	if version, err := strconv.Atoi(major); err == nil && version < oldestMajorVersion {
		return fmt.Errorf("%w: the server is version %s, and anydelay needs %d or later",
			driver.ErrRefused, info["redis_version"], oldestMajorVersion)
	}
	if info["redis_mode"] == "sentinel" || info["server_mode"] == "sentinel" {
		return invalid(errors.New("the server is a Sentinel: use redis+sentinel:// with master_name"))
	}
	if info["cluster_enabled"] == "1" && !inCluster {
		return invalid(errors.New("the server is part of a cluster: use redis+cluster:// or a redis.ClusterClient"))
	}
	return nil
}

func warnOfSettings(info map[string]string, asked time.Time, warn func(string, ...any)) {
	// The volatile policies take only keys that expire, and those that hold messages never do.
	if policy := info["maxmemory_policy"]; strings.HasPrefix(policy, "allkeys-") {
		warn("Redis may evict waiting messages when it is full: set maxmemory-policy to noeviction", "policy", policy)
	}
	if info["aof_enabled"] == "0" {
		warn("Redis loses recent messages if it crashes: set appendonly to yes")
	}
	if info["role"] == "slave" {
		warn("the Redis server is a replica, and messages need the primary")
	}
	if micros, err := strconv.ParseInt(info["server_time_usec"], 10, 64); err == nil {
		clock := time.UnixMicro(micros)
		if apart := max(asked.Sub(clock), time.Until(clock)); apart > time.Second {
			warn("the clocks of Redis and this machine differ by more than a second", "difference", apart.Round(time.Millisecond))
		}
	}
}

func parseInfo(text string) map[string]string {
	info := map[string]string{}
	for line := range strings.Lines(text) {
		if name, value, ok := strings.Cut(strings.TrimSpace(line), ":"); ok {
			info[name] = value
		}
	}
	return info
}
