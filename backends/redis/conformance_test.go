package redis

import (
	"context"
	"os"
	"testing"

	goredis "github.com/redis/go-redis/v9"

	"github.com/anydelay/anydelay/conformance"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/testkit/broker"
)

func TestMain(m *testing.M) {
	conformance.ServeChild()
	goredis.SetLogger(&clientLog)
	os.Exit(m.Run())
}

// Under the default, appendfsync everysec, Redis answers before it writes while a
// slow fsync is under way, so even a kill can lose what it acknowledged.
func TestConformance(t *testing.T) {
	t.Parallel()
	server := broker.ForTest(t, broker.Redis, broker.WithProxy(), broker.WithConfig("appendfsync always"))
	raw, slow := rawClient(t, server), broker.ProxyForTest(t, server)
	limited := broker.ForTest(t, broker.Redis, broker.WithConfig("maxclients 20"))
	conformance.Run(t, conformance.Harness{
		RequireOptional: true,
		URL: func(c conformance.Config) string {
			if c.Lease == 0 {
				return server.URLWith("namespace", c.Namespace)
			}
			return server.URLWith("namespace", c.Namespace, "lease", c.Lease.String())
		},
		Kill:    server.KillFault,
		Stop:    server.StopFault,
		Cut:     server.Proxy().CutFault,
		Slow:    server.Proxy().SlowFault,
		Silence: server.Proxy().SilenceFault,
		SlowLink: func(ctx context.Context, c conformance.Config) (driver.Backend, conformance.Fault, error) {
			backend, err := driver.Open(ctx, slow.URLWith("namespace", c.Namespace), c.Logger)
			return backend, slow.VerySlowFault, err
		},
		OpenLimited: func(ctx context.Context, c conformance.Config) (driver.Backend, error) {
			return driver.Open(ctx, limited.URLWith("namespace", c.Namespace), c.Logger)
		},
		Litter: func(ctx context.Context, namespace, topic, group string) error {
			return addForeignEntries(ctx, raw, keyPrefix(namespace, topic), group)
		},
		DeleteDestination: func(ctx context.Context, namespace, topic, group string) error {
			return raw.Del(ctx, keyPrefix(namespace, topic)+"group:"+group+":queue").Err()
		},
	})
}

// addForeignEntries leaves, both among the scheduled and in a group's queue: a member that is
// no ID, one that looks like an ID of the far future, and an ID with a damaged payload.
func addForeignEntries(ctx context.Context, raw *goredis.Client, prefix, group string) error {
	_, err := raw.TxPipelined(ctx, func(pipe goredis.Pipeliner) error {
		for _, key := range []string{"scheduled", "group:" + group + ":queue"} {
			damaged := recordIn(0, "")
			score := float64(damaged.ID.Due().UnixMicro())
			pipe.HSet(ctx, prefix+"payloads", damaged.ID[:], "\x01 is no payload")
			pipe.ZAdd(ctx, prefix+key,
				goredis.Z{Score: score, Member: "junk in " + key},
				goredis.Z{Score: score, Member: "0123456789" + key[:6]},
				goredis.Z{Score: score, Member: damaged.ID[:]})
		}
		return nil
	})
	return err
}
