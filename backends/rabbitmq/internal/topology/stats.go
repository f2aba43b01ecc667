package topology

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/amqpconn"
	"github.com/anydelay/anydelay/delay/driver"
)

const (
	// Unknown is the count of what cannot be counted.
	Unknown = -1

	// probeTimeout is how long a queue has to show that it is really empty.
	probeTimeout     = 3 * time.Second
	concurrentProbes = 8
)

// counter counts queues for one call. The broker gives 0 for a quorum queue that has
// no leader or is slow to answer, so a 0 is believed only once it has been probed.
type counter struct {
	ns   *Namespace
	conn *amqpconn.Conn
	// probeConn returns a connection for probes alone, since the broker closes one that uses a queue with no leader.
	probeConn func() (*amqpconn.Conn, error)
}

// newCounter returns a counter, and a function to call after its last use.
func (ns *Namespace) newCounter(ctx context.Context) (_ counter, done func(), _ error) {
	conn, err := ns.Connect(ctx, ns.Client.Consuming)
	var own *amqpconn.Conn
	dial := sync.OnceValues(func() (_ *amqpconn.Conn, err error) {
		own, err = ns.Client.DialMaintenance(ctx)
		return own, err
	})
	return counter{ns, conn, dial}, func() {
		if own != nil {
			own.Close()
		}
	}, err
}

// Stats counts in the order in which messages move, so that one that moves meanwhile
// is not missed. It leaves out what a group's consumers hold, which AMQP does not show, and counts
// a bundle as one. If the relay queues hold bundles and no relay runs, it leaves those out too, and reports unrelayed.
func (ns *Namespace) Stats(ctx context.Context, topic string, groups map[string]Group) (stats driver.Stats, unrelayed bool, err error) {
	c, done, err := ns.newCounter(ctx)
	if err != nil {
		return driver.Stats{}, false, err
	}
	defer done()

	stats = driver.Stats{Scheduled: Unknown, Ladder: Unknown, Groups: make([]driver.GroupStats, 0, len(groups))}
	if !ns.Plugin {
		if stats.Ladder, err = c.countLadder(ctx); err != nil {
			return driver.Stats{}, false, err
		}
	}
	relaying, unrelayed, err := c.countRelayQueues(ctx)
	if err != nil {
		return driver.Stats{}, false, err
	}
	stats.Ladder = AddCounts(stats.Ladder, relaying)
	var counting errgroup.Group
	counting.SetLimit(concurrentProbes)
	counting.Go(func() (err error) {
		stats.Kept, _, err = c.count(ctx, ns.kept(topic))
		return err
	})
	for _, g := range groups {
		stats.Groups = append(stats.Groups, driver.GroupStats{Name: g.Name, Retrying: Unknown})
		counted := &stats.Groups[len(stats.Groups)-1]
		counting.Go(func() error { return c.countGroup(ctx, g, counted) })
	}
	if err := counting.Wait(); err != nil {
		return driver.Stats{}, false, err
	}
	for i := range stats.Groups {
		if g := &stats.Groups[i]; groups[g.Name].First {
			g.Due, stats.Kept = AddCounts(g.Due, stats.Kept), 0
		}
	}
	return stats, unrelayed, nil
}

// DueQueues returns the queues that hold a group's due messages, its own first.
func (n Names) DueQueues(g Group) []string {
	if g.First {
		return []string{n.group(g), n.kept(g.Topic)}
	}
	return []string{n.group(g)}
}

// CountReady returns the ready messages of some queues, or Unknown, and the most AMQP consumers that one of them has.
func (ns *Namespace) CountReady(ctx context.Context, queues ...string) (messages int64, consumers int, err error) {
	c, done, err := ns.newCounter(ctx)
	if err != nil {
		return 0, 0, err
	}
	defer done()
	for _, queue := range queues {
		ready, readers, err := c.count(ctx, queue)
		if err == nil && ready != Unknown && readers == 0 {
			readers, err = ns.CountConsumers(ctx, c.conn, queue) // the first answer may have been a false 0
		}
		if err != nil {
			return 0, 0, err
		}
		messages, consumers = AddCounts(messages, ready), max(consumers, readers)
	}
	return messages, consumers, nil
}

