package conformance

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/anydelay/anydelay/delay"
)

// adoptProcess registers a new process, to be killed when the case ends.
func (c *check) adoptProcess(p *process, err error) *process {
	c.Helper()
	c.must("start a process", err)
	c.processes = append(c.processes, p)
	return p
}

func (c *check) startRelay(namespace string) *process {
	c.Helper()
	p := c.adoptProcess(c.launcher.relay(namespace))
	p.killIncident = incident{name: "relay killed", stopsRelaying: true, namespace: namespace}
	return p
}

// kill is kill -9. It returns once all that the process printed has been passed on.
func (s *suite) kill(p *process) {
	if isClosed(p.done) {
		return
	}
	defer s.incidents.begin(p.killIncident)()
	p.killed.Store(true)
	p.terminate()
	<-p.done
}

func isClosed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}

// consumerChild runs the scripted handler in a process of its own. Its calls are
// recorded as they end, so one that a kill interrupts counts as not made.
type consumerChild struct {
	*consumer
	hanging atomic.Int64
}

func (g *group) startChild(config Config, t task) *consumerChild {
	g.c.Helper()
	child := &consumerChild{consumer: &consumer{group: g, done: make(chan struct{})}}
	t.Topics, t.Group = []string{g.topic.name}, g.name
	child.process = g.c.adoptProcess(g.c.launcher.child(config, t, func(e event) {
		if e.Handled != nil {
			child.recordCall(*e.Handled)
		}
		child.hanging.Add(e.Hanging)
	}))
	// Where there are relays, a consumer may be one.
	child.process.killIncident = incident{
		name: "consumer killed", process: child.process,
		stopsRelaying: g.c.harness.Relay != nil && !config.NoRelay, namespace: config.Namespace,
	}
	var stopped atomic.Bool
	child.cancel = func() {
		stopped.Store(true)
		child.process.finish()
	}
	go func() {
		defer close(child.done)
		<-child.process.done
		if child.err = child.process.err; child.err == nil && !stopped.Load() && !child.process.killed.Load() {
			child.err = errors.New("a child process ended unasked")
		}
	}()
	g.c.consumers = append(g.c.consumers, child.consumer)
	return child
}

// publisher keeps track of publishSteadily, here or in a child process.
type publisher struct {
	c       *check
	process *process // nil if it runs here
	stop    func() error

	mu    sync.Mutex
	tried map[delay.ID]delay.Message
	sent  map[delay.ID]bool
	calls map[delay.ID]span
}

func (c *check) newPublisher() *publisher {
	return &publisher{c: c, tried: map[delay.ID]delay.Message{}, sent: map[delay.ID]bool{}, calls: map[delay.ID]span{}}
}

func (p *publisher) recordEvent(e event) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if e.Sending != nil {
		p.tried[e.Sending.ID] = *e.Sending
		p.calls[e.Sending.ID] = span{from: time.Now()}
	} else if e.Sent != nil {
		p.sent[*e.Sent] = true
		p.calls[*e.Sent] = span{p.calls[*e.Sent].from, time.Now()}
	}
}

func (t *topic) startPublisher() *publisher {
	p := t.c.newPublisher()
	ctx, cancel := context.WithCancel(t.c.ctx)
	var running sync.WaitGroup
	running.Go(func() { publishSteadily(ctx, t.client, t.name, p.recordEvent) })
	p.stop = func() error {
		cancel()
		running.Wait()
		return nil
	}
	t.c.Cleanup(func() { _ = p.stop() })
	return p
}

func (t *topic) startPublisherChild(config Config) *publisher {
	t.c.Helper()
	p := t.c.newPublisher()
	p.process = t.c.adoptProcess(t.c.launcher.child(config, task{Topics: []string{t.name}}, p.recordEvent))
	p.process.killIncident = incident{name: "publisher killed"} // which reaches only its own unfinished calls
	p.stop = func() error {
		p.process.finish()
		receive(t.c, "a publisher to end", p.process.done)
		return p.process.err
	}
	return p
}

// awaitAcknowledged waits until n more calls of Publish have returned nil.
func (p *publisher) awaitAcknowledged(n int) {
	p.c.Helper()
	count := func() int {
		if p.process != nil && isClosed(p.process.done) {
			p.c.Fatalf("the publisher ended unasked: %v", p.process.err)
		}
		p.mu.Lock()
		defer p.mu.Unlock()
		return len(p.sent)
	}
	target := count() + n
	if !p.c.awaitProgress(func() int { return target - count() }) {
		p.c.Fatalf("no Publish has succeeded for %v", waitTimeout)
	}
}

// expectIn makes a group expect the messages of a publisher that has ended: with one count if their Publish
// returned nil, and with another if its result is unknown.
func (p *publisher) expectIn(g *group, acknowledged, unknown deliveryCount) {
	for id, m := range p.tried {
		if p.sent[id] {
			g.expect(acknowledged, m)
			g.topic.published[id] = publication{calls: []span{p.calls[id]}}
		} else {
			g.expect(unknown, m)
			g.topic.published[id] = publication{excuse: failedPublish}
		}
	}
}
