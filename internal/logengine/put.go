package logengine

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/logengine/marks"
	"github.com/anydelay/anydelay/internal/shared/concur"
)

// inDoubtPause is the wait between two tries to learn a write's outcome.
const inDoubtPause = 20 * time.Millisecond

// send starts to store records, and returns the write of each. An error means that it sent none.
type send func(ctx context.Context, records []envelope.Record) ([]Write, error)

// Await waits until a write's outcome is known or ctx ends. It is for a caller that
// cannot come back for the outcome, and would otherwise store the record twice.
func Await(ctx context.Context, w Write) error {
	err := w.Wait(ctx)
	for err != nil && !w.Failed() && concur.Sleep(ctx, inDoubtPause) {
		err = w.Wait(ctx)
	}
	return err
}

// Put stamps and stores records, and then the marks of the named ones and the timers.
// If it fails part of the way, it returns a [driver.PartialError].
func (b *Backend) Put(ctx context.Context, topic string, records []driver.Record) error {
	p := put{backend: b, topic: topic, stamped: envelope.New(topic, records)}
	var err error
	if p.writes, err = b.publish(ctx, topic, p.stamped); err != nil {
		return err
	}
	if err = p.finish(ctx, 0, len(records)); err == nil || !slices.ContainsFunc(p.writes, mayBeStored) {
		return err
	}
	p.last = make(map[driver.ID]int, len(records))
	for i, record := range records {
		p.last[cmp.Or(record.Timer, record.ID)] = i
	}
	return &driver.PartialError{Err: err, Resume: p.resume}
}

// Cancel implements [driver.Backend].
func (b *Backend) Cancel(ctx context.Context, topic string, ids []driver.ID) error {
	return marks.CancelKeys(ctx, b.transport, topic, ids, envelope.NewStamp())
}

func mayBeStored(w Write) bool { return w != nil && !w.Failed() }

// put is the progress of one Put. It needs no lock, since concurrent calls have separate ranges.
type put struct {
	backend *Backend
	topic   string
	stamped []envelope.Record
	writes  []Write
	last    map[driver.ID]int // the last index in the batch of each timer, and of each other ID
}

// publish is the [send] for all of a topic's groups.
func (b *Backend) publish(ctx context.Context, topic string, records []envelope.Record) ([]Write, error) {
	return b.timers.sendChecked(ctx, records, "", time.Now(), func(ctx context.Context, records []envelope.Record) ([]Write, error) {
		return b.transport.Publish(ctx, topic, records)
	})
}

// resume sends the failed records of a range again.
func (p put) resume(ctx context.Context, from, to int) error {
	var (
		indexes []int
		again   []envelope.Record
	)
	for i := from; i < to; i++ {
		if p.writes[i].Failed() {
			indexes, again = append(indexes, i), append(again, p.restamped(i))
		}
	}
	if len(again) > 0 {
		writes, err := p.backend.publish(ctx, p.topic, again)
		if err != nil {
			return err
		}
		for j, i := range indexes {
			p.stamped[i], p.writes[i] = again[j], writes[j]
		}
	}
	return p.finish(ctx, from, to)
}

// restamped gives a record a new stamp, so that a named one or a timer replaces the copy that its
// failed write may have left. A record that a later one of the batch replaces keeps its stamp.
func (p put) restamped(i int) envelope.Record {
	r := p.stamped[i]
	if p.last[cmp.Or(r.Timer, r.ID)] != i {
		return r
	}
	return envelope.New(p.topic, []driver.Record{{ID: r.ID, Payload: r.Payload, Timer: r.Timer}})[0]
}

// finish waits for every write of a range, and stores its marks if all succeeded.
func (p put) finish(ctx context.Context, from, to int) error {
	var first error
	for _, w := range p.writes[from:to] {
		first = cmp.Or(first, w.Wait(ctx))
	}
	if first != nil {
		return first
	}
	return p.backend.markStored(ctx, p.topic, p.stamped[from:to])
}

// markStored withdraws what the records replace, once the broker has them.
func (b *Backend) markStored(ctx context.Context, topic string, stored []envelope.Record) error {
	if err := marks.Stored(ctx, b.transport.Marks(topic), stored); err != nil {
		return err
	}
	return marks.StoredTimers(ctx, b.transport, topic, stored)
}
