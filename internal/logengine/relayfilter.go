package logengine

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/anydelay/anydelay/internal/logengine/envelope"
)

const (
	// busyTimers is how many of a topic's timers in one batch make it worth a relay's while to read their marks.
	busyTimers = 100
	// filterTimeout bounds a relay's wait for marks that another goroutine is adding to.
	filterTimeout = 20 * time.Millisecond
)

// Filter reports which of a relay's moves are needless, or returns nil if none is.
type Filter func(ctx context.Context, moves []Move) (needless []bool)

// RelayHost is a [Transport] whose relay can take a filter.
type RelayHost interface {
	// FilterRelay gives the filter to the relay, if one is running.
	FilterRelay(Filter)
}

// FilteredMover is a [Mover] that drops needless moves, once it has a filter.
type FilteredMover struct {
	Mover
	filter atomic.Pointer[Filter]
}

// SetFilter may be called while the relay runs.
func (m *FilteredMover) SetFilter(f Filter) { m.filter.Store(&f) }

// Move implements [Mover].
func (m *FilteredMover) Move(ctx context.Context, now time.Time, moves []Move) []Write {
	var needless []bool
	if filter := m.filter.Load(); filter != nil {
		needless = (*filter)(ctx, moves)
	}
	if needless == nil {
		return m.Mover.Move(ctx, now, moves)
	}
	var needed []Move
	var indexes []int
	for i, move := range moves {
		if !needless[i] {
			needed, indexes = append(needed, move), append(indexes, i)
		}
	}
	writes := slices.Repeat([]Write{FinishedWrite{}}, len(moves))
	if len(needed) > 0 {
		for j, w := range m.Mover.Move(ctx, now, needed) {
			writes[indexes[j]] = w
		}
	}
	return writes
}

// replacedInTransit is a [Filter] for the timers that this client already knows to be withdrawn. No
// promise rests on it, but a timer that is replaced often then costs the broker and its groups far less.
func (t *timers) replacedInTransit(ctx context.Context, moves []Move) (needless []bool) {
	type batch struct {
		records []*envelope.Record
		indexes []int
	}
	var byTopic map[string]*batch
	for i, move := range moves {
		record := envelope.DecodeTimer(move.Value)
		if record == nil {
			continue
		}
		if byTopic == nil {
			byTopic = map[string]*batch{}
		}
		b := byTopic[record.Topic]
		if b == nil {
			b = &batch{}
			byTopic[record.Topic] = b
		}
		b.records, b.indexes = append(b.records, record), append(b.indexes, i)
	}
	if byTopic == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, filterTimeout)
	defer cancel()
	needless = make([]bool, len(moves))
	for topic, b := range byTopic {
		if len(b.records) >= busyTimers {
			t.readers.borrow(topic)
		}
		if reader := t.backend.readers.Find(topic); reader != nil {
			for j, withdrawn := range reader.KnownWithdrawn(ctx, b.records) {
				needless[b.indexes[j]] = withdrawn
			}
		}
	}
	return needless
}
