package consume

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"golang.org/x/sync/errgroup"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/amqpconn"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/topology"
)

const drainWorkers = 4

var drainLimits = browseLimits{pageSize: 500, pageBytes: 1 << 20, finishTimeout: 5 * time.Second}

// Drained has the delivery tags of a page's messages that are to leave their queue. The others are put back.
type Drained struct {
	Acked []uint64
	// Rejected ones are dead-lettered.
	Rejected []uint64
}

// Drain passes the messages that a queue has at the start, and maybe later ones, to visit, in up to four calls at a time. A
// page is read only when visit can take it. The context of visit outlasts ctx a little, and its result counts even with an error.
func Drain(ctx context.Context, ns *topology.Namespace, conn *amqpconn.Conn, queue string, visit func(context.Context, []amqp.Delivery) (Drained, error)) error {
	var (
		working  errgroup.Group
		starting sync.Once
		left     atomic.Int64
		failed   atomic.Bool
		work     func() error
	)
	work = func() error {
		br := &browser{ns: ns, queue: queue, limits: drainLimits}
		err := br.visitPages(ctx, conn, func(ctx context.Context, page []amqp.Delivery) (bool, error) {
			starting.Do(func() {
				left.Store(int64(page[0].MessageCount) + 1)
				for i := 1; i < drainWorkers && left.Load() > int64(i*len(page)); i++ {
					working.Go(work)
				}
			})
			left.Add(-int64(len(page)))
			drained, err := visit(ctx, page)
			err = cmp.Or(err, br.settle(ctx, drained.Rejected, reject), br.settle(ctx, drained.Acked, ack))
			return left.Load() > 0 && !failed.Load(), err
		})
		if err != nil {
			failed.Store(true)
		}
		if br.ch != nil {
			br.ch.CloseAsync()
		}
		return err
	}
	working.Go(work)
	return working.Wait()
}
