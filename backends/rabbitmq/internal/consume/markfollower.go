package consume

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/amqpconn"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/topology"
	"github.com/anydelay/anydelay/internal/logengine/marks"
	"github.com/anydelay/anydelay/internal/shared/concur"
)

const (
	// maxFilterLabels is the most topics for which the broker's Bloom filter still leaves out much.
	maxFilterLabels = 16
	// maxBacklog is the most records that a check reads: about a quarter of a second's worth.
	maxBacklog = 10_000
	// markerChannels is how many markers a slow link usually has under way.
	markerChannels = 3
)

// markFollower is a [marks.Follower]. It checks tiers 1 and up with a scan. Tier 0 is checked several times
// a second, so there it keeps a consumer open, and proves that it has caught up by writing a marker and
// reading it back. That is one round trip, and it also holds on a node whose replica lags.
// It does the same in the tier of timers, once they are needed.
//
// Without a consumer, a check scans to the stream's end, which notices a truncation, and opens one there.
// A failure ends the consumer. A scan may run beside it, so pass drops what the other has read.
type markFollower struct {
	marks.Following
	ns     *topology.Namespace
	labels []any // nil for all

	turn     concur.Semaphore // held to scan, and to replace the consumer
	consumer atomic.Pointer[markConsumer]

	mu     sync.Mutex // guards the rest, and calls of Sink
	next   marks.Position
	passed int // records
}

// markConsumer is a consumer of a tier, and the goroutine that reads from it.
type markConsumer struct {
	amqpconn.Consumer
	markerLabel string
	ctx         context.Context // ends with the consumer
	end         context.CancelCauseFunc
	reading     sync.WaitGroup
	written     atomic.Int64 // markers are numbered from 1

	mu       sync.Mutex    // guards the rest
	seen     int64         // the highest marker
	progress chan struct{} // closed and replaced at each marker, and each acknowledgement
}

// FollowMarks returns a follower of one tier.
func FollowMarks(ns *topology.Namespace, following marks.Following) marks.Follower {
	f := &markFollower{Following: following, ns: ns, turn: concur.NewSemaphore(1), next: marks.Position{Time: following.Since}}
	if topics := slices.DeleteFunc(slices.Clone(f.Topics), marks.IsTimersLabel); len(topics) <= maxFilterLabels {
		for _, topic := range f.Topics {
			f.labels = append(f.labels, topic)
		}
	}
	return f
}

func (f *markFollower) Follows(topic string) bool {
	return !strings.HasPrefix(topic, ":") && (f.labels == nil || slices.Contains(f.Topics, topic))
}

func (f *markFollower) Live() bool {
	c := f.consumer.Load()
	return c != nil && c.ctx.Err() == nil
}

func (f *markFollower) Close() {
	if c := f.consumer.Load(); c != nil {
		c.end(context.Canceled)
		c.reading.Wait()
	}
}

func (f *markFollower) Check(ctx context.Context) (int64, error) {
	var err error
	withMarker := f.Tier == 0 || f.HasTimers != nil && f.HasTimers()
	if withMarker {
		err = f.readToMarker(ctx)
	}
	// Consumers must go on during an alarm, since that is what may end it.
	// A scan is enough then: nobody can cancel, so no replica lags.
	if !withMarker || errors.Is(err, amqpconn.ErrBlocked) {
		err = f.turn.Do(ctx, func() error { return f.scan(ctx) })
	}
	next, _ := f.position()
	return next.Offset, err
}

func (f *markFollower) position() (next marks.Position, passed int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.next, f.passed
}

func (f *markFollower) pass(label string, offset int64, record []byte) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if offset < f.next.Offset {
		return true
	}
	if !f.Follows(label) {
		label = ""
	}
	f.next, f.passed = marks.Position{Offset: offset + 1}, f.passed+1
	return f.Sink(label, offset, record)
}

func (f *markFollower) scan(ctx context.Context) error {
	from, _ := f.position()
	count, wanted := 0, true
	end, err := scanMarks(ctx, f.ns, f.Tier, f.labels, from, marksPage(f.Tier), func(label string, offset int64, record []byte) bool {
		count++
		wanted = f.pass(label, offset, record) && count <= maxBacklog
		return wanted
	})
	if !wanted {
		return marks.ErrBehind
	}
	if err == nil {
		f.mu.Lock()
		f.next = marks.Position{Offset: max(f.next.Offset, end)}
		f.mu.Unlock()
	}
	return err
}

