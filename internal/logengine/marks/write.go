package marks

import (
	"context"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
)

// Cancel withdraws every copy of the IDs that has been published.
func Cancel(ctx context.Context, log Appender, ids []driver.ID) error {
	return writer{log, time.Now}.cancel(ctx, ids, envelope.NewStamp())
}

// CancelKeys is [Cancel] with a given stamp, and takes the IDs of timers too.
func CancelKeys(ctx context.Context, logs Labelled, topic string, keys []driver.ID, stamp envelope.Stamp) error {
	own, timers := splitTimers(keys)
	if err := (writer{logs.Marks(topic), time.Now}).cancel(ctx, own, stamp); err != nil || len(timers) == 0 {
		return err
	}
	return cancelTimers(ctx, []Appender{logs.Marks(topic + TimersSuffix), logs.Marks(topic + TimerCancelsSuffix)}, timers, stamp)
}

func splitTimers(keys []driver.ID) (own, timers []driver.ID) {
	for _, key := range keys {
		if key.IsTimer() {
			timers = append(timers, key)
		} else {
			own = append(own, key)
		}
	}
	return own, timers
}

func marksOf(ids []driver.ID, stamp envelope.Stamp) []mark {
	marks := make([]mark, len(ids))
	for i, id := range ids {
		marks[i] = mark{keyOf(id), stamp}
	}
	return marks
}

// Stored withdraws the copies that the named ones among these records replace.
// The records are from [envelope.New], and the broker has acknowledged them all.
func Stored(ctx context.Context, log Appender, records []envelope.Record) error {
	return writer{log, time.Now}.stored(ctx, records)
}

type writer struct {
	log Appender
	now func() time.Time
}

func (w writer) cancel(ctx context.Context, ids []driver.ID, stamp envelope.Stamp) error {
	return w.write(ctx, marksOf(ids, stamp), true)
}

func (w writer) stored(ctx context.Context, records []envelope.Record) error {
	var marks []mark
	for i := range records {
		if r := &records[i]; r.ID.Named() {
			marks = append(marks, mark{keyOf(r.ID), r.Stamp})
		}
	}
	return w.write(ctx, marks, false)
}

// write appends marks until each is in the tiers where readers will look for it. The time
// left shrinks during an append, so after a slow one a mark is repeated in a lower tier.
func (w writer) write(ctx context.Context, marks []mark, cancels bool) error {
	placed := make([]struct {
		tier          int
		written, late bool
	}, len(marks))
	for {
		var batches [Tiers][]mark
		now, done := w.now(), true
		for i, m := range marks {
			p, left := &placed[i], m.due().Sub(now)
			if !p.written || p.tier > nearTier && left < maxTimeLeft[p.tier-1]/2 {
				p.tier, p.written, done = tierFor(left), true, false
				batches[p.tier] = append(batches[p.tier], m)
			}
			if cancels && !p.late && left < lateWithin {
				p.late, done = true, false
				batches[lateTier] = append(batches[lateTier], m)
			}
		}
		if done {
			return nil
		}
		if err := w.appendAll(ctx, batches); err != nil {
			return err
		}
	}
}

func (w writer) appendAll(ctx context.Context, batches [Tiers][]mark) error {
	var tiers []int
	for tier, batch := range batches {
		if len(batch) > 0 {
			tiers = append(tiers, tier)
		}
	}
	return forEachConcurrently(tiers, func(tier int) error { return appendMarks(ctx, w.log, tier, batches[tier]) })
}

func appendMarks(ctx context.Context, log Appender, tier int, marks []mark) error {
	for chunk := range slices.Chunk(marks, marksPerRecord) {
		if err := log.Append(ctx, tier, encode(chunk)); err != nil {
			return err
		}
	}
	return nil
}

func tierFor(left time.Duration) int {
	tier := nearTier
	for tier < farTier && left > maxTimeLeft[tier] {
		tier++
	}
	return tier
}

// forEachConcurrently calls do for all items, and waits for every call.
func forEachConcurrently[T any](items []T, do func(T) error) error {
	if len(items) == 1 {
		return do(items[0])
	}
	var group errgroup.Group
	for _, item := range items {
		group.Go(func() error { return do(item) })
	}
	return group.Wait()
}
