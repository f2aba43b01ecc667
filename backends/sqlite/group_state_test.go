package sqlite

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sync/errgroup"

	"github.com/anydelay/anydelay/delay/driver"
)

func TestPauseEndsAWaitingFetchInAnotherProcess(t *testing.T) {
	t.Parallel()
	path := tempPath(t)
	operator, sub := openUnshared(t, path), subscribe(t, open(t, path, Config{}), "topic", "group")
	ctx, cancel := context.WithTimeout(t.Context(), testTimeout)
	defer cancel()
	var pausing errgroup.Group
	pausing.Go(func() error { return operator.SetPaused(ctx, "topic", "group", true) })
	_, err := sub.Fetch(ctx, noLimit)
	wantError(t, err, driver.ErrPaused, "paused")
	check(t, pausing.Wait())

	record := put(t, operator, "topic", time.Now(), 1)[0]
	check(t, operator.SetPaused(ctx, "topic", "group", false))
	wantOnly(t, fetch(t, sub, 1), record)
}

func TestReservationsOfTwoProcessesFollowEachOther(t *testing.T) {
	t.Parallel()
	path, from := tempPath(t), fixtureTime.Add(time.Microsecond)
	backends := []*backend{openUnshared(t, path), openUnshared(t, path)}
	check(t, errors.Join(backends[0].CreateGroup(t.Context(), "topic", "group"), backends[0].CreateGroup(t.Context(), "topic", "other")))
	const span = 1500 * time.Microsecond
	reserve := func(b *backend, group string, from time.Time) (time.Duration, error) {
		start, err := b.Reserve(t.Context(), "topic", group, driver.Reservation{From: from, Latest: from.Add(3 * span), Span: span})
		return start.Sub(from), err
	}

	waits := make([]time.Duration, 6)
	var callers errgroup.Group
	for i := range waits {
		callers.Go(func() (err error) {
			waits[i], err = reserve(backends[i%2], "group", from)
			return err
		})
	}
	check(t, callers.Wait())
	// The last two would start too late, so they reserve nothing.
	if slices.Sort(waits); !slices.Equal(waits, []time.Duration{0, span, 2 * span, 3 * span, 4 * span, 4 * span}) {
		t.Errorf("got waits %v", waits)
	}
	for group, from := range map[string]time.Time{"other": from, "group": from.Add(time.Second)} {
		if wait, err := reserve(backends[0], group, from); wait != 0 || err != nil {
			t.Errorf("%s waits %v for free time: %v", group, wait, err)
		}
	}
}

func TestStaleReservationIsReplaced(t *testing.T) {
	t.Parallel()
	b, from := open(t, tempPath(t), Config{}), fixtureTime
	check(t, b.CreateGroup(t.Context(), "topic", "group"))
	for i, c := range []struct{ span, staleAfter, wantWait time.Duration }{
		{time.Hour, time.Hour, 0},
		{time.Second, time.Hour, time.Hour},
		{time.Second, time.Minute, 0},
		{time.Second, time.Minute, time.Second},
	} {
		start, err := b.Reserve(t.Context(), "topic", "group",
			driver.Reservation{From: from, Latest: from, Span: c.span, StaleAfter: from.Add(c.staleAfter)})
		if start.Sub(from) != c.wantWait || err != nil {
			t.Errorf("call %d waits %v, want %v: %v", i, start.Sub(from), c.wantWait, err)
		}
	}
}

func TestStartsAreReplacedDeletedAndExpire(t *testing.T) {
	t.Parallel()
	b := open(t, tempPath(t), Config{})
	clock := stopClock(b, fixtureTime)
	check(t, errors.Join(b.CreateGroup(t.Context(), "topic", "group"), b.CreateGroup(t.Context(), "topic", "other")))
	save := func(consumer, entry string) {
		check(t, b.SaveStarts(t.Context(), "topic", "group", consumer, []byte(entry)))
	}
	want := func(group string, entries map[string][]byte) {
		t.Helper()
		got, err := b.LoadStarts(t.Context(), "topic", group)
		if diff := cmp.Diff(entries, got); diff != "" || err != nil {
			t.Errorf("%v (-want +got):\n%s", err, diff)
		}
	}
	save("01", "first")
	save("1", "first")
	clock.advance(time.Hour)
	save("1", "second")
	want("group", map[string][]byte{"01": []byte("first"), "1": []byte("second")})
	want("other", map[string][]byte{})

	clock.advance(startsLifetime)
	want("group", map[string][]byte{"1": []byte("second")})
	save("1", "")
	wantRowsInEach(t, b, []string{"anydelay_starts"}, 0)
}

func TestGroupStateGoesWithItsGroup(t *testing.T) {
	t.Parallel()
	b, ctx := open(t, tempPath(t), Config{}), t.Context()
	useEverything(t, b, "topic")
	check(t, b.CreateGroup(ctx, "topic", "group"))
	wantRowsInEach(t, b, addedTables, 1)
	check(t, b.CreateGroup(ctx, "topic", "other"))
	check(t, b.DeleteGroup(ctx, "topic", "group"))

	_, reserveErr := b.Reserve(ctx, "topic", "group", driver.Reservation{})
	_, loadErr := b.LoadStarts(ctx, "topic", "group")
	for _, err := range []error{reserveErr, loadErr, b.SetPaused(ctx, "topic", "group", true), b.SaveStarts(ctx, "topic", "group", "c", []byte{1})} {
		wantError(t, err, driver.ErrNoGroup, `"group"`)
	}
	wantRowsInEach(t, b, append([]string{"anydelay_timers", "anydelay_copies"}, groupStateTables...), 0)
	check(t, b.DeleteGroup(ctx, "topic", "other")) // what a move has left goes with the topic
	wantRowsInEach(t, b, addedTables, 0)
}
