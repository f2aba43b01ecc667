package redis

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/testkit/broker"
)

func TestWait(t *testing.T) {
	t.Parallel()
	runConcurrently(t, map[string]func(*testing.T){
		"ForAReplicaThatReturns":   testWaitForAReplicaThatReturns,
		"AcrossAFailover":          testWaitAcrossAFailover,
		"ForTheDisk":               testWaitForTheDisk,
		"LeavesConsumersThePool":   testWaitLeavesConsumersThePool,
		"OnAServerThatCannot":      testWaitOnAServerThatCannot,
		"OnTheTopicsNodeOfCluster": testWaitInACluster,
	})
}

// replicated is a primary, and a replica that reaches it through a proxy.
type replicated struct {
	primary, replica *broker.Server
	link             *broker.Proxy
}

func startReplicated(t *testing.T) replicated {
	primary := broker.ForTest(t, broker.Redis, broker.WithConfig("repl-diskless-sync-delay 0"))
	if primary.InContainer() {
		t.Skip("a replica in a container cannot reach this machine's loopback")
	}
	link := broker.ProxyForTest(t, primary)
	replica := broker.ForTest(t, broker.Redis, broker.WithConfig("replicaof "+strings.Replace(link.Addr(), ":", " ", 1)))
	raw := rawClient(t, primary)
	eventually(t, "the replica follows", func() bool { return strings.Contains(raw.Info(t.Context(), "replication").Val(), "state=online") })
	return replicated{primary, replica, link}
}

func (r *fixture) resumeUntilDone(partial *driver.PartialError, count int) {
	r.t.Helper()
	eventually(r.t, "the Put is confirmed", func() bool { return partial.Resume(r.ctx, 0, count) == nil })
}

func testWaitForAReplicaThatReturns(t *testing.T) {
	servers := startReplicated(t)
	// Each call gets a new connection, on which WAIT knows of no earlier write.
	r := newFixtureOn(t, servers.primary, "wait_replicas", "1", "conn_max_lifetime", "1ms")
	sub := r.subscribe("g")
	paid := recordIn(time.Hour, "paid")
	eventually(t, "a Put is confirmed", func() bool { return r.Put(r.ctx, testTopic, []driver.Record{paid}) == nil })
	replica := rawClient(t, servers.replica)
	if !replica.HExists(r.ctx, r.prefix+"payloads", string(paid.ID[:])).Val() {
		t.Fatal("Put returned before the replica had the message")
	}

	check(t, servers.link.Silence())
	var cancels sync.WaitGroup
	defer cancels.Wait()
	cancels.Go(func() {
		for range 2 { // the second finds nothing to delete
			wantError(t, r.Cancel(r.ctx, testTopic, []driver.ID{paid.ID}), nil, "0 of the 1 replicas")
		}
	})
	// So do these, which change nothing either.
	cancels.Go(func() { wantError(t, r.backend().SetPaused(r.ctx, testTopic, "g", false), nil, "0 of the 1 replicas") })
	cancels.Go(func() { wantError(t, r.backend().CreateGroup(r.ctx, testTopic, "g"), nil, "0 of the 1 replicas") })
	partial := wantPartial(t, r.Put(r.ctx, testTopic, []driver.Record{recordIn(0, "once")}))
	r.settle(sub, done, r.fetch(sub, 1)...)
	wantError(t, partial.Resume(r.ctx, 0, 1), nil, "0 of the 1 replicas")
	cancels.Wait()
	if !strings.Contains(r.log.String(), "0 of the 1 replicas") {
		t.Errorf("log: %s", &r.log)
	}

	check(t, servers.link.Cut())
	check(t, servers.link.Restore())
	r.resumeUntilDone(partial, 1)
	r.wantDue(0)
}

// The replica takes over without the message, and the old primary becomes its replica.
func testWaitAcrossAFailover(t *testing.T) {
	servers := startReplicated(t)
	r := newFixtureOn(t, servers.primary, "wait_replicas", "1")
	check(t, servers.link.Cut())
	partial := wantPartial(t, r.Put(r.ctx, testTopic, []driver.Record{recordIn(0, "survives")}))

	promoted := rawClient(t, servers.replica)
	host, port, _ := strings.Cut(servers.replica.Addr(), ":")
	check(t, promoted.ConfigSet(r.ctx, "repl-diskless-sync-delay", "0").Err())
	check(t, promoted.Do(r.ctx, "REPLICAOF", "NO", "ONE").Err())
	check(t, r.raw.Do(r.ctx, "REPLICAOF", host, port).Err())
	wantError(t, partial.Resume(r.ctx, 0, 1), nil, "READONLY")

	b := r.Backend.(*backend)
	check(t, b.client.Close())
	b.client = goredis.NewClient(&goredis.Options{Addr: servers.replica.Addr()})
	r.resumeUntilDone(partial, 1)
	r.wantPayloads(r.fetch(r.subscribe("g"), 1), "survives")
}