func (f *markFollower) readToMarker(ctx context.Context) error {
	if !f.Live() {
		if err := f.turn.Do(ctx, func() error { return f.startConsumer(ctx) }); err != nil {
			return err
		}
	}
	c, stream := f.consumer.Load(), f.ns.Marks(f.Tier)
	_, before := f.position()
	marker := c.written.Add(1)
	if err := f.ns.AppendToStream(ctx, f.ns.Client.Marking, stream, c.markerLabel, strconv.AppendInt(nil, marker, 10)); err != nil {
		if !errors.Is(err, amqpconn.ErrBlocked) {
			c.end(err)
		}
		return err
	}
	for {
		c.mu.Lock()
		seen, progress := c.seen, c.progress
		c.mu.Unlock()
		if seen >= marker { // a later marker was also written after this call began
			return nil
		}
		if _, passed := f.position(); passed-before > maxBacklog {
			return marks.ErrBehind
		}
		select {
		case <-progress:
		case <-c.ctx.Done():
			return context.Cause(c.ctx)
		case <-ctx.Done():
			c.end(fmt.Errorf("waiting for a marker in the stream %s: %w", stream, context.Cause(ctx)))
		}
	}
}

// startConsumer does nothing if another check has just started one. It needs the turn.
func (f *markFollower) startConsumer(ctx context.Context) error {
	if f.Live() {
		return nil
	}
	f.Close()
	var preparing sync.WaitGroup
	defer preparing.Wait()
	preparing.Go(func() { f.prepareMarking(ctx) })
	if err := f.scan(ctx); err != nil {
		return err
	}
	conn, err := f.ns.Client.Consuming.Get(ctx)
	if err != nil {
		return err
	}
	c := &markConsumer{markerLabel: ":" + rand.Text(), progress: make(chan struct{})}
	stream, labels := f.ns.Marks(f.Tier), f.labels
	if labels != nil {
		labels = append(slices.Clip(labels), c.markerLabel)
	}
	from, _ := f.position()
	c.Consumer, err = conn.OpenConsumer(ctx, func(ch *amqpconn.Channel) (amqpconn.Consumer, error) {
		return ch.StartConsumer(stream, streamPrefetch, streamArgs(from, labels))
	})
	if err != nil {
		return fmt.Errorf("following the stream %s: %w", stream, err)
	}
	c.ctx, c.end = context.WithCancelCause(context.Background())
	c.reading.Go(func() {
		c.end(c.read(f.pass))
		c.Channel.CloseAsync()
	})
	f.consumer.Store(c)
	return nil
}

// prepareMarking connects, and opens channels with empty batches, so that no marker waits for that. A marker reports any failure.
func (f *markFollower) prepareMarking(ctx context.Context) {
	if conn, err := f.ns.Client.Marking.Get(ctx); err == nil {
		for range markerChannels {
			conn.PublishAsync()
		}
	}
}

// read passes records on until the consumer ends, and returns why it did.
func (c *markConsumer) read(pass labelVisitor) error {
	for count := 1; ; count++ {
		select {
		case d, ok := <-c.Deliveries:
			if !ok {
				return c.Err()
			}
			if !pass(labelOf(&d), offsetOf(&d), d.Body) {
				return marks.ErrBehind
			}
			if labelOf(&d) == c.markerLabel {
				marker, _ := strconv.ParseInt(string(d.Body), 10, 64)
				c.report(marker)
			}
			if count%(streamPrefetch/4) == 0 {
				c.report(0)
				tag := d.DeliveryTag
				if err := c.Channel.Call(c.ctx, func() error { return c.Channel.Ack(tag, true) }); err != nil {
					return err
				}
			}
		case <-c.ctx.Done():
			return context.Cause(c.ctx)
		}
	}
}

func (c *markConsumer) report(marker int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	close(c.progress)
	c.seen, c.progress = max(c.seen, marker), make(chan struct{})
}
