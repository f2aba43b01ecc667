package redis

import (
	"context"
	"errors"
	"io"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/testkit/broker"
)

func TestWaiting(t *testing.T) {
	t.Parallel()
	runConcurrently(t, map[string]func(*testing.T){
		"IdleConsumerIsQuiet":               testIdleConsumerIsQuiet,
		"LostClaimComesBack":                testLostClaimComesBack,
		"SilentConnectionsCostOneTimeout":   testSilentConnectionsCostOneTimeout,
		"SilentServerFailsOpen":             testSilentServerFailsOpen,
		"SilentHandshakeFailsFetch":         testSilentHandshakeFailsFetch,
		"CloseOnADeadTLSConnection":         testCloseOnADeadTLSConnection,
		"ClusterOverTLS":                    testClusterOverTLS,
		"AbandonedPutCannotUndoALaterWrite": testAbandonedPutCannotUndoALaterWrite,
		"EndedFetchStrandsNothing":          testEndedFetchStrandsNothing,
	})
}

// commandsRun counts those that scripts run too, but not its own.
func commandsRun(t failer, raw *goredis.Client) int {
	t.Helper()
	text, err := raw.Info(context.Background(), "commandstats").Result()
	check(t, err)
	total := 0
	for name, stats := range parseInfo(text) {
		if name != "cmdstat_info" {
			calls, _, _ := strings.Cut(strings.TrimPrefix(stats, "calls="), ",")
			n, err := strconv.Atoi(calls)
			check(t, err)
			total += n
		}
	}
	return total
}

func testIdleConsumerIsQuiet(t *testing.T) {
	r := newFixtureOn(t, broker.ForTest(t, broker.Redis))
	sub := r.subscribe("g").(*subscription)
	r.put(recordIn(time.Hour, "later"), recordIn(0, "now"))
	r.settle(sub, done, r.fetch(sub, 1)...)
	idle := func(d time.Duration) int {
		ctx, cancel := context.WithTimeout(r.ctx, d)
		defer cancel()
		before := commandsRun(t, r.raw)
		if claims, _ := sub.Fetch(ctx, roomy); len(claims) > 0 {
			t.Fatalf("got %d claims", len(claims))
		}
		return commandsRun(t, r.raw) - before
	}
	idle(500 * time.Millisecond) // for a wake-up that was still on its way

	if sent := idle(4 * time.Second); sent > 4 {
		t.Errorf("%d commands in 4 s", sent)
	}
	// The periodic poll is too rare to wait for.
	before := commandsRun(t, r.raw)
	_, err := sub.claim(r.ctx, roomy)
	check(t, err)
	poll := commandsRun(t, r.raw) - before
	if rate := float64(poll)/maxPollInterval.Seconds() + 1/pingInterval.Seconds() + 1/heartbeatInterval.Seconds(); rate > 1 {
		t.Errorf("%.2f commands a second, with %d in a poll", rate, poll)
	}
}

func isClaim(cmd goredis.Cmder) bool {
	script, _ := cmd.Args()[1].(string)
	return script == claimScript.Hash() || strings.Contains(script, "-- Claims messages")
}

