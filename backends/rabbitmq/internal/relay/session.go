package relay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/amqpconn"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/consume"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/rollcall"
	"github.com/anydelay/anydelay/internal/logengine"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/logengine/ladder"
	"github.com/anydelay/anydelay/internal/shared/concur"
)

const (
	// The prefetch bounds a relay's memory, since a bundle can be one message of the largest size.
	// The ordinary lane's grows with the round trip, for which the relay holds each bundle.
	bulkPrefetch, minPrefetch, maxPrefetch = 32, 128, 1024
	prefetchPerRoundTrip                   = 250 * time.Microsecond

	// Records wait this long for others with which they can share a bundle, or a write to their groups' queues.
	gatherForLevels, gatherForConsumers = 50 * time.Millisecond, 10 * time.Millisecond
	// A write to the groups' queues is short, since the broker reads nothing else from the connection meanwhile.
	maxLevelMoves, maxConsumerMoves = 10_000, 500

	// maxEarliness is more than clocks may disagree.
	maxEarliness = 3 * time.Second
	// finishTimeout bounds the work on the bundles that a stopping relay holds.
	finishTimeout = 5 * time.Second

	// rollSubject is what a roll call asks relays about. They report the bundles that they have held for stuckAfter.
	rollSubject = ":relay"
	stuckAfter  = 500 * time.Millisecond
)

// session is a lane's use of one channel, and the [logengine.FeedSource] of its feeds. An offset is a delivery tag.
//
// A bundle is held from its delivery until all its records are settled, and is then acknowledged. The records
// that are nearly due go into a feed for each routing key, so that no topic waits for another, and the rest share one.
// If the channel ends, the broker requeues the held bundles, and their records that had moved are repeated.
type session struct {
	lane     *lane
	queue    string
	consumer amqpconn.Consumer
	prefetch int
	ended    atomic.Bool

	toLevels    *logengine.Feed
	toConsumers map[string]*logengine.Feed // used only by the goroutine that reads the deliveries

	settled  concur.Signal
	mu       sync.Mutex // guards the rest
	held     map[uint64]*heldBundle
	finished []uint64 // not yet acknowledged
}

type heldBundle struct {
	since     time.Time
	unsettled int // records
}

func (l *lane) openSession(ctx context.Context) (*session, error) {
	ns := l.relay.sender.ns
	conn, err := ns.Connect(ctx, ns.Client.Consuming)
	if err == nil {
		err = ns.EnsureRelayQueues(ctx, conn)
	}
	if err != nil {
		return nil, err
	}
	prefetch := bulkPrefetch
	if !l.bulk {
		prefetch = min(minPrefetch+int(conn.RoundTrip()/prefetchPerRoundTrip), maxPrefetch)
	}
	return l.newSession(ctx, conn, ns.Relay(l.bulk), prefetch)
}

func (l *lane) newSession(ctx context.Context, conn *amqpconn.Conn, queue string, prefetch int) (s *session, err error) {
	s = &session{
		lane: l, queue: queue, prefetch: prefetch,
		toConsumers: map[string]*logengine.Feed{}, settled: concur.NewSignal(), held: map[uint64]*heldBundle{},
	}
	s.toLevels = l.engine.NewPipeline(maxLevelMoves).NewFeed(s, gatherForLevels)
	s.consumer, err = conn.OpenConsumer(ctx, func(ch *amqpconn.Channel) (amqpconn.Consumer, error) {
		return ch.StartConsumer(queue, prefetch, amqp.Table{"x-priority": l.relay.priority})
	})
	if err != nil {
		return nil, fmt.Errorf("consuming the queue %s: %w", queue, err)
	}
	return s, nil
}

func (s *session) close() {
	s.ended.Store(true)
	s.consumer.Channel.CloseAsync()
}

// serve returns why the channel ended, or nil once ctx has.
func (s *session) serve(ctx context.Context) error {
	defer s.close()
	defer s.lane.relay.roll.Add(rollSubject, s.report)()
	for {
		var err error
		select {
		case d, ok := <-s.consumer.Deliveries:
			if !ok {
				return s.consumer.Err()
			}
			err = s.take(ctx, &d)
		case <-s.settled:
			_, err = s.acknowledge(ctx)
		case <-ctx.Done():
		}
		if ctx.Err() != nil {
			if err := s.finish(); err != nil {
				s.lane.relay.sender.ns.Logger.Warn("the relay could not finish its bundles; some messages may come twice", "error", err)
			}
			return nil
		}
		if err != nil {
			return err
		}
	}
}

