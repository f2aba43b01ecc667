package sqlite

import (
	stdcmp "cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/anydelay/anydelay/delay/driver"
)

var errNotTaken = errors.New("not taken")

func stampNow() driver.Stamp { return driver.Stamp{Clock: time.Now().UnixNano(), Origin: 1} }

func named(due time.Time, body string) driver.Record {
	id := newID(due)
	id[6] = 0x80
	return driver.Record{ID: id, Payload: []byte(body)}
}

func forAll(record driver.Record) driver.Item {
	return driver.Item{Pending: driver.Pending{Record: record, At: record.ID.Due()}}
}

func retryFor(group string, record driver.Record, at time.Time) driver.Item {
	return driver.Item{Pending: driver.Pending{Record: record, At: at.Truncate(time.Millisecond), Group: group, Failures: 2, Error: "failed", Note: []byte("note")}}
}

func deadFor(group string, record driver.Record) driver.Item {
	return driver.Item{Pending: driver.Pending{Record: record, At: fixtureTime, Group: group, Failures: 3, Error: "gave up"}, FailedAt: fixtureTime}
}

// importNow imports items to the topic "topic", with a stamp above every earlier change.
func importNow(t fataler, b *backend, items ...driver.Item) {
	t.Helper()
	items, stamp := slices.Clone(items), stampNow()
	for i := range items {
		items[i].Stamp = stamp
	}
	check(t, b.Import(context.Background(), "topic", time.Unix(0, stamp.Clock), items))
}

// exportAll makes one pass. It calls during, unless nil, while take has a batch.
func exportAll(t fataler, b driver.Mover, topic string, during func(driver.Batch)) (items []driver.Item, left int64) {
	t.Helper()
	var mu sync.Mutex
	counts, err := b.Export(context.Background(), []string{topic}, false, func(_ context.Context, batch driver.Batch) error {
		mu.Lock()
		defer mu.Unlock()
		if items = append(items, batch.Items...); during != nil {
			during(batch)
		}
		return nil
	})
	check(t, err)
	return items, counts[topic]
}

func waiting(t fataler, b driver.Lister, topic string, q driver.Query) (found []driver.Pending) {
	t.Helper()
	for p, err := range b.Waiting(context.Background(), topic, q) {
		check(t, err)
		found = append(found, p)
	}
	return found
}

// soonestOf orders as the core does.
func soonestOf(all []driver.Pending, count int) []driver.Pending {
	sorted := slices.SortedFunc(slices.Values(all), func(a, b driver.Pending) int {
		return stdcmp.Or(a.At.Compare(b.At), compareIDs(a.ID, b.ID), stdcmp.Compare(a.Group, b.Group))
	})
	return sorted[:min(count, len(sorted))]
}

func describeItems(items []driver.Item) (lines []string) {
	for _, item := range items {
		when := fmt.Sprint("at ", item.At.UnixMilli())
		if !item.FailedAt.IsZero() {
			when = "dead"
		}
		lines = append(lines, fmt.Sprintf("%x %q for %q %s, after %d failures: %q %q",
			item.ID, item.Payload, item.Group, when, item.Failures, item.Error, item.Note))
	}
	slices.Sort(lines)
	return lines
}

func describePending(all []driver.Pending) []string {
	items := make([]driver.Item, len(all))
	for i := range all {
		items[i].Pending = all[i]
	}
	return describeItems(items)
}

func wantSame(t fataler, what string, want, got []string) {
	t.Helper()
	if !slices.Equal(want, got) {
		t.Fatalf("%s (-want +got):\n%s", what, cmp.Diff(want, got))
	}
}

func wantWaiting(t fataler, b *backend, want ...driver.Item) {
	t.Helper()
	wantSame(t, "what waits", describeItems(want), describePending(waiting(t, b, "topic", driver.Query{})))
}
