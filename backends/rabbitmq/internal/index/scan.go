package index

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/amqpconn"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/consume"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/topology"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
)

// maxFilteredTopics is the most topics that the broker is asked to filter by.
const maxFilteredTopics = 100

// Visitor takes the records of one entry, which were sent to that routing key. It must not keep the slice itself.
type Visitor func(key string, records []envelope.Record) error

// Scan visits the records that were still needed at a time, of those topics or, with nil, of all.
// It has a connection of its own, so that what it reads holds up no delivery.
func Scan(ctx context.Context, ns *topology.Namespace, topics []string, asOf time.Time, visit Visitor) error {
	conn, err := ns.Client.DialMaintenance(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	s := scanner{ns: ns, asOf: asOf, visit: visit}
	if topics != nil {
		s.topics = map[string]bool{}
	}
	for _, topic := range topics {
		if s.topics[topic] = true; len(topics) <= maxFilteredTopics {
			s.labels = append(s.labels, topic)
		}
	}
	for tier := range topology.IndexTiers {
		if err := s.scanTier(ctx, conn, tier); err != nil {
			return err
		}
	}
	return nil
}

type scanner struct {
	ns      *topology.Namespace
	topics  map[string]bool // nil for all
	labels  []any
	asOf    time.Time
	visit   Visitor
	records []envelope.Record // reused for each entry
}

func (s *scanner) scanTier(ctx context.Context, conn *amqpconn.Conn, tier int) error {
	stream := s.ns.Index(tier)
	if _, exists, err := conn.Inspect(ctx, stream); err != nil {
		return err
	} else if !exists {
		return s.reportMissing(ctx, conn, stream)
	}
	since := s.asOf.Add(-topology.IndexRetention(tier))
	return consume.ScanLarge(ctx, s.ns, conn, stream, s.labels, since, func(label string, offset int64, entry []byte) error {
		if label == topology.FillerLabel || s.topics != nil && !s.topics[label] {
			return nil
		}
		key, records, err := unpack(s.records[:0], label, entry, s.asOf)
		if s.records = records; errors.Is(err, envelope.ErrNewer) {
			return fmt.Errorf("reading the stream %s: %w", stream, err)
		} else if err != nil {
			s.ns.Logger.Error("skipped a damaged or foreign record", "stream", stream, "offset", offset, "error", err)
		}
		if len(records) == 0 {
			return nil
		}
		return s.visit(key, records)
	})
}

func (s *scanner) reportMissing(ctx context.Context, conn *amqpconn.Conn, stream string) error {
	built, err := s.ns.HasInventory(ctx, conn)
	if err != nil {
		return err
	}
	if !built {
		return fmt.Errorf("%w: the stream %s does not exist, and this user may not have been allowed to declare it", driver.ErrRefused, stream)
	}
	s.ns.Logger.Error("a stream of the index was deleted; its messages will be delivered, but are not listed", "stream", stream)
	return nil
}