func testLostClaimComesBack(t *testing.T) {
	r := newFixture(t, "lease", "2s")
	var loseReply atomic.Bool
	r.useHook(func(ctx context.Context, cmd goredis.Cmder, next goredis.ProcessHook) error {
		err := next(ctx, cmd)
		if _, claimed := cmd.(*goredis.Cmd).Val().([]any); claimed && isClaim(cmd) && loseReply.Swap(false) {
			return io.ErrUnexpectedEOF
		}
		return err
	})
	unlucky, other := r.subscribe("g"), r.subscribe("g")
	fetchAndLose := func(text string) {
		r.put(recordIn(0, text))
		loseReply.Store(true)
		if _, err := unlucky.Fetch(r.ctx, roomy); !errors.Is(err, io.ErrUnexpectedEOF) {
			t.Fatalf("Fetch: %v", err)
		}
	}

	fetchAndLose("at the next fetch")
	lost := r.raw.ZRange(r.ctx, r.prefix+"group:g:leases", 0, -1).Val()
	check(t, r.raw.ZIncrBy(r.ctx, r.prefix+"group:g:leases", float64(time.Hour.Microseconds()), lost[0]).Err())
	held := r.fetch(unlucky, 1)
	r.wantPayloads(held, "at the next fetch")

	// Renewing what a consumer knows of does not keep what it never heard of.
	fetchAndLose("after the lease")
	ctx, stop := context.WithCancel(r.ctx)
	var renewer sync.WaitGroup
	renewer.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(100 * time.Millisecond) {
			_, _ = unlucky.Renew(ctx, held) // the last check shows whether it worked
		}
	})
	defer renewer.Wait()
	defer stop()
	r.wantPayloads(r.fetch(other, 1), "after the lease")
	r.wantStatuses(unlucky, held, driver.Held)
}

func testSilentConnectionsCostOneTimeout(t *testing.T) {
	r := newFixture(t)
	proxy := broker.ProxyForTest(t, broker.Shared(t, broker.Redis))
	r.open(proxy.URL() + "?read_timeout=4s&namespace=" + r.namespace)
	client := r.Backend.(*backend).client
	var pool sync.WaitGroup
	for range 5 {
		pool.Go(func() { client.Do(r.ctx, "BLPOP", r.prefix+"nothing", 0.3) })
	}
	pool.Wait()

	undo, err := proxy.SilenceFault(r.ctx)
	check(t, err)
	if err := r.Cancel(r.ctx, testTopic, []driver.ID{{}}); !isTimeout(err) {
		t.Fatalf("Cancel on a silent connection: %v", err)
	}
	if open := len(r.Backend.(*backend).dialer.conns); open != 0 {
		t.Errorf("%d silent connections are still open", open)
	}
	check(t, undo(r.ctx))
	r.put(recordIn(0, "on a new connection"))
}

func testSilentServerFailsOpen(t *testing.T) {
	proxy := broker.ProxyForTest(t, broker.Shared(t, broker.Redis))
	check(t, proxy.Silence())
	ctx, cancel := context.WithTimeout(t.Context(), testTimeout)
	defer cancel()
	_, err := driver.Open(ctx, proxy.URL(), nil)
	if !isTimeout(err) || ctx.Err() != nil || !strings.Contains(err.Error(), proxy.Addr()) {
		t.Errorf("Open: %v, want a timeout that names the server", err)
	}
}

func testAbandonedPutCannotUndoALaterWrite(t *testing.T) {
	r := newFixture(t)
	record := recordIn(time.Hour, "abandoned")
	r.put(record) // so that Redis has the script
	ctx, leave := context.WithCancel(r.ctx)
	arrive, arrived := make(chan struct{}), make(chan struct{})
	r.useHook(func(ctx context.Context, cmd goredis.Cmder, next goredis.ProcessHook) error {
		if cmd.Args()[1] == putScript.Hash() {
			leave()
			<-arrive
			defer close(arrived)
		}
		return next(context.WithoutCancel(ctx), cmd)
	})
	if err := r.Put(ctx, testTopic, []driver.Record{record}); !errors.Is(err, context.Canceled) {
		t.Fatalf("Put: %v", err)
	}
	time.AfterFunc(200*time.Millisecond, func() { close(arrive) })
	r.cancel(record.ID)
	<-arrived
	r.wantKeys()
}

func testEndedFetchStrandsNothing(t *testing.T) {
	r := newFixture(t)
	ctx, end := context.WithCancel(r.ctx)
	r.useHook(func(ctx context.Context, cmd goredis.Cmder, next goredis.ProcessHook) error {
		if isClaim(cmd) {
			end()
		}
		return next(ctx, cmd)
	})
	sub := r.subscribe("g")
	r.put(recordIn(0, "on its way"))
	claims, err := sub.Fetch(ctx, roomy)
	check(t, err)
	r.wantPayloads(claims, "on its way")
}
