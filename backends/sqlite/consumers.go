package sqlite

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"
)

// Each open subscription has a row in anydelay_consumers, for Inspect to count. A heartbeat keeps
// the row fresh, since a subscription makes no call while its consumer is busy with other work.
const (
	heartbeatInterval = 10 * time.Second
	consumerTimeout   = 25 * time.Second
	// leaveTimeout is how long Close waits for the write lock to delete the row, which would otherwise time out.
	leaveTimeout = 2 * time.Second

	ofConsumers = " FROM anydelay_consumers WHERE namespace = ? AND topic_name = ? AND group_name = ?"

	upsertConsumer      = "INSERT OR REPLACE INTO anydelay_consumers VALUES (?, ?, ?, ?, ?)"
	deleteConsumer      = "DELETE" + ofConsumers + " AND consumer = ?"
	countConsumers      = "SELECT count(*)" + ofConsumers + " AND seen_at > ?"
	deleteDeadConsumers = "DELETE FROM anydelay_consumers WHERE seen_at <= ?"
)

// consumers is a backend's open subscriptions. Its heartbeat runs from the first one until close.
type consumers struct {
	beating sync.WaitGroup

	mu   sync.Mutex // guards the rest
	open map[*subscription]struct{}
	stop context.CancelFunc
}

func (cs *consumers) add(s *subscription) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	if cs.open == nil {
		ctx, stop := context.WithCancel(context.Background())
		cs.open, cs.stop = map[*subscription]struct{}{}, stop
		cs.beating.Go(func() { s.backend.runHeartbeat(ctx) })
	}
	cs.open[s] = struct{}{}
}

func (cs *consumers) remove(s *subscription) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	delete(cs.open, s)
}

func (cs *consumers) list() []*subscription {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	return slices.Collect(maps.Keys(cs.open))
}

func (cs *consumers) close() {
	cs.mu.Lock()
	if cs.stop != nil {
		cs.stop()
	}
	cs.mu.Unlock()
	cs.beating.Wait()
}

func (b *backend) runHeartbeat(ctx context.Context) {
	for ticks, failing := time.Tick(heartbeatInterval), false; ; {
		select {
		case <-ticks:
		case <-ctx.Done():
			return
		}
		err := b.heartbeat(ctx)
		if err != nil && !failing && ctx.Err() == nil {
			b.logger.Warn("cannot record this process's consumers, so inspect may not count them", "error", err)
		}
		failing = err != nil
	}
}

// heartbeat refreshes the rows of the open subscriptions, and deletes what has expired in any namespace.
func (b *backend) heartbeat(ctx context.Context) error {
	if len(b.consumers.list()) == 0 {
		return nil
	}
	err := b.db.write(ctx, func(c *conn) error {
		// Listing them under the write lock keeps this from restoring a row that leave has deleted.
		for _, s := range b.consumers.list() {
			if err := s.markSeen(c); err != nil {
				return err
			}
		}
		return c.exec(deleteDeadConsumers, time.Now().Add(-consumerTimeout).UnixMilli())
	})
	if err != nil {
		return err
	}
	return b.expireHistories(ctx, time.Now().Add(heartbeatInterval/2))
}

func (s *subscription) markSeen(c *conn) error {
	return c.exec(upsertConsumer, s.backend.namespace, s.topic, s.group, s.number, time.Now().UnixMilli())
}

func (s *subscription) leave(ctx context.Context) {
	b := s.backend
	b.consumers.remove(s)
	ctx, cancel := context.WithTimeout(ctx, leaveTimeout)
	defer cancel()
	if err := b.db.write(ctx, func(c *conn) error { return c.exec(deleteConsumer, b.namespace, s.topic, s.group, s.number) }); err != nil {
		b.logger.Debug("inspect will count a consumer that has left until it times out", "topic", s.topic, "group", s.group, "error", err)
	}
}
