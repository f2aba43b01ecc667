package topology

import (
	"context"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/amqpconn"
	"github.com/anydelay/anydelay/internal/logengine/ladder"
	"github.com/anydelay/anydelay/internal/shared/concur"
)

const (
	// The counts stream needs only its latest summary and what follows that.
	countsBytes, countsSegmentBytes = 4 << 20, 1 << 20

	// newQueueGrace is longer than the broker takes to write a new quorum queue down. A crash before that loses its messages.
	newQueueGrace = 1500 * time.Millisecond
)

// relayKey routes from the exchange due to a lane's relay queue.
func relayKey(bulk bool) string {
	if bulk {
		return ":relay:bulk"
	}
	return ":relay"
}

// EnsureRelayQueues declares the queues that relays read, and the stream of counts.
func (ns *Namespace) EnsureRelayQueues(ctx context.Context, conn *amqpconn.Conn) error {
	return ns.buildAll(ctx, conn, ns.relayReady(), []string{ns.Relay(false), ns.Relay(true)}, func(own *amqpconn.Conn) error {
		if err := ns.DeclareCounts(ctx, own); err != nil {
			return err
		}
		return ns.declare(ctx, own, func(d *declarer) {
			for _, bulk := range []bool{false, true} {
				queueSpec{d.Relay(bulk), d.due(), []string{relayKey(bulk)}}.declare(d)
			}
		})
	})
}

// DeclareCounts declares the stream of counts, with a record by which readers can find its end.
func (ns *Namespace) DeclareCounts(ctx context.Context, conn *amqpconn.Conn) error {
	err := ns.declare(ctx, conn, func(d *declarer) {
		d.queue(d.Counts(), amqp.QueueTypeStream, amqp.Table{
			amqp.StreamMaxLenBytesArg: int64(countsBytes), amqp.StreamMaxSegmentSizeBytesArg: int64(countsSegmentBytes),
		})
		d.bindDirect(d.Counts())
	})
	if err != nil {
		return err
	}
	return conn.PublishAsync(ns.streamMessage(ns.Counts(), FillerLabel, nil)).Wait(ctx)
}

// EnsureBulkLevels declares the levels of the bulk lane, which takes a few seconds.
func (ns *Namespace) EnsureBulkLevels(ctx context.Context, conn *amqpconn.Conn) error {
	var queues []string
	for _, level := range ladder.Bulk() {
		queues = append(queues, ns.bulkLevel(level))
	}
	return conn.Once(ctx, ns.bulkReady(), func() error {
		return ns.buildAll(ctx, conn, ns.bulkReady(), queues, func(own *amqpconn.Conn) error {
			if err := ns.declare(ctx, own, (*declarer).bulkLevels); err != nil {
				return err
			}
			concur.Sleep(ctx, newQueueGrace)
			return context.Cause(ctx)
		})
	})
}

// HasBulkLevels reports whether EnsureBulkLevels has succeeded on the connection.
func (ns *Namespace) HasBulkLevels(conn *amqpconn.Conn) bool { return conn.Declared(ns.bulkReady()) }

// bulkLevels are not chained, since only relays move their bundles on.
func (d *declarer) bulkLevels() {
	d.levelsExchange()
	for _, level := range ladder.Bulk() {
		args := deadLetterTo(d.due())
		args[amqp.QueueMessageTTLArg] = level.Hold().Milliseconds()
		d.quorumQueue(d.bulkLevel(level), args)
		d.bindDirect(d.bulkLevel(level))
		d.bind(d.bulkLevel(level), d.levels(), d.bulkLevel(level))
	}
}

// ToRelay addresses a bundle to a lane's relay queue, after a wait on one of its levels unless that is 0.
func (n Names) ToRelay(level ladder.Level, bulk bool, bundle []byte) amqpconn.Message {
	return n.afterLevel(levelQueue{level, bulk}, relayKey(bulk), false, bundle)
}

// ToConsumers addresses a record to a routing key's queues, after a wait on a level unless that is 0.
func (n Names) ToConsumers(level ladder.Level, key string, record []byte) amqpconn.Message {
	return n.afterLevel(levelQueue{level: level}, key, key != TopicOf(key), record)
}

// levelQueue is a level of one lane.
type levelQueue struct {
	level ladder.Level
	bulk  bool
}

func (n Names) queueOf(l levelQueue) string {
	if l.bulk {
		return n.bulkLevel(l.level)
	}
	return n.level(l.level)
}

// afterLevel addresses a message to a key of the exchange due. With discardable it is dropped if that has no queue.
func (n Names) afterLevel(l levelQueue, key string, discardable bool, body []byte) amqpconn.Message {
	m := amqpconn.Message{Exchange: n.due(), Key: key, Body: body}
	var route []any
	switch {
	case l.level == 0:
	case l.bulk:
		m.Exchange, route = n.direct(), []any{n.queueOf(l)}
	default:
		m.Exchange, route = n.queueOf(l), []any{levelKey(l.level), lastLevelKey(l.level)}
	}
	if discardable {
		route = append(route, oneGroupKey)
	}
	if len(route) > 0 {
		m.Headers = amqp.Table{routeHeader: route}
	}
	return m
}