// take holds a delivery's bundle, or sets it aside.
func (s *session) take(ctx context.Context, d *amqp.Delivery) error {
	sender, now, tag := s.lane.relay.sender, time.Now(), d.DeliveryTag
	b, err := decodeBundle(d.Body)
	switch _, waited := d.Headers["x-death"]; {
	case errors.Is(err, envelope.ErrNewer):
		sender.log.Error("a bundle is left for an upgraded relay, and its messages wait until there is one", "error", err)
		b.records = []*logengine.LevelRecord{{Topic: unreadable, Value: d.Body}}
	case err != nil:
		sender.log.Error("set damaged or foreign messages aside", "from", s.queue, "queue", sender.ns.Aside(), "error", err)
		return s.consumer.Channel.Call(ctx, func() error { return s.consumer.Channel.Nack(tag, false, false) })
	case !b.leaves.IsZero() && (!waited || b.leaves.Sub(now) > maxEarliness):
		s.lane.relay.repairLadder(ctx)
	}
	s.hold(tag, b.records)
	return nil
}

// hold puts a delivery's records into the feeds.
func (s *session) hold(tag uint64, records []*logengine.LevelRecord) {
	now := time.Now()
	s.mu.Lock()
	s.held[tag] = &heldBundle{now, len(records)}
	crowded := len(s.held) >= s.prefetch/2
	s.mu.Unlock()
	byFeed := map[*logengine.Feed][]logengine.LevelRecord{}
	for _, r := range records {
		r.Offset, r.Appended = int64(tag), now.UnixMilli()
		feed := s.feedOf(r, now)
		byFeed[feed] = append(byFeed[feed], *r)
	}
	for feed, records := range byFeed {
		if feed.Add(records, true); crowded {
			feed.Flush() // or the prefetch would run out during the wait
		}
	}
}

func (s *session) holding() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.held)
}

// report is the session's answer to a roll call.
func (s *session) report() rollcall.Report {
	s.mu.Lock()
	defer s.mu.Unlock()
	report := rollcall.Report{Readers: 1}
	for _, b := range s.held {
		if time.Since(b.since) >= stuckAfter {
			report.Held += int64(b.unsettled)
		}
	}
	return report
}

func (s *session) feedOf(r *logengine.LevelRecord, now time.Time) *logengine.Feed {
	if r.At.Sub(now) > ladder.MaxConsumerWait+gatherForLevels {
		return s.toLevels
	}
	if s.toConsumers[r.Topic] == nil {
		s.toConsumers[r.Topic] = s.lane.engine.NewPipeline(maxConsumerMoves).NewFeed(s, gatherForConsumers)
	}
	return s.toConsumers[r.Topic]
}

// acknowledge acknowledges the finished bundles, and reports whether any others were held.
func (s *session) acknowledge(ctx context.Context) (holding bool, err error) {
	s.mu.Lock()
	tags, holding := s.finished, len(s.held) > 0
	s.finished = nil
	s.mu.Unlock()
	ch := s.consumer.Channel
	return holding, ch.Call(ctx, func() error {
		return ch.Corked(func() (err error) {
			for _, tag := range tags {
				err = cmp.Or(err, ch.Ack(tag, false))
			}
			return err
		})
	})
}

// finish moves the held bundles, and returns once the queue has their acknowledgements.
func (s *session) finish() error {
	ctx, cancel := context.WithTimeout(context.Background(), finishTimeout)
	defer cancel()
	ch := s.consumer.Channel
	if ch.IsClosed() {
		return nil
	}
	if err := ch.Call(ctx, s.consumer.Cancel); err != nil {
		return err
	}
	for range s.consumer.Deliveries { //nolint:revive // they were never taken, and are requeued below
	}
	for {
		holding, err := s.acknowledge(ctx)
		if err != nil {
			return err
		}
		if !holding {
			return ch.Call(ctx, func() error { return consume.RequeueAndWait(ch, s.queue) })
		}
		select {
		case <-s.settled:
		case <-ch.Closed:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		if ch.IsClosed() {
			return ch.Explain(amqp.ErrClosed)
		}
	}
}

// Settle implements [logengine.FeedSource].
func (s *session) Settle(offset int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	tag := uint64(offset)
	if s.held[tag].unsettled--; s.held[tag].unsettled == 0 {
		delete(s.held, tag)
		s.finished = append(s.finished, tag)
		s.settled.Raise()
	}
}

// Owned implements [logengine.FeedSource].
func (s *session) Owned() bool { return !s.ended.Load() && !s.consumer.Channel.IsClosed() }

// Pause does nothing, since the prefetch already bounds the feeds.
func (*session) Pause() {}

// Resume does nothing.
func (*session) Resume() {}
