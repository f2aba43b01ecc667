package move_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/anydelay/anydelay/backends/memory"
	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/cron"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/move"
	"github.com/anydelay/anydelay/internal/shared/handling"
	"github.com/anydelay/anydelay/internal/shared/payload"
)

// importSpy is a memory backend that counts what it imports, since a log would deliver each of those.
type importSpy struct {
	driver.Backend
	driver.Mover

	mu       sync.Mutex // guards the rest
	imported int
	fail     error
}

func newImportSpy() *importSpy {
	backend := memory.New()
	return &importSpy{Backend: backend, Mover: backend.(driver.Mover)}
}

func (s *importSpy) Unwrap() driver.Backend { return s.Backend }

func (s *importSpy) Import(ctx context.Context, topic string, since time.Time, items []driver.Item) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	size := 0
	for _, item := range items {
		size += len(item.Payload)
	}
	switch {
	case s.fail != nil:
		return s.fail
	case len(items) > 1000 || size > 1<<20:
		return fmt.Errorf("%w: a batch of %d items and %d bytes", driver.ErrInvalid, len(items), size)
	}
	s.imported += len(items)
	return s.Mover.Import(ctx, topic, since, items)
}

// exportOf lists a topic as the command line does.
func exportOf(t require.TestingT, backend driver.Backend) (lines []driver.Pending) {
	var stored driver.Pending
	ctx := handling.WithStored(context.Background(), &stored)
	for _, err := range delay.New(backend).Waiting(ctx, topic, delay.Filter{Soonest: 10_000}) {
		require.NoError(t, err)
		stored.Timer = payload.TimerOf(stored.Payload)
		lines = append(lines, stored)
	}
	return lines
}

func restore(t require.TestingT, backend driver.Backend, batches ...[]driver.Pending) *move.Restorer {
	r, err := move.NewRestorer(context.Background(), backend, topic)
	require.NoError(t, err)
	for _, batch := range batches {
		require.NoError(t, r.Restore(context.Background(), batch))
	}
	return r
}

func lineOf(msg delay.Message, group string) driver.Pending {
	encoded := payload.Content{Body: msg.Body}.WithTimer(msg.Timer).Encode()
	p := driver.Pending{Record: driver.Record{ID: driver.ID(msg.ID), Payload: encoded, Timer: payload.TimerOf(encoded)}, At: msg.ID.Due()}
	if group != "" {
		p.Group, p.At, p.Failures, p.Error = group, p.At.Add(time.Hour), 2, "no"
	}
	return p
}

func missing(t require.TestingT, r *move.Restorer) int {
	count, _, err := r.Missing(context.Background())
	require.NoError(t, err)
	return count
}

func TestRestoreKeepsTheLastVersionOfEachLineOnce(t *testing.T) {
	t.Parallel()
	rapid.Check(t, func(t *rapid.T) {
		var pool []driver.Pending
		later := time.Now().Add(time.Hour).Truncate(time.Second)
		for i := range 8 {
			msg := delay.At(later, []byte{byte(i)})
			if i >= 3 {
				msg.Timer = fmt.Sprint("timer-", i%2)
			}
			if rapid.Bool().Draw(t, "retrying") {
				pool = append(pool, lineOf(msg, "a"), lineOf(msg, "b"))
			} else {
				pool = append(pool, lineOf(msg, ""))
			}
			pool = append(pool, lineOf(delay.Named("name", later, msg.Body), ""))
		}
		backend, want := newImportSpy(), []driver.Pending(nil)
		for range rapid.IntRange(1, 3).Draw(t, "runs") {
			batches := rapid.SliceOfN(rapid.SliceOfN(rapid.SampledFrom(pool), 0, 12), 1, 4).Draw(t, "batches")
			assert.Zero(t, missing(t, restore(t, backend, batches...)))
			for _, line := range slices.Concat(batches...) {
				want = append(slices.DeleteFunc(want, func(p driver.Pending) bool {
					return p.ID == line.ID && p.Group == line.Group || p.ID != line.ID && p.Timer == line.Timer && p.Timer != driver.ID{}
				}), line)
			}
			require.ElementsMatch(t, want, exportOf(t, backend))
		}
		before := backend.imported
		restore(t, backend, want, want)
		require.Equal(t, before, backend.imported, "what was waiting was imported again")
		require.ElementsMatch(t, want, exportOf(t, backend))
	})
}

func TestRestoreLeavesAMessageThatHasSinceBecomeARetry(t *testing.T) {
	t.Parallel()
	backend, msg := newImportSpy(), delay.After(-time.Minute, nil)
	assert.Equal(t, []string{"a"}, restore(t, backend, []driver.Pending{lineOf(msg, "a")}).Created)
	again := restore(t, backend, []driver.Pending{lineOf(msg, ""), lineOf(delay.After(-time.Minute, nil), "")})
	assert.Equal(t, []int{1, 1, 2}, []int{again.Skipped, again.Overdue, backend.imported})
	assert.Empty(t, again.Created)
}

