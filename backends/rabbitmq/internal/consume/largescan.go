package consume

import (
	"context"
	"fmt"
	"math"
	"time"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/amqpconn"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/topology"
	"github.com/anydelay/anydelay/internal/logengine/marks"
)

const (
	// largePrefetch bounds a scan's memory, since a record can be a message of the largest size.
	largePrefetch = 64
	// largeIdleTimeout is when a consumer that gets nothing may be at the end. Asking too soon only costs round trips.
	largeIdleTimeout = 50 * time.Millisecond
)

// ScanLarge visits the records that a stream had when the call began, from a time on, and maybe later ones. With
// labels it skips most others. It is for streams that are too large to read page by page, and stops at visit's first error.
//
// A consumer cannot tell the stream's end from records that the filter skips. So whenever it is idle, a page is read, which can.
func ScanLarge(ctx context.Context, ns *topology.Namespace, conn *amqpconn.Conn, stream string, labels []any, since time.Time,
	visit func(label string, offset int64, record []byte) error,
) error {
	s := largeScan{reader: pageReader{ns: ns, conn: conn, stream: stream, labels: labels}, visit: visit, next: marks.Position{Time: since}}
	defer s.reader.close()
	for end := int64(math.MaxInt64); s.next.Offset < end; {
		pages := []streamPage{{from: s.next, size: largePrefetch}}
		if err := s.reader.read(ctx, pages); err != nil {
			return err
		}
		page := &pages[0]
		for _, r := range page.records {
			if err := s.pass(r.label, r.offset, r.data); err != nil {
				return err
			}
		}
		if len(page.records) < page.size {
			return nil
		}
		if page.records = nil; page.endIsExact {
			end = min(end, page.end)
		}
		if err := s.follow(ctx, min(end, page.end)); err != nil {
			return err
		}
	}
	return nil
}

type largeScan struct {
	reader pageReader
	visit  func(label string, offset int64, record []byte) error
	next   marks.Position
}

func (s *largeScan) pass(label string, offset int64, record []byte) error {
	s.next = marks.Position{Offset: offset + 1}
	return s.visit(label, offset, record)
}

// follow visits records until it reaches an offset, or none comes.
func (s *largeScan) follow(ctx context.Context, end int64) error {
	if s.next.Offset >= end {
		return nil
	}
	conn, stream, args := s.reader.conn, s.reader.stream, streamArgs(s.next, s.reader.labels)
	consumer, err := conn.OpenConsumer(ctx, func(ch *amqpconn.Channel) (amqpconn.Consumer, error) {
		return ch.StartConsumer(stream, largePrefetch, args)
	})
	if err != nil {
		return fmt.Errorf("reading the stream %s: %w", stream, err)
	}
	ch := consumer.Channel
	defer ch.CloseAsync()
	patience := largeIdleTimeout + 2*conn.RoundTrip()
	idle := time.NewTimer(patience)
	for count := 1; s.next.Offset < end; count++ {
		idle.Reset(patience)
		select {
		case d, ok := <-consumer.Deliveries:
			if !ok {
				return fmt.Errorf("reading the stream %s: %w", stream, consumer.Err())
			}
			if tag := d.DeliveryTag; count%(largePrefetch/4) == 0 {
				if err := ch.Call(ctx, func() error { return ch.Ack(tag, true) }); err != nil {
					return err
				}
			}
			if err := s.pass(labelOf(&d), offsetOf(&d), d.Body); err != nil {
				return err
			}
		case <-idle.C:
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}
