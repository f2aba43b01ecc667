package redis

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/testkit/broker"
)

func (r *fixture) wantStarts(want map[string]string) {
	r.t.Helper()
	got, err := r.backend().LoadStarts(r.ctx, testTopic, "g")
	check(r.t, err)
	if !maps.EqualFunc(got, want, func(a []byte, b string) bool { return string(a) == b }) {
		r.t.Fatalf("starts = %q, want %q", got, want)
	}
}

func (r *fixture) wantReserved(reservation driver.Reservation, want time.Time) {
	r.t.Helper()
	if got, err := r.backend().Reserve(r.ctx, testTopic, "g", reservation); !got.Equal(want) {
		r.t.Fatalf("Reserve(%+v) = %v, %v, want %v", reservation, got, err, want)
	}
}

// runCoordinationScripts leaves the group "g" with a reservation and an entry in its starts.
func (r *fixture) runCoordinationScripts(sub driver.Subscription) {
	b := r.backend()
	check(r.t, b.Ping(r.ctx))
	check(r.t, b.CreateGroup(r.ctx, testTopic, "g"))
	check(r.t, b.SetPaused(r.ctx, testTopic, "g", true))
	if _, err := sub.(*subscription).claim(r.ctx, roomy); !errors.Is(err, driver.ErrPaused) {
		r.t.Fatalf("a claim in a paused group: %v", err)
	}
	check(r.t, b.SetPaused(r.ctx, testTopic, "g", false))
	now := time.Now().Truncate(time.Microsecond)
	_, err := b.Reserve(r.ctx, testTopic, "g", driver.Reservation{From: now, Latest: now, Span: time.Second})
	check(r.t, err)
	r.wantReserved(driver.Reservation{From: now, Latest: now, Span: time.Second}, now.Add(time.Second))
	check(r.t, b.SaveStarts(r.ctx, testTopic, "g", "one", []byte("entry")))
	r.wantStarts(map[string]string{"one": "entry"})
}

func TestReservationsFollowEachOther(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	r.subscribe("g")
	base := time.UnixMicro(time.Now().UnixMicro() | 1)
	at := func(micros int) time.Time { return base.Add(time.Duration(micros) * time.Microsecond) }
	for _, c := range []struct{ from, latest, span, want int }{
		{0, 0, 7, 0},
		{0, 6, 100, 7}, // too late, so nothing is reserved
		{0, 7, 1, 7},
		{3, 50, 2, 8},
		{20, 20, 1, 20},
	} {
		r.wantReserved(driver.Reservation{From: at(c.from), Latest: at(c.latest), Span: time.Duration(c.span) * time.Microsecond}, at(c.want))
	}
	r.wantReserved(driver.Reservation{From: at(0), Latest: at(5), Span: time.Microsecond, StaleAfter: at(21)}, at(21))
	r.wantReserved(driver.Reservation{From: at(0), Latest: at(5), Span: time.Microsecond, StaleAfter: at(20)}, at(0))
	r.wantReserved(driver.Reservation{From: at(0), Latest: at(5), Span: time.Microsecond}, at(1))
}

func TestStartsAreReplacedAndExpire(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	r.subscribe("g")
	for _, save := range [][2]string{{"a", "old"}, {"b", "gone"}, {"a", "12 \x00\xff\n"}, {"b", ""}, {"c", ""}} {
		check(t, r.backend().SaveStarts(r.ctx, testTopic, "g", save[0], []byte(save[1])))
	}
	savedAgo := func(d time.Duration) string { return fmt.Sprint(time.Now().Add(-d).UnixMicro(), " entry") }
	key := r.prefix + "group:g:starts"
	check(t, r.raw.HSet(r.ctx, key, "recent", savedAgo(23*time.Hour), "expired", savedAgo(25*time.Hour), "damaged", "x").Err())
	r.wantStarts(map[string]string{"a": "12 \x00\xff\n", "recent": "entry"})
	if left := r.raw.HKeys(r.ctx, key).Val(); len(left) != 2 {
		t.Errorf("the entries of %q are left", left)
	}
}

