package consume

import (
	"context"
	"fmt"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"golang.org/x/sync/errgroup"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/amqpconn"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/topology"
	"github.com/anydelay/anydelay/internal/logengine/marks"
)

const (
	// scanBytes is about the most that a scan holds in memory, after its first page.
	scanBytes = 2 << 20
	// maxPagesAtOnce is also the most channels that a scan uses.
	maxPagesAtOnce = 8

	// emptyAfter is how long a stream may be silent before it is taken to be empty.
	emptyAfter = 2 * time.Second
)

// streamPage is what a stream had from some position on, up to size records.
type streamPage struct {
	from marks.Position
	size int

	records    []labelledRecord
	end        int64 // the stream reaches at least this offset, and so does a page that is not full
	endIsExact bool
}

type labelledRecord struct {
	label string
	streamRecord
}

// following plans the pages to read at once from an offset on, taking this full page as a sample of the stream.
func (p *streamPage) following(offset int64, maxSize int) []streamPage {
	bytes := 0
	for _, r := range p.records {
		bytes += len(r.data)
	}
	fitting := 1 + scanBytes/(1+bytes/p.size)
	size := min(maxSize, fitting)
	// A filter spreads a page over more offsets than it has records. Such pages overlap a little, so that few leave a gap.
	span := p.records[p.size-1].offset + 1 - p.records[0].offset
	stride := max(int64(size), span*int64(size)/int64(p.size)*7/8)

	pages := []streamPage{{from: marks.Position{Offset: offset}, size: size}}
	for offset += stride; offset < p.end && len(pages) < min(maxPagesAtOnce, fitting/size); offset += stride {
		pages = append(pages, streamPage{from: marks.Position{Offset: offset}, size: size})
	}
	return pages
}

// pageReader reads the pages of one scan.
type pageReader struct {
	ns       *topology.Namespace
	conn     *amqpconn.Conn
	stream   string
	labels   []any
	channels [maxPagesAtOnce]*amqpconn.Channel // opened when first needed
}

func (r *pageReader) close() {
	for _, ch := range r.channels {
		if ch != nil {
			ch.CloseAsync()
		}
	}
}

// read fills the pages. After an error they must not be used, since a call that was abandoned may still write to them.
func (r *pageReader) read(ctx context.Context, pages []streamPage) error {
	var reading errgroup.Group
	for i := range pages {
		reading.Go(func() (err error) {
			if r.channels[i] == nil {
				if r.channels[i], err = r.conn.OpenChannel(ctx); err != nil {
					return err
				}
			}
			ch := r.channels[i]
			return ch.Call(ctx, func() error { return r.readPage(ctx, ch, &pages[i]) })
		})
	}
	if err := reading.Wait(); err != nil {
		return fmt.Errorf("reading the stream %s: %w", r.stream, err)
	}
	return nil
}

// readPage finds the stream's end with a probe: a second consumer, which asks for
// the last chunk and so is sure to get something. The broker serves all of a
// channel's consumers of one stream in one pass, so by then the first one has
// been sent all that there is, or all that its prefetch allows.
func (r *pageReader) readPage(ctx context.Context, ch *amqpconn.Channel, p *streamPage) error {
	consumer, err := ch.StartConsumer(r.stream, p.size, streamArgs(p.from, r.labels))
	if err != nil {
		return err
	}
	probe, err := ch.StartConsumer(r.stream, p.size, amqp.Table{offsetHeader: "last"})
	if err != nil {
		return err
	}
	for p.end == 0 {
		select {
		case d, ok := <-probe.Deliveries:
			if !ok {
				return probe.Err()
			}
			p.end = offsetOf(&d) + 1
		case <-time.After(emptyAfter):
			if err := r.ns.AppendToStream(ctx, r.ns.Client.Marking, r.stream, topology.FillerLabel, nil); err != nil {
				return err
			}
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	if err := probe.Cancel(); err != nil {
		return err
	}
	probed := 1
	for d := range probe.Deliveries {
		p.end, probed = offsetOf(&d)+1, probed+1
	}
	if p.endIsExact = probed < p.size; p.endIsExact && p.from.Time.IsZero() && p.from.Offset > p.end {
		return fmt.Errorf("%w: it ends at %d, before %d", marks.ErrGone, p.end, p.from.Offset)
	}
	if err := consumer.Cancel(); err != nil {
		return err
	}
	var lastTag uint64
	for d := range consumer.Deliveries {
		p.records, lastTag = append(p.records, labelledRecord{labelOf(&d), streamRecord{offsetOf(&d), d.Body}}), d.DeliveryTag
	}
	switch {
	case ch.IsClosed():
		return consumer.Err()
	case len(p.records) < p.size:
		return nil
	}
	return ch.Ack(lastTag, true)
}
