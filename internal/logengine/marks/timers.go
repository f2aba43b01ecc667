package marks

import (
	"context"
	"strings"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
)

const (
	// TimerSpan is the longest that a timer's record may travel without a check of its timer's marks.
	// It is a little over a day, so that a daily schedule needs no check on its way.
	TimerSpan = 25 * time.Hour

	// TimerTier holds the marks of timers. It keeps them for several times TimerSpan.
	TimerTier = 2

	// TimersSuffix follows a topic in the label of all its timers' marks. No topic's name has a slash.
	TimersSuffix = "/timers"
	// TimerCancelsSuffix labels a second copy of the cancels alone, which is far quicker to read for dead letters.
	TimerCancelsSuffix = "/timer-cancels"
)

// IsTimersLabel reports whether a label has [TimersSuffix].
func IsTimersLabel(label string) bool { return strings.HasSuffix(label, TimersSuffix) }

// cancelTimers withdraws every version with a lower stamp, dead letters too.
func cancelTimers(ctx context.Context, logs []Appender, timers []driver.ID, stamp envelope.Stamp) error {
	marks := marksOf(timers, stamp)
	return forEachConcurrently(logs, func(log Appender) error { return appendMarks(ctx, log, TimerTier, marks) })
}

// StoredTimers is [Stored] for the records that are versions of timers.
func StoredTimers(ctx context.Context, logs Labelled, topic string, records []envelope.Record) error {
	var marks []mark
	for i := range records {
		if r := &records[i]; r.IsTimer() {
			marks = append(marks, mark{keyOf(r.Timer), r.Stamp})
		}
	}
	if len(marks) == 0 {
		return nil
	}
	return appendMarks(ctx, logs.Marks(topic+TimersSuffix), TimerTier, marks)
}

// StoredSnoozes withdraws the other copies of snoozes that the broker has acknowledged: see [envelope.Record.Snooze].
func StoredSnoozes(ctx context.Context, logs Labelled, topic string, snoozes []envelope.Copy) error {
	if len(snoozes) == 0 {
		return nil
	}
	marks := make([]mark, len(snoozes))
	for i, c := range snoozes {
		marks[i] = mark{keyOf(c.ID), c.Stamp}
	}
	return appendMarks(ctx, logs.Marks(topic+TimersSuffix), TimerTier, marks)
}

// WithdrawnRecords is [Reader.Withdrawn] for records that are not dead. It also heeds the marks of their timers, and of their removals.
func (r *Reader) WithdrawnRecords(ctx context.Context, records []*envelope.Record, maxAge time.Duration) ([]bool, time.Time, error) {
	now := r.now()
	asOf := now.Add(-maxAge)
	copies, indexes := make([]envelope.Copy, 0, 2*len(records)), make([]int, 0, 2*len(records))
	for i, record := range records {
		copies, indexes = append(copies, record.Copy, record.Removal()), append(indexes, i, i)
	}
	queries := r.queriesFor(copies, asOf, now)
	for _, q := range queries {
		q.indexes = indexes
	}
	return r.ask(ctx, len(records), now, append(queries, r.timerQueries(records, asOf, now)...))
}

// WithdrawnTimers is [Reader.WithdrawnRecords] with the marks of timers alone.
func (r *Reader) WithdrawnTimers(ctx context.Context, records []*envelope.Record, maxAge time.Duration) ([]bool, time.Time, error) {
	now := r.now()
	return r.ask(ctx, len(records), now, r.timerQueries(records, now.Add(-maxAge), now))
}

// WithdrawnLetters is [Reader.Withdrawn] for dead letters, which a timer's cancel withdraws and its replacement
// does not. It reads the cancels that are still kept, so the letters must be pruned before those expire.
func (r *Reader) WithdrawnLetters(ctx context.Context, letters []*envelope.Record, maxAge time.Duration) ([]bool, error) {
	now := r.now()
	asOf, oldest := now.Add(-maxAge), now.Add(skewMargin-r.timerCancels.retention)
	cancels := newTimerQuery(r.timerCancels, asOf, now)
	for i, l := range letters {
		if l.IsTimer() {
			cancels.addTimer(i, envelope.Copy{ID: l.Timer, Stamp: l.Stamp, Since: later(l.Since, oldest)})
		}
	}
	withdrawn, _, err := r.ask(ctx, len(letters), now, append(r.queriesFor(copiesOf(letters), asOf, now), nonEmpty(cancels)...))
	return withdrawn, err
}

// KnownWithdrawn reports which records are withdrawn by the marks of timers that were read already. It asks no broker.
func (r *Reader) KnownWithdrawn(ctx context.Context, records []*envelope.Record) []bool {
	withdrawn := make([]bool, len(records))
	for _, q := range r.timerQueries(records, time.Time{}, r.now()) {
		if q.cache.lock.Acquire(ctx) == nil {
			q.cache.lookUp(q)
			q.cache.lock.Release()
			q.report(withdrawn)
		}
	}
	return withdrawn
}

func copiesOf(records []*envelope.Record) []envelope.Copy {
	copies := make([]envelope.Copy, len(records))
	for i, record := range records {
		copies[i] = record.Copy
	}
	return copies
}

func (r *Reader) timerQueries(records []*envelope.Record, asOf, now time.Time) []*query {
	var all, cancels *query
	for i, record := range records {
		if !record.IsTimer() {
			continue
		}
		if all == nil {
			r.foundTimers()
			all, cancels = newTimerQuery(r.timers, asOf, now), newTimerQuery(r.timerCancels, asOf, now)
		}
		v := record.Version()
		if v.Redriven.Compare(v.Stamp) > 0 {
			cancels.addTimer(i, v.Copy) // a cancel that overlapped the redrive can have a lower stamp than that
			v.Stamp, v.Since = v.Redriven, later(v.Since, time.Unix(0, v.Redriven.Clock))
		}
		all.addTimer(i, v.Copy)
		if snooze, ok := record.Snooze(); ok {
			all.addTimer(i, snooze)
		}
	}
	return nonEmpty(all, cancels)
}

func newTimerQuery(cache *tierCache, asOf, now time.Time) *query {
	return &query{cache: cache, now: now, asOf: asOf, decisive: true}
}

func (q *query) addTimer(index int, c envelope.Copy) {
	q.copies, q.indexes = append(q.copies, c), append(q.indexes, index)
	q.window.include(q.windowOf(c))
}

func nonEmpty(queries ...*query) (kept []*query) {
	for _, q := range queries {
		if q != nil && len(q.copies) > 0 {
			kept = append(kept, q)
		}
	}
	return kept
}
