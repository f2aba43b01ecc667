package timertest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
)

// through returns a new client for the same topic, whose transport is wrapped.
func (f *fixture) through(wrap func(logengine.Transport) logengine.Transport) *fixture {
	transport, err := f.namespace.Transport(f.ctx, f.namespace.url, f.logger)
	require.NoError(f, err)
	other := *f
	other.backend = logengine.New(wrap(transport), logengine.Config{Keep: time.Hour, Logger: f.logger})
	other.backend.SetTimerSpan(span)
	f.Cleanup(func() { require.NoError(f, other.backend.Close()) })
	return &other
}

// refusingOnce refuses the first Publish to a topic.
type refusingOnce struct {
	logengine.Transport
	topic   string
	refused atomic.Bool
}

func (t *refusingOnce) Publish(ctx context.Context, topic string, records []envelope.Record) ([]logengine.Write, error) {
	if topic == t.topic && !t.refused.Swap(true) {
		return nil, driver.ErrRefused
	}
	return t.Transport.Publish(ctx, topic, records)
}

// consumerFindsTheChecks needs a namespace that has had no long timer. The check is postponed once.
func consumerFindsTheChecks(f *fixture) {
	transport := &refusingOnce{topic: f.topic}
	c := f.through(func(t logengine.Transport) logengine.Transport {
		transport.Transport = t
		return transport
	}).subscribe()
	f.put(version("long", 2*span, "long"))
	c.expect("long")
	require.True(f, transport.refused.Load())
}

// filterTaker gives the relay's filter to a mover of the test's.
type filterTaker struct {
	logengine.Transport
	mover *logengine.FilteredMover
}

func (t filterTaker) FilterRelay(filter logengine.Filter) { t.mover.SetFilter(filter) }

var errMoved = errors.New("moved")

// failingMover tells the moves that reach it by their error.
type failingMover struct{ logengine.Mover }

func (failingMover) Move(_ context.Context, _ time.Time, moves []logengine.Move) []logengine.Write {
	return slices.Repeat([]logengine.Write{logengine.FinishedWrite{Err: errMoved}}, len(moves))
}

func relayDropsReplacedTimers(f *fixture) {
	const timers = 100
	records := []driver.Record{{Payload: []byte("no timer")}}
	for i := range timers {
		records = append(records, version(fmt.Sprint(i), span, ""))
	}
	var moves []logengine.Move
	want := []bool{true}
	for _, r := range envelope.New(f.topic, records) {
		moves = append(moves, logengine.Move{LevelRecord: &logengine.LevelRecord{Value: r.Encode()}})
	}
	for i := range timers {
		if want = append(want, i%10 != 0); i%10 == 0 {
			f.put(version(fmt.Sprint(i), span, "replacement"))
		}
	}

	mover := &logengine.FilteredMover{Mover: failingMover{}}
	f.through(func(t logengine.Transport) logengine.Transport { return filterTaker{t, mover} }).backend.CheckTimers()
	f.retry(func() error {
		var moved []bool
		for i, w := range mover.Move(f.ctx, time.Now(), moves) {
			moved = append(moved, w.Failed())
			require.False(f, want[i] && !moved[i], "record %d was dropped", i)
		}
		if !slices.Equal(moved, want) {
			return errMoved
		}
		return nil
	})
}
