package delay_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/anydelay/anydelay/backends/memory"
	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
)

func TestTimerIDIsStableAndHasNoDueTime(t *testing.T) {
	id := delay.TimerID("abc")
	// SHA-256("abc") begins with ba7816bf 8f01cfea 414140de 5dae2223.
	assert.Equal(t, "fe7816bf-8f01-8fea-8141-40de5dae2223", id.String())
	parsed, err := delay.ParseID(id.String())
	require.NoError(t, err)
	assert.Equal(t, id, parsed)
	assert.Zero(t, id.Due())
	assert.False(t, driver.ID(id).Named())
}

func TestWrongTimersAreRefused(t *testing.T) {
	inFakeTime(t, func(r *fixture) {
		due := time.Now().Add(time.Hour)
		for _, name := range []string{"", strings.Repeat("é", 129), "\xff"} {
			for _, err := range []error{
				r.Publish(r.Context(), topic, delay.After(0, nil), delay.Timer(name, due, nil)),
				r.Cancel(r.Context(), topic, delay.TimerID(name)),
			} {
				require.ErrorIs(r, err, delay.ErrInvalid)
				assert.ErrorContains(r, err, "1 to 256 bytes of UTF-8")
			}
		}
		named := delay.Named("a", due, nil)
		named.Timer = "a"
		for _, msg := range []delay.Message{named, {ID: delay.TimerID("a"), Timer: "a"}, delay.Timer("a", time.Time{}, nil)} {
			require.ErrorIs(r, r.Publish(r.Context(), topic, msg), delay.ErrInvalid)
		}
		r.publish(delay.Timer(strings.Repeat("é", 128), due, nil))
		stats, err := r.Stats(r.Context(), topic)
		r.must(err)
		assert.Equal(r, delay.Stats{Scheduled: 1}, stats)
	})
}

func TestLastVersionOfATimerInOneCallIsTheOnlyOneStored(t *testing.T) {
	inFakeTime(t, func(r *fixture) {
		var stored syncList[driver.Record]
		r.backend.put = func(_ context.Context, records []driver.Record) error {
			stored.add(records...)
			return nil
		}
		var msgs []delay.Message
		for i := range 3000 {
			msgs = append(msgs, delay.Timer("chat", time.Now().Add(time.Duration(3000-i)*time.Second), nil))
		}
		r.publish(msgs...)
		require.Len(r, stored.all(), 1)
		assert.EqualValues(r, msgs[2999].ID, stored.all()[0].ID)
		assert.EqualValues(r, delay.TimerID("chat"), stored.all()[0].Timer)
	})
}

func TestReschedule(t *testing.T) {
	due := func(seconds int) time.Time { return time.Now().Add(time.Duration(seconds) * time.Second) }
	for name, pair := range map[string]func() (first delay.Message, old delay.ID, second delay.Message){
		"another ID": func() (delay.Message, delay.ID, delay.Message) {
			first := delay.At(due(10), nil)
			return first, first.ID, delay.At(due(20), nil)
		},
		"the same named ID": func() (delay.Message, delay.ID, delay.Message) {
			return delay.Named("a", due(20), nil), delay.NamedID("a", due(20)), delay.Named("a", due(20), nil)
		},
		"the same timer": func() (delay.Message, delay.ID, delay.Message) {
			return delay.Timer("a", due(10), nil), delay.TimerID("a"), delay.Timer("a", due(20), nil)
		},
		"its last version": func() (delay.Message, delay.ID, delay.Message) {
			first := delay.Timer("a", due(10), nil)
			return first, first.ID, delay.Timer("a", due(20), nil)
		},
		"another timer": func() (delay.Message, delay.ID, delay.Message) {
			return delay.Timer("a", due(10), nil), delay.TimerID("a"), delay.Timer("b", due(20), nil)
		},
	} {
		t.Run(name, func(t *testing.T) {
			inFakeTime(t, func(r *fixture) {
				starts := r.watch(succeed)
				first, old, second := pair()
				r.publish(first)
				r.must(delay.Reschedule(r.Context(), r, topic, old, second))
				r.advance(time.Hour)
				r.wantStarts(starts, start{20 * time.Second, 1})
			})
		})
	}
}

func TestRescheduleThatIsRefusedChangesNothing(t *testing.T) {
	inFakeTime(t, func(r *fixture) {
		starts, first := r.watch(succeed), delay.After(time.Second, nil)
		r.publish(first)
		require.ErrorIs(r, delay.Reschedule(r.Context(), r, topic, delay.ID{}, delay.After(time.Minute, nil)), delay.ErrInvalid)
		require.ErrorIs(r, delay.Reschedule(r.Context(), r, topic, first.ID, delay.Message{}), delay.ErrInvalid)
		r.advance(time.Hour)
		r.wantStarts(starts, start{time.Second, 1})
	})
}

func TestBackendOfTheFirstReleaseRefusesWhatItLacks(t *testing.T) {
	client := delay.New(struct{ driver.Backend }{memory.New()})
	defer client.Close()
	ctx, handler := t.Context(), func(context.Context, delay.Delivery) error { return nil }
	for call, err := range map[string]error{
		"Publish":     client.Publish(ctx, topic, delay.Timer("a", time.Now(), nil)),
		"Cancel":      client.Cancel(ctx, topic, delay.TimerID("a")),
		"CreateGroup": client.CreateGroup(ctx, topic, "g"),
		"Pause":       client.Pause(ctx, topic, "g"),
		"Resume":      client.Resume(ctx, topic, "g"),
		"Ping":        client.Ping(ctx),
		"Rate":        client.Consume(ctx, topic, handler, delay.Rate(1, time.Second)),
		"MaxCrashes":  client.Consume(ctx, topic, handler, delay.MaxCrashes(1)),
	} {
		assert.ErrorIs(t, err, errors.ErrUnsupported, call)
	}
}