func testWaitForTheDisk(t *testing.T) {
	r := newFixtureOn(t, broker.ForTest(t, broker.Redis, broker.WithConfig("appendfsync no")), "wait_aof", "on")
	sub := r.subscribe("g")
	err := r.Put(r.ctx, testTopic, []driver.Record{recordIn(0, "once")})
	wantError(t, err, nil, "appendfsync")
	r.settle(sub, done, r.fetch(sub, 1)...)
	check(t, r.raw.ConfigSet(r.ctx, "appendfsync", "always").Err())
	r.resumeUntilDone(wantPartial(t, err), 1)
	r.wantDue(0)
}

func testWaitLeavesConsumersThePool(t *testing.T) {
	r := newFixtureOn(t, broker.ForTest(t, broker.Redis), "wait_replicas", "1", "pool_size", "4", "pool_timeout", "1ms")
	if !strings.Contains(r.log.String(), "fewer replicas") {
		t.Errorf("log: %s", &r.log)
	}
	ctx, stop := context.WithCancel(r.ctx)
	var puts sync.WaitGroup
	defer puts.Wait()
	defer stop()
	for range 8 {
		puts.Go(func() {
			for ctx.Err() == nil {
				_ = r.Put(ctx, testTopic, []driver.Record{recordIn(0, "x")}) // none can succeed
			}
		})
	}
	eventually(t, "Puts are waiting", func() bool { return r.raw.HLen(r.ctx, r.prefix+"payloads").Val() >= 2 })
	r.fetch(r.subscribe("g"), 2)
}

func testWaitOnAServerThatCannot(t *testing.T) {
	server := broker.ForTest(t, broker.Redis, broker.WithConfig("appendonly no", "user default on nopass ~* &* +@all -wait"))
	_, err := driver.Open(t.Context(), server.URLWith("wait_aof", "on"), quiet)
	wantError(t, err, driver.ErrRefused, "appendonly")
	_, err = driver.Open(t.Context(), server.URLWith("wait_replicas", "1"), quiet)
	wantError(t, err, driver.ErrRefused, "wait_replicas")
}

// Of two primaries, only one syncs its file. A wait that went to the wrong one would pass or fail in its place.
func testWaitInACluster(t *testing.T) {
	var nodes [2]*goredis.Client
	var url string
	for i, policy := range []string{"always", "no"} {
		bus := freePort(t)
		server := broker.ForTest(t, broker.Redis, broker.WithConfig("cluster-enabled yes", "cluster-port "+bus, "appendfsync "+policy))
		if server.InContainer() {
			t.Skip("nodes in containers cannot reach each other on loopback")
		}
		nodes[i] = rawClient(t, server)
		check(t, nodes[i].ClusterAddSlotsRange(t.Context(), i*8192, i*8192+8191).Err())
		if url = "redis+cluster://" + server.Addr() + "?wait_aof=on"; i > 0 {
			host, port, _ := strings.Cut(server.Addr(), ":")
			check(t, nodes[0].Do(t.Context(), "CLUSTER", "MEET", host, port, bus).Err())
		}
	}
	r := &fixture{t: t, ctx: t.Context()}
	for _, node := range nodes {
		eventually(t, "the cluster is up", func() bool { return parseInfo(node.ClusterInfo(r.ctx).Val())["cluster_state"] == "ok" })
	}
	r.open(url)
	var topics sync.WaitGroup
	for i := range 8 {
		topic := fmt.Sprint("topic", i)
		sub, err := r.Subscribe(r.ctx, topic, "g")
		check(t, err)
		defer sub.Close(r.ctx)
		topics.Go(func() {
			synced := nodes[0].ClusterKeySlot(r.ctx, topic).Val() < 8192
			if err := r.Put(r.ctx, topic, []driver.Record{recordIn(0, topic)}); (err == nil) != synced {
				t.Errorf("Put on %s: %v, though its node syncs: %t", topic, err, synced)
			}
			if claims, err := sub.Fetch(r.ctx, roomy); len(claims) != 1 {
				t.Errorf("Fetch on %s: %v", topic, err)
			}
		})
	}
	topics.Wait()
	if names, err := r.backend().Topics(r.ctx); len(names) != 8 {
		t.Errorf("the topics of both nodes are %q, %v", names, err)
	}
	for _, r.raw = range nodes {
		if n := r.clients("pubsub"); n != 1 {
			t.Errorf("a node has %d pub/sub connections, want 1", n)
		}
	}
}
