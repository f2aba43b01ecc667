package conformance

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/anydelay/anydelay/delay"
)

// check is the state of one running case. Only the case's own goroutine may call its methods.
type check struct {
	reporter
	*suite
	ctx       context.Context // ends with the case
	position  *position
	namespace string

	groups     []*group
	consumers  []*consumer
	ownClients []client
	processes  []*process
	// lastDue is the latest due time, among those that the case can wait for.
	lastDue time.Time
}

func (c *check) must(what string, err error) {
	c.Helper()
	if err != nil {
		c.Fatalf("%s: %v", what, err)
	}
}

// needs skips the case if the harness lacks a field.
func (c *check) needs(field string, present bool) {
	c.Helper()
	if !present {
		c.Skipf("the harness has no %s", field)
	}
}

// client returns the namespace's shared client with the given number, from 0 to 2.
func (c *check) client(index int) client {
	c.Helper()
	return c.clientWith(Config{Namespace: c.namespace}, index)
}

func (c *check) clientWith(config Config, index int) client {
	c.Helper()
	shared, err := c.sharedClient(config, index)
	c.must("Open", err)
	return shared.client
}

// ownClient returns a new client, which the case may close.
func (c *check) ownClient(config Config) client {
	c.Helper()
	if config.Namespace == "" {
		config.Namespace = c.namespace
	}
	own, _, err := c.openClient(config)
	c.must("Open", err)
	c.ownClients = append(c.ownClients, own)
	return own
}

func (c *check) stopConsumers() {
	var stopping sync.WaitGroup
	for _, consumer := range c.consumers {
		stopping.Go(func() {
			if err := consumer.stopAndWait(); err != nil {
				c.Errorf("%v", err)
			}
		})
	}
	stopping.Wait()
	for _, p := range c.processes {
		c.kill(p)
	}
	for _, own := range c.ownClients {
		stopping.Go(func() { _ = own.Close() }) // the case may have closed it
	}
	stopping.Wait()
}

// call returns a context for one call that should succeed.
func (c *check) call() (context.Context, context.CancelFunc) {
	return context.WithTimeout(c.ctx, waitTimeout)
}

func (c *check) await(b *barrier) {
	c.Helper()
	c.must("cannot go on", c.position.await(b))
}

// runBulk runs the part of a case that moves many messages, one case at a time.
// Together they can keep a slow broker from answering the others for seconds.
func (c *check) runBulk(work func()) {
	c.bulk <- struct{}{}
	defer func() { <-c.bulk }()
	work()
}

// idle declares that from now on the case only waits for messages, so that timed cases need not wait for
// it. The outages still do.
func (c *check) idle() {
	if c.full {
		c.position.pass(c.timeline.timing) // a full burst would make it late
	} else {
		c.position.pass(c.timeline.burst)
	}
}

// eventually polls until problem returns nil, and ends the case if that takes longer than waitTimeout.
func (c *check) eventually(interval time.Duration, problem func() error) {
	c.Helper()
	began := time.Now()
	for err := problem(); err != nil; err = problem() {
		if time.Since(began) > waitTimeout {
			c.Fatalf("after %v: %v", waitTimeout, err)
		}
		time.Sleep(interval + time.Since(began)/10)
	}
}

// mustEventually repeats a call until it succeeds, as the core does with a driver's.
func (c *check) mustEventually(what string, try func(context.Context) error) {
	c.Helper()
	ctx, cancel := c.call()
	defer cancel()
	c.eventually(100*time.Millisecond, func() error {
		if err := try(ctx); err != nil {
			return fmt.Errorf("%s: %w", what, err)
		}
		return nil
	})
}

// receive waits for a signal from a handler.
func receive[T any](c *check, what string, signal <-chan T) T {
	c.Helper()
	select {
	case value := <-signal:
		return value
	case <-time.After(waitTimeout):
		c.Fatalf("waited %v in vain for %s", waitTimeout, what)
		panic("unreachable")
	}
}

// retryIfLate measures lateness up to five times, since a busy machine spoils a try now and then, while a
// defect spoils them all. measure must return an error only for lateness. Other expectations still apply to
// the messages of every try.
func (c *check) retryIfLate(measure func() error) {
	c.Helper()
	var err error
	for range 5 {
		if err = measure(); err == nil {
			return
		}
		c.Logf("trying again: %.300v", err)
	}
	c.Errorf("five times in a row, the last of them: %v", err)
}

// beforeDue runs calls with a due time, a whole second, and returns that time. The calls must return at
// least margin before it. If they take too long, the contract promises nothing about their messages, so
// those are excused and it tries again with a later time.
func (c *check) beforeDue(margin time.Duration, calls func(due time.Time), topics ...*topic) time.Time {
	c.Helper()
	for allowed := time.Second; allowed < waitTimeout; {
		for _, t := range topics {
			t.recent = nil
		}
		began := time.Now()
		due := began.Add(margin + allowed + time.Second).Truncate(time.Second)
		calls(due)
		if time.Until(due) >= margin {
			return due
		}
		for _, t := range topics {
			t.excuse(t.recent)
		}
		allowed = 2 * time.Since(began)
	}
	c.Fatalf("the calls never returned %v before their due time", margin)
	panic("unreachable")
}

func sleepUntil(t time.Time) { time.Sleep(time.Until(t)) }

func fixedBackoff(d time.Duration) delay.ConsumeOption {
	return delay.Backoff(func(int) time.Duration { return d })
}
