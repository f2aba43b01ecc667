package move_test

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/anydelay/anydelay/backends/memory"
	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/move"
	"github.com/anydelay/anydelay/internal/shared/stamps"
	"github.com/anydelay/anydelay/internal/testkit/bubble"
	_ "github.com/anydelay/anydelay/internal/testkit/seeded"
)

const topic = "orders"

var (
	quiet     = slog.New(slog.DiscardHandler)
	errKilled = errors.New("killed")
)

// world is two brokers in fake time, and the links to them.
type world struct {
	*testing.T
	a, b *link
	// onRead, unless nil, is told what the mover is about to write.
	onRead func([]driver.Item)

	mu     sync.Mutex // guards the rest
	random *rand.Rand
	// slowest is the longest that a request or an answer travels.
	slowest time.Duration
	// moverSteps is how many steps the mover has left before it is killed, or negative for no limit.
	moverSteps int
	kills      int
}

func inWorld(t *testing.T, seed uint64, slowest time.Duration, test func(*world)) {
	bubble.Test(t, func(t *testing.T) {
		time.Sleep(time.Until(time.Unix(0, stamps.At(time.Now()).Clock).Truncate(time.Hour).Add(time.Hour))) // stamps outlive a bubble
		w := &world{T: t, random: rand.New(rand.NewPCG(seed, 0)), slowest: slowest, moverSteps: -1}
		w.a, w.b = newLink(w), newLink(w)
		test(w)
	})
}

func (w *world) intN(n int) int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.random.IntN(n)
}

func (w *world) upTo(d time.Duration) time.Duration { return time.Duration(w.intN(int(d) + 1)) }

func (w *world) travel() { time.Sleep(w.upTo(w.slowest)) }

// moverStep takes one of the mover's steps, and fails if it is killed there.
func (w *world) moverStep() error {
	w.travel()
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.moverSteps--; w.moverSteps == -1 {
		w.kills++
		return errors.Join(errKilled, driver.ErrRefused) // which ends the move
	}
	return nil
}

func (w *world) pair(to, from *link) *move.Pair {
	p, err := move.NewPair(w.Context(), to, from, quiet)
	require.NoError(w, err)
	return p
}

func (w *world) client(b driver.Backend) *delay.Client {
	c := delay.New(b, delay.WithLogger(quiet))
	w.Cleanup(func() { c.Close() })
	return c
}

// link is a memory backend whose writes take a random time before they take effect, and another before they return.
type link struct {
	driver.Backend
	driver.Mover
	world *world
}

func newLink(w *world) *link {
	backend := memory.New()
	return &link{Backend: backend, Mover: backend.(driver.Mover), world: w}
}

func (l *link) Unwrap() driver.Backend { return l.Backend }

func (l *link) slowly(call func() error) error {
	l.world.travel()
	defer l.world.travel()
	return call()
}

func (l *link) Put(ctx context.Context, topic string, records []driver.Record) error {
	return l.slowly(func() error { return l.Backend.Put(ctx, topic, records) })
}

func (l *link) Apply(ctx context.Context, topic string, c driver.Change) error {
	return l.slowly(func() error { return l.Mover.Apply(ctx, topic, c) })
}

func (l *link) SetPaused(ctx context.Context, topic, group string, paused bool) error {
	return l.slowly(func() error { return l.Backend.(driver.Pauser).SetPaused(ctx, topic, group, paused) })
}

func (l *link) Import(ctx context.Context, topic string, since time.Time, items []driver.Item) error {
	if l.world.onRead != nil {
		l.world.onRead(items)
	}
	if err := l.world.moverStep(); err != nil {
		return err
	}
	return errors.Join(l.Mover.Import(ctx, topic, since, items), l.world.moverStep())
}