func TestAbandonedSaveCannotUndoALaterOne(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	r.subscribe("g")
	b := r.backend()
	check(t, b.SaveStarts(r.ctx, testTopic, "g", "a", []byte("first"))) // so that Redis has the script
	ctx, leave := context.WithCancel(r.ctx)
	arrive, arrived := make(chan struct{}), make(chan struct{})
	r.useHook(func(ctx context.Context, cmd goredis.Cmder, next goredis.ProcessHook) error {
		if args := cmd.Args(); args[0] == "evalsha" && args[len(args)-1] == "abandoned" {
			leave()
			<-arrive
			defer close(arrived)
		}
		return next(context.WithoutCancel(ctx), cmd)
	})
	wantError(t, b.SaveStarts(ctx, testTopic, "g", "a", []byte("abandoned")), context.Canceled, "")
	time.AfterFunc(100*time.Millisecond, func() { close(arrive) })
	check(t, b.SaveStarts(r.ctx, testTopic, "g", "a", []byte("last")))
	<-arrived
	r.wantStarts(map[string]string{"a": "last"})
}

func TestCallsOnAMissingGroupCreateNothing(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	b := r.backend()
	_, reserveErr := b.Reserve(r.ctx, testTopic, "g", driver.Reservation{})
	_, loadErr := b.LoadStarts(r.ctx, testTopic, "g")
	for _, err := range []error{reserveErr, loadErr, b.SetPaused(r.ctx, testTopic, "g", true), b.SaveStarts(r.ctx, testTopic, "g", "a", []byte("x"))} {
		wantError(t, err, driver.ErrNoGroup, `"g"`)
	}
	r.wantKeys()
}

// A topic's first group always starts at 0, so nothing in meta tells the two groups apart.
func TestGroupThatTheFirstReleaseDeletedLeavesNoPauseOrReservation(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	b, now := r.backend(), time.Now().Truncate(time.Microsecond)
	day := driver.Reservation{From: now, Latest: now, Span: 24 * time.Hour}
	r.put(recordIn(time.Hour, "keeps meta"))
	check(t, b.CreateGroup(r.ctx, testTopic, "g"))
	check(t, b.SetPaused(r.ctx, testTopic, "g", true))
	r.wantReserved(day, now)

	// This is all that the first release does to delete an empty group.
	check(t, r.raw.Unlink(r.ctx, r.prefix+"group:g:leases", r.prefix+"group:g:failures").Err())
	check(t, r.raw.HSet(r.ctx, r.prefix+"meta", "groups", "").Err())

	r.put(recordIn(0, "runs"))
	r.wantPayloads(r.fetch(r.subscribe("g"), 1), "runs")
	r.wantReserved(day, now)
}

func TestFetchGoesOnAtOnceAfterAPause(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	sub := r.subscribe("g")
	check(t, r.backend().SetPaused(r.ctx, testTopic, "g", true))
	r.put(recordIn(0, "waits"))
	// No call may wait for the periodic poll.
	ctx, cancel := context.WithTimeout(r.ctx, maxPollInterval*2/3)
	defer cancel()
	r.ctx = ctx
	for range 3 {
		_, err := sub.Fetch(ctx, roomy)
		wantError(t, err, driver.ErrPaused, "")
	}
	check(t, r.backend().SetPaused(ctx, testTopic, "g", false))
	r.wantPayloads(r.fetch(sub, 1), "waits")
}

func TestLeaseThatItsHolderEndsIsNoRedelivery(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	sub := r.subscribe("g").(*subscription)
	r.put(recordIn(0, "x"))
	sub.pendingToken = receiptOf(r.fetch(sub, 1)[0]).lease.token // as if the claim's reply had been lost
	check(t, sub.releasePending(r.ctx))
	if r.fetch(sub, 1)[0].Redelivered {
		t.Error("the claim is redelivered")
	}
}

func TestPingNoticesAnOutage(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	proxy := broker.ProxyForTest(t, broker.Shared(t, broker.Redis))
	r.open(proxy.URL())
	check(t, r.backend().Ping(r.ctx))
	check(t, proxy.Cut())
	wantError(t, r.backend().Ping(r.ctx), nil, "redis: ")
	check(t, proxy.Restore())
	eventually(t, "Ping succeeds again", func() bool { return r.backend().Ping(r.ctx) == nil })
}
