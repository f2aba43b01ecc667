package moving

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/anydelay/anydelay/backends/memory"
	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/move"
	"github.com/anydelay/anydelay/internal/testkit/bubble"
)

// slowImports is a memory backend that answers an import a second after it has stored it.
type slowImports struct {
	driver.Backend
	driver.Mover
}

func (s slowImports) Unwrap() driver.Backend { return s.Backend }

func (s slowImports) Import(ctx context.Context, topic string, since time.Time, items []driver.Item) error {
	err := s.Mover.Import(ctx, topic, since, items)
	time.Sleep(time.Second)
	return errors.Join(err, ctx.Err())
}

func words(c *Count) string { return strings.Join(strings.Fields(string(c.Table()))[7:], " ") }

func TestStoppedMoveLeavesNoMessageOnBothBrokers(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		from, to := memory.New(), memory.New()
		client := delay.New(from)
		defer client.Close()
		for range 3500 {
			require.NoError(t, client.Publish(t.Context(), "orders", delay.After(time.Hour, nil)))
		}
		scheduled := func(b driver.Backend) int64 {
			stats, err := b.Stats(t.Context(), "orders")
			require.NoError(t, err)
			return stats.Scheduled
		}
		m, err := New(t.Context(), t.Context(), from, slowImports{to, to.(driver.Mover)}, slog.New(slog.DiscardHandler))
		require.NoError(t, err)
		assert.EqualValues(t, 3500, m.estimate(t.Context(), nil))
		noTerminal, err := os.Open(os.DevNull)
		require.NoError(t, err)
		defer noTerminal.Close()

		stop, cancel := context.WithTimeout(t.Context(), 1500*time.Millisecond)
		defer cancel()
		count, err := m.Run(stop, nil, 0, noTerminal)
		require.ErrorIs(t, err, move.ErrUnfinished)
		assert.Equal(t, []int64{1500, 2000}, []int64{scheduled(from), scheduled(to)})
		assert.Equal(t, "orders 2000 2000 0 0 0 unknown", words(count))

		count, err = m.Run(t.Context(), nil, 0, noTerminal)
		require.NoError(t, err)
		assert.Equal(t, "orders 1500 1500 0 0 0 0", words(count))
	})
}

func TestLeftIsUnknownUntilItIsCounted(t *testing.T) {
	c := newCount(nil)
	want := func(moved, left int64, table string) {
		t.Helper()
		gotMoved, gotLeft := c.Totals()
		assert.Equal(t, []any{moved, left, table}, []any{gotMoved, gotLeft, words(c)})
	}
	want(0, -1, "")
	result := move.Result{Left: map[string]int64{"a": 0, "b": 2, "": 0}}
	c.update(result)
	want(0, 2, "a 0 0 0 0 0 0 b 0 0 0 0 0 2")

	result.Moved = map[string]move.Counts{"a": {Waiting: 1, Retrying: 2, Due: 3, Dead: 4}}
	c.update(result)
	want(10, -1, "a 10 1 2 3 4 unknown b 0 0 0 0 0 2")

	result.Left = map[string]int64{"a": 0, "": -1}
	c.update(result)
	want(10, -1, "(others) 0 0 0 0 0 unknown a 10 1 2 3 4 0 b 0 0 0 0 0 0")
}
