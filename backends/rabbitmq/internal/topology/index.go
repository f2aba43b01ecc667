package topology

import (
	"context"
	"fmt"
	"slices"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/amqpconn"
	"github.com/anydelay/anydelay/internal/shared/limits"
)

const (
	// IndexTiers is the number of streams in the index.
	IndexTiers = 7

	// indexSkew allows for clocks that disagree.
	indexSkew         = 10 * time.Minute
	indexSegmentBytes = 64 << 20

	day = 24 * time.Hour
)

// indexSpans is, for each tier, the longest that its entries are needed. Brokers store them, so they never change.
var indexSpans = [IndexTiers]time.Duration{5 * time.Minute, 3 * time.Hour, 2 * day, 10 * day, 60 * day, 400 * day, limits.Delay}

// IndexTier returns the tier for an entry that is needed for that long.
func IndexTier(needed time.Duration) int {
	tier, _ := slices.BinarySearch(indexSpans[:], needed)
	return min(tier, IndexTiers-1)
}

// IndexRetention is the age from which none of a tier's entries is needed.
func IndexRetention(tier int) time.Duration { return indexSpans[tier] + indexSkew }

// ToIndex addresses a topic's entry to a tier of the index.
func (n Names) ToIndex(tier int, topic string, entry []byte) amqpconn.Message {
	return n.streamMessage(n.Index(tier), topic, entry)
}

func (n Names) indexStreams() (streams []string) {
	for tier := range IndexTiers {
		streams = append(streams, n.Index(tier))
	}
	return streams
}

// HasInventory reports whether EnsureInventory has ever succeeded in the namespace.
func (ns *Namespace) HasInventory(ctx context.Context, conn *amqpconn.Conn) (bool, error) {
	return conn.HasExchange(ctx, ns.inventoryReady())
}

// EnsureInventory declares what shows the namespace's contents: the index, and the queue that counts its clients.
func (ns *Namespace) EnsureInventory(ctx context.Context, conn *amqpconn.Conn) error {
	return ns.buildAll(ctx, conn, ns.inventoryReady(), append(ns.indexStreams(), ns.Clients()), func(own *amqpconn.Conn) error {
		if err := ns.declare(ctx, own, (*declarer).inventory); err != nil {
			return err
		}
		var fillers []amqpconn.Message
		for tier := range IndexTiers {
			fillers = append(fillers, ns.ToIndex(tier, FillerLabel, nil))
		}
		return own.PublishAsync(fillers...).Wait(ctx)
	})
}

func (d *declarer) inventory() {
	d.deleteExchanges(d.indexRoutesReady()) // a stream that was deleted has lost its route
	d.quorumQueue(d.Clients(), amqp.Table{})
	for tier := range IndexTiers {
		d.queue(d.Index(tier), amqp.QueueTypeStream, amqp.Table{
			amqp.StreamMaxAgeArg:              fmt.Sprintf("%ds", IndexRetention(tier)/time.Second),
			amqp.StreamMaxSegmentSizeBytesArg: int64(indexSegmentBytes),
		})
		d.bindDirect(d.Index(tier))
	}
}

// prepareInventory checks only the ready flag, since whoever misses a part declares it again.
// It lets a user go on who may not add to a namespace that the first release made.
func (ns *Namespace) prepareInventory(ctx context.Context, conn *amqpconn.Conn) error {
	built, err := ns.HasInventory(ctx, conn)
	if !built && err == nil {
		err = ns.EnsureInventory(ctx, conn)
	}
	if !amqpconn.IsRefusal(err) {
		return err
	}
	ns.logOnce.Warn("could not declare the index; without it, messages cannot be listed or moved", "stream", ns.of("index", "*"), "error", err)
	return nil
}

// EnsureClientsQueue is EnsureInventory for one who needs only the queue of clients.
func (ns *Namespace) EnsureClientsQueue(ctx context.Context, conn *amqpconn.Conn) error {
	if _, exists, err := conn.Inspect(ctx, ns.Clients()); err != nil {
		return err
	} else if built, err := ns.HasInventory(ctx, conn); exists && built || err != nil {
		return err
	}
	return ns.EnsureInventory(ctx, conn)
}

// RepairIndex is for a writer whose entry had nowhere to go, since a stream or its binding was deleted.
func (ns *Namespace) RepairIndex(ctx context.Context, conn *amqpconn.Conn) error {
	if err := ns.EnsureInventory(ctx, conn); err != nil {
		return err
	}
	return ns.declare(ctx, conn, func(d *declarer) {
		for _, stream := range d.indexStreams() {
			d.bindDirect(stream)
		}
	})
}
