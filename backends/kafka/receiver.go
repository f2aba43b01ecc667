package kafka

import (
	"cmp"
	"container/heap"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/anydelay/anydelay/backends/kafka/internal/group"
	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine"
	"github.com/anydelay/anydelay/internal/shared/concur"
)

const (
	// readyMaxWait is fetch.max.wait.ms for a ready topic, and so the longest that a partition waits to join the next long poll.
	readyMaxWait = 250 * time.Millisecond
	// readyIdleWait replaces it while every partition is in the poll. It is well below wire.RequestTimeout.
	readyIdleWait = 5 * time.Second
	// seekMargin allows for records that reach a ready topic early, by a clock that is behind.
	seekMargin = 5 * time.Second
)

// receiver is a [logengine.Receiver]: a member of the Kafka consumer group that reads a ready topic for one group.
type receiver struct {
	transport *transport
	group     *topicGroup
	member    *group.Member
	stopWatch func()
	wake      concur.Signal

	mu      sync.Mutex // guards the rest, and the readyPartitions
	queue   entryHeap  // read, and not yet received
	lastErr error      // for the next Receive that finds the queue empty
	refusal error      // for every later Receive
}

// Join also starts the client's relay.
func (g *topicGroup) Join(ctx context.Context) (logengine.Receiver, error) {
	t := g.transport
	if err := t.ensureTopic(ctx, g.topic); err != nil {
		return nil, err
	}
	t.warnIfDeadTopicDenied(ctx, g.groupRecord)
	if !t.config.NoRelay {
		t.startRelay()
	}
	return g.newReceiver(false), nil
}

// newReceiver starts a consumer or a mover. A mover runs no handler, so its death is no crash of the records that it holds.
func (g *topicGroup) newReceiver(mover bool) *receiver {
	t := g.transport
	logger, consumers := t.logger.With("topic", g.topic, "group", g.name), t.names.consumers(g.groupRecord)
	r := &receiver{transport: t, group: g, wake: concur.NewSignal(), stopWatch: func() {}}
	if !mover {
		r.stopWatch = t.groupWatcher.watch(g.groupRecord, logger)
	}
	r.member = t.consumers.Join(group.Config{
		Group: consumers, Logger: logger, Reads: g.topic, TracksUse: !mover, Mover: mover,
		TopicsOffset: time.Second / 2, // by when the relay has listed all topics, which then serves here too
		Topics:       r.topics, Start: r.startOffsets, Report: r.report, CommitFlag: commitFlag{t, consumers},
		NewProcessor: func(cursor *group.Cursor) group.Processor { return &readyPartition{receiver: r, cursor: cursor} },
	})
	return r
}

// background runs a loop in a goroutine. Stop ends its context, and waits for it.
func background(loop func(context.Context)) (stop func()) {
	var running sync.WaitGroup
	ctx, cancel := context.WithCancel(context.Background())
	running.Go(func() { loop(ctx) })
	return func() {
		cancel()
		running.Wait()
	}
}

func (r *receiver) topics(ctx context.Context) ([]*wire.Topic, error) {
	t := r.transport
	spec := t.readySpec(r.group.topic)
	topic, err := t.cluster.WatchTopic(ctx, spec.name)
	if errors.Is(err, wire.ErrNoTopic) {
		if err = t.recreate(ctx, spec); err == nil {
			topic, err = t.cluster.Topic(ctx, spec.name)
		}
	}
	if err != nil {
		return nil, err
	}
	return []*wire.Topic{topic}, nil
}

// startOffsets leaves a topic's first group at offset 0, so that what retention has taken is reported.
func (r *receiver) startOffsets(ctx context.Context, partitions []wire.Partition) (map[wire.Partition]int64, error) {
	t, g := r.transport, r.group
	if g.after == 0 {
		return nil, nil
	}
	if since := time.UnixMilli(g.after); time.Since(since) > t.config.Keep {
		starts, err := t.cluster.Offsets(ctx, wire.Start, partitions...)
		if err != nil {
			return nil, err
		}
		// A partition that was added lately has no offsets either, and has lost nothing.
		if slices.ContainsFunc(partitions, func(p wire.Partition) bool { return starts[p] > 0 }) {
			t.logger.Warn("a group has no offsets, and its messages go back further than keep; the oldest, if there were any, are lost to retention",
				"topic", g.topic, "group", g.name, "since", since)
		}
	}
	return t.cluster.Offsets(ctx, g.seekTime(), partitions...)
}

func (r *receiver) report(err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.lastErr = err; errors.Is(err, driver.ErrRefused) {
		r.refusal = err
	}
	r.wake.Raise()
}

func (r *receiver) Group() logengine.Group { return r.group }

// SetPaused implements [logengine.PauseObserver].
func (r *receiver) SetPaused(paused bool) { r.member.SetPaused(paused) }

func (r *receiver) Receive(ctx context.Context, limit driver.Limit) ([]logengine.Delivery, error) {
	for {
		if deliveries, err := r.dequeue(limit); len(deliveries) > 0 || err != nil {
			return deliveries, err
		}
		select {
		case <-r.wake:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// dequeue takes the entries that come due first. If there are none, it passes on the latest error.
func (r *receiver) dequeue(limit driver.Limit) (deliveries []logengine.Delivery, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for r.refusal == nil && len(r.queue) > 0 && len(deliveries) < limit.Records && limit.Bytes > 0 {
		if e := heap.Pop(&r.queue).(heapItem).entry; e.partition.hold(e) {
			deliveries, limit.Bytes = append(deliveries, e), limit.Bytes-len(e.record.Payload)
		}
	}
	if len(deliveries) == 0 {
		err, r.lastErr = cmp.Or(r.refusal, r.lastErr), nil
	}
	return deliveries, err
}

// Ack does not wait for the commit, which follows within moments.
func (r *receiver) Ack(_ context.Context, deliveries []logengine.Delivery) error {
	for _, d := range deliveries {
		e := d.(*entry)
		e.partition.cursor.Settle(e.offset)
		e.partition.held.Add(-1)
	}
	return nil
}

func (r *receiver) Release(deliveries []logengine.Delivery) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, d := range deliveries {
		e := d.(*entry)
		e.partition.enqueue(e)
		e.partition.held.Add(-1)
	}
}

func (r *receiver) Close(ctx context.Context) error {
	r.stopWatch()
	return r.member.Close(ctx)
}
