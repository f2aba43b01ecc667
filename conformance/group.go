package conformance

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/anydelay/anydelay/delay"
)

// group records what the consumers of one group were given, and what they should be.
type group struct {
	c      *check
	topic  *topic
	name   string
	wanted map[delay.ID]expectation
	// probeSpans are the successful waits, in order, for a probe to reach the group's consumers.
	probeSpans []span
	// pauses last from the return of Pause to the call of Resume. The last has no end while it goes on.
	pauses []span

	mu    sync.Mutex
	calls map[delay.ID][]call
	total int
}

// call is one start of a handler.
type call struct {
	delay.Delivery
	Began    time.Time
	consumer *consumer
}

func (t *topic) group(name string) *group {
	g := &group{c: t.c, topic: t, name: name, wanted: map[delay.ID]expectation{}, calls: map[delay.ID][]call{}}
	t.c.groups = append(t.c.groups, g)
	return g
}

// via returns the group as another client sees it, for calls alone.
func (g *group) via(client client) *group {
	return &group{c: g.c, topic: g.topic.via(client), name: g.name}
}

func (g *group) String() string { return fmt.Sprintf("group %q of topic %q", g.name, g.topic.name) }

func (g *group) record(c call) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.calls[c.ID] = append(g.calls[c.ID], c)
	g.total++
}

func (g *group) callsOf(id delay.ID) []call {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.Clone(g.calls[id])
}

func (g *group) callCount() int {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.total
}

// consumer is one Consume call, here or in a child process.
type consumer struct {
	group   *group
	process *process // nil if it runs here
	handled atomic.Int64
	// probed is the due time of the latest probe seen, in Unix milliseconds.
	probed atomic.Int64
	cancel func()
	done   chan struct{}
	err    error // set before done is closed
}

func succeed(context.Context, delay.Delivery) error { return nil }

// start begins to consume through the topic's client.
func (g *group) start(h delay.Handler, opts ...delay.ConsumeOption) *consumer {
	return g.startOn(context.Background(), g.topic.client, h, opts...)
}

func (g *group) startOn(ctx context.Context, client client, h delay.Handler, opts ...delay.ConsumeOption) *consumer {
	ctx, cancel := context.WithCancel(ctx)
	con := &consumer{group: g, cancel: cancel, done: make(chan struct{})}
	g.c.consumers = append(g.c.consumers, con)
	go func() {
		defer close(con.done)
		con.err = client.Consume(ctx, g.topic.name, func(ctx context.Context, d delay.Delivery) error {
			if !con.recordCall(call{Delivery: d, Began: time.Now()}) {
				holdProbe(d)
				return nil
			}
			return h(ctx, d)
		}, append([]delay.ConsumeOption{delay.Group(g.name)}, opts...)...)
	}()
	return con
}

// join starts a consumer, and waits until messages reach it.
func (g *group) join(h delay.Handler, opts ...delay.ConsumeOption) *consumer {
	g.c.Helper()
	con := g.start(h, opts...)
	g.c.awaitJoined(con)
	return con
}

// create makes the group exist, with no consumer running.
func (g *group) create() {
	g.c.Helper()
	g.join(succeed).stop()
}

// recordCall records a call, and reports false if it was only a probe.
func (con *consumer) recordCall(c call) bool {
	if c.Key != probeKey {
		c.consumer = con
		con.handled.Add(1)
		con.group.record(c)
		return true
	}
	for due := c.ID.Due().UnixMilli(); ; {
		if seen := con.probed.Load(); seen >= due || con.probed.CompareAndSwap(seen, due) {
			return false
		}
	}
}

func (con *consumer) stop() {
	con.group.c.Helper()
	con.group.c.must("stop", con.stopAndWait())
}

func (con *consumer) stopAndWait() error {
	con.cancel()
	select {
	case <-con.done:
	case <-time.After(waitTimeout):
		return fmt.Errorf("in %v, Consume had not returned %v after its context ended", con.group, waitTimeout)
	}
	if con.err != nil {
		return fmt.Errorf("in %v, Consume returned: %w", con.group, con.err)
	}
	return nil
}

// checkConsumers ends the case if a Consume call has failed, which explains more
// than the messages that then go missing.
func (c *check) checkConsumers() {
	c.Helper()
	for _, con := range c.consumers {
		if isClosed(con.done) && con.err != nil {
			err := con.err
			con.err = nil
			c.Fatalf("in %v, Consume returned: %v", con.group, err)
		}
	}
}
