package redis

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
)

func isPut(cmd goredis.Cmder) bool {
	script, _ := cmd.Args()[1].(string)
	return script == putScript.Hash() || strings.Contains(script, "-- Stores up to")
}

// ran reports whether a script did its work, and did not just correct the list of groups.
func ran(cmd goredis.Cmder) bool {
	_, stale := cmd.(*goredis.Cmd).Val().(string)
	return cmd.Err() == nil && !stale
}

func (r *fixture) wantDue(want int64) {
	r.t.Helper()
	stats, err := r.Stats(r.ctx, testTopic)
	check(r.t, err)
	for _, g := range stats.Groups {
		if g.Name == "g" && g.Due == want {
			return
		}
	}
	r.t.Fatalf("stats = %v, want %d due for g", stats, want)
}

func wantPartial(t *testing.T, err error) *driver.PartialError {
	t.Helper()
	partial, ok := errors.AsType[*driver.PartialError](err)
	if !ok {
		t.Fatalf("Put: %v, want a PartialError", err)
	}
	return partial
}

// With ten groups a batch takes three scripts. Each message is handled before its script's reply is lost.
func TestPublishRepeatsNothingAfterLostReplies(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	for i := range 9 {
		check(t, r.Backend.(*backend).createGroup(r.ctx, testTopic, fmt.Sprint("other", i)))
	}
	sub := r.subscribe("g")
	var scripts, handled atomic.Int64
	r.useHook(func(ctx context.Context, cmd goredis.Cmder, next goredis.ProcessHook) error {
		if err := next(ctx, cmd); !isPut(cmd) || !ran(cmd) {
			return err
		}
		stored := cmd.(*goredis.Cmd).Val().(int64)
		r.settle(sub, done, r.fetch(sub, int(stored))...)
		handled.Add(stored)
		if n := scripts.Add(1); n == 2 || n == 4 {
			return io.ErrUnexpectedEOF
		}
		return nil
	})
	client := delay.New(noCloseBackend{r.Backend})
	defer client.Close()
	msgs := make([]delay.Message, 1000)
	for i := range msgs {
		msgs[i] = delay.After(0, nil)
	}
	check(t, client.Publish(r.ctx, testTopic, msgs...))
	if handled.Load() != 1000 || scripts.Load() < 5 {
		t.Errorf("%d messages were handled after %d scripts, want 1000", handled.Load(), scripts.Load())
	}
	r.wantDue(0)
}

func TestResumeStoresOnlyItsRange(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	sub := r.subscribe("g")
	r.wantWoken(sub, testTopic) // so that Redis has the script, and the backend the groups
	var arriveLate func() error
	r.useHook(func(ctx context.Context, cmd goredis.Cmder, next goredis.ProcessHook) error {
		if isPut(cmd) && arriveLate == nil {
			arriveLate = func() error { return next(ctx, cmd) }
			return io.ErrUnexpectedEOF
		}
		return next(ctx, cmd)
	})
	// A delay of 0 is rounded up to the next millisecond, which may be after the count below.
	records := []driver.Record{recordIn(-time.Second, "a"), recordIn(-time.Second, "given up"), recordIn(-time.Second, "c")}
	partial := wantPartial(t, r.Put(r.ctx, testTopic, records))
	check(t, partial.Resume(r.ctx, 0, 1))
	check(t, arriveLate())
	check(t, partial.Resume(r.ctx, 2, 3))
	r.wantDue(2)
	claims := r.fetch(sub, 2)
	r.wantPayloads(claims, "a", "c")
	r.settle(sub, done, claims...)
	check(t, partial.Resume(r.ctx, 2, 3))
	r.wantDue(0)
}

func TestProducersDoNotPileUp(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	long := float64(time.Now().Add(-2 * time.Hour).UnixMicro())
	check(t, r.raw.ZAdd(r.ctx, r.prefix+"producers", goredis.Z{Score: long, Member: "gone"}).Err())
	for range 10 {
		r.put(recordIn(time.Hour, "x"))
	}
	if left := r.raw.ZRange(r.ctx, r.prefix+"producers", 0, -1).Val(); len(left) != 1 || left[0] == "gone" {
		t.Errorf("producers = %q, want the one in use", left)
	}
}

func TestRepeatedSettleRevivesNothing(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	sub, other := r.subscribe("g"), r.subscribe("g")
	r.put(recordIn(0, "released"), recordIn(0, "retried"))
	claims := r.fetch(sub, 2)
	var loseReply atomic.Bool
	r.useHook(func(ctx context.Context, cmd goredis.Cmder, next goredis.ProcessHook) error {
		if err := next(ctx, cmd); !ran(cmd) || !loseReply.Swap(false) {
			return err
		}
		return io.ErrUnexpectedEOF
	})
	outcomes := []driver.Outcome{
		{Claim: claims[0], Action: driver.Release},
		{Claim: claims[1], Action: driver.Retry, At: time.Now(), Failures: 1},
	}
	loseReply.Store(true)
	wantError(t, sub.Settle(r.ctx, outcomes), io.ErrUnexpectedEOF, "")
	again := r.fetch(other, 2)
	r.settle(other, done, again[0])
	check(t, sub.Settle(r.ctx, outcomes))
	r.wantStatuses(other, again[1:], driver.Held)
	r.wantDue(1)
}

// ElastiCache Serverless has this limit.
func TestCommandsHaveAtMost3999Arguments(t *testing.T) {
	t.Parallel()
	for _, groups := range []int{1, 4, 250} {
		r := newFixture(t)
		sub := r.subscribe("g")
		r.useHook(func(ctx context.Context, cmd goredis.Cmder, next goredis.ProcessHook) error {
			if n := len(cmd.Args()); n > 3999 {
				return fmt.Errorf("%d arguments with %d groups", n, groups)
			}
			return next(ctx, cmd)
		})
		records, ids := manyRecords(1000, "x")
		r.put(records...)
		var claims []*driver.Claim
		for range records {
			claims = append(claims, r.fetch(sub, 1)...) // each under a lease of its own
		}
		for i := range groups - 1 {
			check(t, r.Backend.(*backend).createGroup(r.ctx, testTopic, fmt.Sprint("other", i)))
		}
		r.wantStatuses(sub, claims, make([]driver.Status, len(claims))...)
		r.settle(sub, buryOutcome("no"), claims...)
		if n, err := r.Discard(r.ctx, testTopic, "g", ids); n != len(ids) {
			t.Fatalf("%d dead letters, %v", n, err)
		}
		r.put(records...)
		r.cancel(ids...)
		r.wantKeys("meta", "producers")
	}
}