// CountConsumers returns a queue's AMQP consumers, with those that were cancelled and still
// hold messages. It asks again after a 0 that came so late that the broker may have made it up.
func (*Namespace) CountConsumers(ctx context.Context, conn *amqpconn.Conn, queue string) (int, error) {
	const tries = 20
	for range tries {
		began := time.Now()
		state, exists, err := conn.Inspect(ctx, queue)
		if !exists || state.Consumers > 0 || state.Messages > 0 || time.Since(began) < countTimeout+conn.RoundTrip() {
			return state.Consumers, err
		}
	}
	return 0, fmt.Errorf("the queue %s is too slow to count its consumers", queue)
}

// countRelayQueues counts the bundles that wait for a running relay. A consumer on one queue alone is another call of Stats.
func (c counter) countRelayQueues(ctx context.Context) (bundles int64, unrelayed bool, err error) {
	consumed := 0
	for _, bulk := range []bool{true, false} {
		messages, consumers, err := c.count(ctx, c.ns.Relay(bulk))
		if err != nil {
			return 0, false, err
		}
		bundles, consumed = AddCounts(bundles, messages), consumed+min(consumers, 1)
	}
	if consumed == 2 {
		return bundles, false, nil
	}
	return 0, bundles != 0 || consumed > 0, nil
}

// AddCounts adds counts, either of which may be Unknown.
func AddCounts(a, b int64) int64 {
	if a == Unknown || b == Unknown {
		return Unknown
	}
	return a + b
}

func (c counter) countGroup(ctx context.Context, g Group, counted *driver.GroupStats) (err error) {
	if counted.Due, _, err = c.count(ctx, c.ns.group(g)); err != nil {
		return err
	}
	queue := c.ns.Dead(g)
	var readers int
	if counted.Dead, readers, err = c.count(ctx, queue); readers > 0 {
		counted.Dead, err = c.reportUnknown(ctx, queue, errors.New("a client is reading the dead letters, and holds some"))
	}
	return err
}

// count returns a queue's ready messages, or unknown, and its consumers. Those include
// any that were cancelled and still hold messages.
func (c counter) count(ctx context.Context, queue string) (messages int64, consumers int, err error) {
	state, exists, err := c.conn.Inspect(ctx, queue)
	if !exists || state.Messages > 0 || state.Consumers > 0 {
		return int64(state.Messages), state.Consumers, err
	}
	if messages, err = c.countByGet(ctx, queue); err != nil {
		messages, err = c.reportUnknown(ctx, queue, err)
	}
	return messages, 0, err
}

// countByGet counts with basic.get, which goes through the queue's Raft log and so cannot give a false 0.
func (c counter) countByGet(ctx context.Context, queue string) (int64, error) {
	conn, err := c.probeConn()
	if err != nil {
		return 0, err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, probeTimeout, fmt.Errorf("no answer within %s", probeTimeout))
	defer cancel()
	var messages int64
	err = conn.Do(ctx, func(ch *amqpconn.Channel) error {
		d, ok, err := ch.Get(queue, false)
		if !ok {
			return err
		}
		messages = int64(d.MessageCount) + 1
		return ch.Nack(d.DeliveryTag, false, true)
	})
	if err != nil {
		return 0, amqpconn.IgnoreNotFound(err)
	}
	return messages, nil
}

// reportUnknown logs why a count is unknown. If the context has ended, the whole call fails instead.
func (c counter) reportUnknown(ctx context.Context, queue string, cause error) (int64, error) {
	if ctx.Err() != nil {
		return Unknown, fmt.Errorf("counting %s: %w", queue, errors.Join(cause, context.Cause(ctx)))
	}
	c.ns.Logger.Warn("a queue's messages cannot be counted", "queue", queue, "cause", cause)
	return Unknown, nil
}
