package sqlite

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

func TestVersion1IsListedAndExported(t *testing.T) {
	t.Parallel()
	b := open(t, copyFixture(t), Config{})
	clock := stopClock(b, fixtureTime)
	topics, err := b.Topics(t.Context())
	check(t, err)
	wantSame(t, "the topics", []string{"mail", "orders"}, slices.Sorted(slices.Values(topics)))

	found := soonestOf(waiting(t, b, "orders", driver.Query{}), 10)
	if len(found) != 2 || found[0].Group != "billing" || found[0].Failures != 2 || !found[0].At.Equal(fixtureTime.Add(time.Hour)) {
		t.Fatalf("got %+v, want the retry and the waiting message", found)
	}
	wantFixtureRecord(t, found[0].Record, "retrying", fixtureTime)
	wantFixtureRecord(t, found[1].Record, "waiting", fixtureTime.Add(24*time.Hour))

	clock.advance(time.Minute) // which ends the lease
	if items, left := exportAll(t, b, "orders", nil); len(items) != 4 || left != 0 {
		t.Errorf("%d are left after %q, want the claimed, retrying, dead and waiting ones", left, describeItems(items))
	}
	items, _ := exportAll(t, b, "mail", nil)
	wantFixtureRecord(t, items[0].Record, "kept", fixtureTime)
	wantNothingLeft(t, b)
}

func TestLookingNeedsNoLockAndCreatesNothing(t *testing.T) {
	t.Parallel()
	path := tempPath(t)
	b := open(t, path, Config{})
	lock, err := outside(t, path).Begin()
	check(t, err)
	defer func() { check(t, lock.Rollback()) }()
	ctx, cancel := context.WithTimeout(t.Context(), testTimeout)
	defer cancel()

	for _, q := range []driver.Query{{}, {Soonest: 1}, {ID: newID(time.Now())}} {
		for p, err := range b.Waiting(ctx, "topic", q) {
			t.Errorf("got %+v, %v", p, err)
		}
	}
	if state, err := b.Inspect(ctx, "topic"); state.Exists || err != nil {
		t.Errorf("got %+v, %v", state, err)
	}
	if topics, err := b.Topics(ctx); len(topics) != 0 || err != nil {
		t.Errorf("got topics %q, %v", topics, err)
	}
}

func TestListingSpansPagesAndHoldsNoSnapshot(t *testing.T) {
	t.Parallel()
	b := open(t, tempPath(t), Config{})
	now := stopClock(b, fixtureTime).now()
	var want []driver.Item
	for _, record := range put(t, b, "topic", now.Add(time.Hour), pageRows+1) {
		want = append(want, forAll(record))
	}
	for _, group := range []string{"a", "b", "c"} { // so that a page ends between two groups' retries of one ID
		check(t, b.CreateGroup(t.Context(), "topic", group))
	}
	var owed []driver.Item
	for i := range pageRows + 1 {
		record := driver.Record{ID: newID(now.Add(-time.Hour)), Payload: []byte("payload")}
		retries := []driver.Item{retryFor("a", record, now.Add(time.Minute)), retryFor("c", record, now.Add(time.Duration(1+i)*time.Second))}
		want, owed = append(want, retries...), append(append(owed, retries...), deadFor("b", record))
	}
	importNow(t, b, owed...)

	for _, q := range []driver.Query{{}, {Soonest: len(want)}} {
		var got []driver.Pending
		for p, err := range b.Waiting(t.Context(), "topic", q) {
			check(t, err)
			if got = append(got, p); len(got)%pageRows == 1 {
				put(t, b, "other", now, 1)
				check(t, b.db.retrySync(t.Context())) // its checkpoint fails while any snapshot is open
			}
		}
		wantSame(t, "the listing", describeItems(want), describePending(got))
	}
	if got := waiting(t, b, "topic", driver.Query{Soonest: 50, NoPayloads: true}); len(got) != 3*50 || got[0].Payload != nil || got[149].Payload != nil {
		t.Errorf("got %d, want 50 of each group and 50 that are not yet due, with no payloads", len(got))
	}
}

// A claim moves ready_at to the end of its lease, behind retries that are later.
func TestSoonestHasARetryThatWasFetchedEarly(t *testing.T) {
	t.Parallel()
	b := open(t, tempPath(t), Config{})
	now, sub := stopClock(b, fixtureTime).now(), subscribe(t, b, "topic", "group")
	first := retryFor("group", named(now, "first"), now.Add(100*time.Millisecond))
	importNow(t, b, first, retryFor("group", named(now, "second"), now.Add(time.Second)))
	wantOnly(t, claimNow(t, sub, noLimit), first.Record)
	wantSame(t, "the soonest", describeItems([]driver.Item{first}), describePending(waiting(t, b, "topic", driver.Query{Soonest: 1})))
}

func TestConsumersOfOtherProcessesAreCountedUntilTheyTimeOut(t *testing.T) {
	t.Parallel()
	path := tempPath(t)
	living, dying, b := openUnshared(t, path), openUnshared(t, path), openUnshared(t, path)
	want := func(count int) {
		t.Helper()
		if state, err := b.Inspect(t.Context(), "topic"); err != nil || state.Groups[0].Consumers != count {
			t.Fatalf("got %+v, %v; want %d consumers", state, err, count)
		}
	}
	leaving := subscribe(t, living, "topic", "group")
	subscribe(t, living, "topic", "group")
	subscribe(t, dying, "topic", "group")
	check(t, b.Purge(t.Context(), "topic"))
	want(3)
	check(t, leaving.Close(t.Context()))
	want(2)

	check(t, dying.Close())
	execOutside(t, outside(t, path), "UPDATE anydelay_consumers SET seen_at = seen_at - ?", consumerTimeout.Milliseconds())
	check(t, living.heartbeat(t.Context()))
	want(1)
	wantRowsInEach(t, b, []string{"anydelay_consumers"}, 1)
}
