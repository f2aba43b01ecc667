package moving

import (
	"context"
	"math"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/concur"
)

const (
	// stopGrace is how long a pass has, after the last batch that it may store, to remove those batches and return.
	stopGrace = 10 * time.Second
	// DrainTime is the longest that a move takes to stop. Storing a batch may take 10 s.
	DrainTime = 10*time.Second + stopGrace
)

// drainer is the old broker of a move. When the move's context ends it takes no more batches, but finishes
// those under way. Cutting one short would leave it on both brokers, and its messages could run twice.
type drainer struct {
	driver.Backend
	driver.Mover
	abort context.Context
}

func newDrainer(abort context.Context, backend driver.Backend) (*drainer, error) {
	mover, err := driver.As[driver.Mover](backend)
	return &drainer{Backend: backend, Mover: mover, abort: abort}, err
}

func (d *drainer) Unwrap() driver.Backend { return d.Backend }

func (d *drainer) Export(stop context.Context, topics []string, everything bool, take func(context.Context, driver.Batch) error) (map[string]int64, error) {
	if stop.Err() != nil {
		return nil, context.Cause(stop)
	}
	ctx, cancel := context.WithCancel(d.abort)
	defer cancel()
	const all = math.MaxInt32
	taking := semaphore.NewWeighted(all)
	awaitTakes := func() {
		if taking.Acquire(ctx, all) == nil {
			taking.Release(all)
		}
	}
	defer context.AfterFunc(stop, func() {
		awaitTakes()
		concur.Sleep(ctx, stopGrace)
		cancel()
	})()
	return d.Mover.Export(ctx, topics, everything, func(ctx context.Context, batch driver.Batch) error {
		if taking.Acquire(stop, 1) != nil {
			awaitTakes() // since a backend may end the others at this error
			return context.Cause(stop)
		}
		defer taking.Release(1)
		return take(ctx, batch)
	})
}
