package relay

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/amqpconn"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/consume"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/rollcall"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/topology"
	"github.com/anydelay/anydelay/internal/logengine"
)

// Sweep is one pass through the real queues, which hold what the index may lack.
//
// A queue shows a message only by giving it up, and all topics share the levels. So a sweep takes every message, and
// acts as a relay does for the records that are to stay: it sends them on, and only then acknowledges the message.
type Sweep struct {
	Sender *Sender
	Keys   *KeyChecker
	// Topics are those whose records go to the Filter, as the checks of timers do. Nil is all.
	Topics map[string]bool
	// Ungrouped are the topics whose kept queues are swept too.
	Ungrouped []string
	Filter    logengine.RecordFilter
	// MayBundle reports whether a topic is sure to have a relay for as long as it has consumers.
	MayBundle func(topic string) bool

	// unfiltered counts the topics' records that were sent on without the Filter, and sentOn all that were sent on.
	unfiltered, sentOn atomic.Int64
	found              sync.Map // the topics of the records that were taken
}

// source is a queue that a sweep reads.
type source struct {
	topology.Level // whose Level is 0 for a queue that is no level
	kept           bool
}

// Run returns how many records of the topics may be left that the Filter has not seen, or [topology.Unknown].
// It holds a lock, since what one sweep holds is hidden from another.
func (s *Sweep) Run(ctx context.Context) (unseen int64, err error) {
	ns := s.Sender.ns
	err = ns.WithBrowseLock(ctx, ns.Relay(false), func(conn *amqpconn.Conn) error {
		sources, err := s.listSources(ctx, conn)
		if err != nil {
			return err
		}
		for _, from := range sources {
			holders, err := s.sweepQueue(ctx, conn, from)
			if err != nil {
				return fmt.Errorf("sweeping the queue %s: %w", from.Queue, err)
			}
			unseen += holders
		}
		inTransit, err := s.countInTransit(ctx, conn)
		unseen = topology.AddCounts(unseen+s.unfiltered.Load(), inTransit)
		return err
	})
	return unseen, err
}

// Found returns the topics of which Run has taken a record.
func (s *Sweep) Found() (topics []string) {
	for topic := range s.found.Range {
		topics = append(topics, topic.(string))
	}
	return topics
}

// listSources is in the order in which records move, so that one that moves meanwhile is seldom missed.
// The relay queues come last, since every level feeds them.
func (s *Sweep) listSources(ctx context.Context, conn *amqpconn.Conn) (sources []source, err error) {
	ns := s.Sender.ns
	levels, err := ns.Levels(ctx, conn)
	for _, level := range levels {
		sources = append(sources, source{Level: level})
	}
	for _, bulk := range []bool{false, true} {
		sources = append(sources, source{Level: topology.Level{Bulk: bulk, Queue: ns.Relay(bulk)}})
	}
	for _, topic := range s.Ungrouped {
		sources = append(sources, source{Level: topology.Level{Queue: ns.Kept(topic)}, kept: true})
	}
	return sources, err
}

// sweepQueue returns how many others hold messages of a level, such as a mover that has just died.
func (s *Sweep) sweepQueue(ctx context.Context, conn *amqpconn.Conn, from source) (holders int64, err error) {
	state, exists, err := conn.Inspect(ctx, from.Queue)
	if !exists {
		return 0, err
	}
	if from.Level.Level != 0 {
		holders = int64(state.Consumers)
	}
	return holders, consume.Drain(ctx, s.Sender.ns, conn, from.Queue, func(finishing context.Context, deliveries []amqp.Delivery) (consume.Drained, error) {
		return (&sweptPage{sweep: s, from: from}).run(ctx, finishing, deliveries)
	})
}

// countInTransit counts what relays cannot get rid of and, in a sweep of all topics, what has reached a level behind it.
func (s *Sweep) countInTransit(ctx context.Context, conn *amqpconn.Conn) (int64, error) {
	ns := s.Sender.ns
	relays, err := ns.CountConsumers(ctx, conn, ns.Relay(false))
	if err != nil {
		return 0, err
	}
	var stuck int64
	if relays > 0 {
		report, complete, err := rollcall.Call(ctx, ns, rollSubject)
		if !complete {
			return topology.Unknown, err
		}
		stuck = report.Held
	}
	if plugin, err := ns.UsedPlugin(ctx, conn); s.Topics != nil || plugin || err != nil {
		return stuck, err
	}
	waiting, err := ns.CountLadder(ctx)
	if err != nil || waiting == topology.Unknown {
		return waiting, err
	}
	return stuck + max(0, waiting-s.sentOn.Load()), nil
}
