package logengine

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/logengine/marks"
	_ "github.com/anydelay/anydelay/internal/testkit/seeded"
)

var errAway = errors.New("the broker is away")

// fakeWrite is in doubt for some waits, and then stored or refused.
type fakeWrite struct {
	waits   int
	refused bool
}

func (w *fakeWrite) Wait(context.Context) error {
	if w.waits--; w.waits >= 0 || w.refused {
		return errAway
	}
	return nil
}

func (w *fakeWrite) Failed() bool { return w.refused && w.waits < 0 }

// publisher is as much of a transport as Put uses.
type publisher struct {
	Transport
	marks.Source
	send        send
	appendMarks func() error
}

func (p publisher) Publish(ctx context.Context, _ string, records []envelope.Record) ([]Write, error) {
	return p.send(ctx, records)
}
func (p publisher) Marks(string) marks.Log                    { return p }
func (p publisher) Append(context.Context, int, []byte) error { return p.appendMarks() }

func TestEachRecordIsStoredOnceAndTheLastOfAnIDOrTimerWins(t *testing.T) {
	due := time.Now().Add(time.Hour).Truncate(time.Second)
	rapid.Check(t, func(t *rapid.T) {
		var records []driver.Record
		for i, name := range rapid.SliceOfN(rapid.StringMatching("[abcd]"), 1, 8).Draw(t, "names") {
			record := driver.Record{ID: driver.ID(delay.NamedID(name, due)), Payload: []byte{byte(i)}}
			if name > "b" {
				record.ID, record.Timer = driver.ID(delay.At(due, nil).ID), driver.ID(delay.TimerID(name))
			}
			records = append(records, record)
		}
		faults := 10
		fault := func() bool { faults--; return faults > 0 && rapid.Bool().Draw(t, "fault") }
		var stored []envelope.Record
		send := func(_ context.Context, records []envelope.Record) (writes []Write, _ error) {
			for _, r := range records {
				w := &fakeWrite{waits: rapid.IntRange(0, 2).Draw(t, "waits"), refused: fault()}
				if writes = append(writes, w); !w.refused {
					stored = append(stored, r)
				}
			}
			return writes, nil
		}
		marked := false
		appendMarks := func() error {
			if fault() {
				return errAway
			}
			marked = true
			return nil
		}
		backend := New(publisher{send: send, appendMarks: appendMarks}, Config{Logger: slog.Default()})

		err := errAway
		for err != nil {
			err = backend.Put(t.Context(), "orders", records)
			if partial, ok := errors.AsType[*driver.PartialError](err); ok {
				for err != nil {
					err = partial.Resume(t.Context(), 0, len(records))
				}
			}
		}

		require.True(t, marked)
		require.Len(t, stored, len(records))
		for _, a := range stored {
			for _, b := range stored {
				if cmp.Or(a.Timer, a.ID) == cmp.Or(b.Timer, b.ID) && a.Stamp.Compare(b.Stamp) > 0 {
					require.Greater(t, a.Payload[0], b.Payload[0])
				}
			}
		}
	})
}