func TestRestoreKeepsBothLinesOfAnIDWhoseTimerWasRenamedInOne(t *testing.T) {
	t.Parallel()
	backend, msg := memory.New(), delay.Timer("name", time.Now(), nil)
	renamed := msg
	renamed.Timer = "other"
	lines := []driver.Pending{lineOf(renamed, "a"), lineOf(msg, "b")}
	restore(t, backend, lines)
	assert.Equal(t, lines, exportOf(t, backend))
}

func TestRestoreBoundsItsBatches(t *testing.T) {
	t.Parallel()
	var lines []driver.Pending
	for i := range 2500 {
		lines = append(lines, lineOf(delay.After(time.Hour, make([]byte, max(0, i-2494)*100_000)), ""))
	}
	backend := newImportSpy()
	restore(t, backend, lines)
	assert.Len(t, exportOf(t, backend), len(lines))
}

func TestRestoredScheduleKeepsItsOccurrenceAfterAPurge(t *testing.T) {
	inWorld(t, 1, 0, func(w *world) {
		backend := memory.New()
		client := w.client(backend)
		schedule, err := cron.Schedule("report", "0 * * * *", time.UTC, nil)
		require.NoError(w, err)
		require.NoError(w, client.Publish(w.Context(), topic, schedule))
		first := schedule.ID.Due()
		runUntil := func(end time.Time) (runs []string) {
			ctx, cancel := context.WithDeadline(w.Context(), end)
			defer cancel()
			require.NoError(w, client.Consume(ctx, topic, cron.Repeat(func(_ context.Context, d delay.Delivery, occurrence time.Time) error {
				if runs = append(runs, fmt.Sprint(occurrence.Sub(first), " attempt ", d.Attempt)); d.Attempt == 1 && occurrence.Equal(first) {
					return delay.RetryAfter(90*time.Minute, errors.New("no"))
				}
				return nil
			}), delay.Group("a")))
			return runs
		}
		runUntil(first.Add(time.Minute))
		lines := exportOf(w, backend)
		require.NoError(w, client.Purge(w.Context(), topic))
		assert.Zero(w, missing(w, restore(w, backend, lines)))
		assert.Equal(w, []string{"0s attempt 2", "1h0m0s attempt 1"}, runUntil(first.Add(100*time.Minute)))
	})
}

func TestRestoreOnTwoBrokers(t *testing.T) {
	inWorld(t, 1, 0, func(w *world) {
		waiting, cancelled, timer := delay.After(time.Hour, nil), delay.After(time.Hour, nil), delay.Timer("t", time.Now().Add(time.Hour), nil)
		require.NoError(w, w.client(w.b).Publish(w.Context(), topic, waiting, delay.Timer("t", time.Now().Add(2*time.Hour), nil)))
		pair := w.pair(w.a, w.b)
		require.NoError(w, w.client(pair).Cancel(w.Context(), topic, cancelled.ID))

		r := restore(w, pair, []driver.Pending{lineOf(waiting, ""), lineOf(timer, "a")})
		assert.Equal(w, []driver.Pending{lineOf(timer, "a")}, exportOf(w, w.a))
		assert.Equal(w, []driver.Pending{lineOf(waiting, "")}, exportOf(w, w.b))
		groups, err := w.b.Groups(w.Context(), topic)
		require.NoError(w, err)
		assert.Contains(w, groups, "a")
		assert.Zero(w, missing(w, r))

		assert.Equal(w, 1, missing(w, restore(w, pair, []driver.Pending{lineOf(cancelled, "")})), "the broker dropped it, and that must be noticed")
	})
}

func TestRestoreOutlastsAnOutageAndNamesOneThatLasts(t *testing.T) {
	inWorld(t, 1, 0, func(w *world) {
		backend := newImportSpy()
		backend.fail = errors.New("connection refused")
		r := restore(w, backend)
		ctx, cancel := context.WithTimeout(w.Context(), time.Minute)
		defer cancel()
		require.ErrorIs(w, r.Restore(ctx, []driver.Pending{lineOf(delay.After(time.Hour, nil), "")}), backend.fail)

		time.AfterFunc(5*time.Second, func() {
			backend.mu.Lock()
			defer backend.mu.Unlock()
			backend.fail = nil
		})
		restore(w, backend, []driver.Pending{lineOf(delay.After(time.Hour, []byte("later")), "")})
		lines := exportOf(w, backend)
		require.Len(w, lines, 1)
		assert.True(w, strings.HasSuffix(string(lines[0].Payload), "later"))
	})
}
