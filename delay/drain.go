package delay

import (
	"context"
	"sync"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

const (
	// interruptGrace is how long handlers get to notice that the drain time has run out.
	interruptGrace = 250 * time.Millisecond
	// leaveTimeout bounds each of the drain's last two steps, settling and leaving the group, so that a
	// consumer can stop while the broker is unavailable. Settling may also use any drain time that the
	// handlers did not, because messages that stay unsettled are delivered again.
	leaveTimeout = 5 * time.Second
)

// runUntilDrained starts the loops, waits until the consumer is no longer active, and drains it:
//
//  1. Fetching stops, and claims that have not started are released.
//  2. Running handlers get the drain time, counted from the end of c.consuming. Their claims are still renewed.
//  3. Their contexts are cancelled, and they get interruptGrace to return.
//  4. The claims of handlers that still run are released. What those handlers return later is ignored.
//  5. The remaining outcomes are settled, and the subscription is closed.
//  6. The OnDead functions get what is left of the drain time.
//
// It returns the fatal error that stopped the consumer, if there was one.
func (c *consumer) runUntilDrained() error {
	defer c.stop()
	defer c.nextDue.Stop()
	// Claims are renewed and settled for as long as handlers run.
	renewing, stopRenewing := context.WithCancel(c.handlerCtx)
	settling, stopSettling := context.WithCancel(c.handlerCtx)
	defer stopSettling()
	noMoreOutcomes := make(chan struct{})
	var stopReporting context.CancelFunc
	c.reporting, stopReporting = context.WithCancel(c.handlerCtx)
	defer stopReporting()
	c.window.process.Consumers.Store(c, nil)
	defer c.window.process.Consumers.Delete(c)
	c.readiness.setJoined(true)

	var starters, others sync.WaitGroup
	starters.Go(c.fetchLoop)
	if c.rate != nil {
		starters.Go(c.reserveLoop)
	}
	if c.crashes != nil {
		starters.Go(c.isolateLoop)
		others.Go(func() { c.screenLoop(renewing) })
	}
	others.Go(func() { c.renewLoop(renewing) })
	others.Go(func() { c.settleLoop(settling, noMoreOutcomes) })

	<-c.active.Done()
	c.mu.Lock()
	c.release(append(c.window.removeWaiting(), c.window.suspects...))
	c.window.suspects = nil
	c.mu.Unlock()
	c.readiness.setJoined(false)
	c.await(c.consuming, c.workersExited) // leaving over a slow link interrupts no handler
	drainEnds := time.Now().Add(c.drainTimeout)
	c.drainHandlers()
	starters.Wait()
	stopRenewing()
	close(noMoreOutcomes)
	defer time.AfterFunc(max(leaveTimeout, time.Until(drainEnds)), stopSettling).Stop()
	others.Wait()

	leaving, cancel := context.WithTimeout(c.handlerCtx, leaveTimeout)
	defer cancel()
	if c.crashes != nil {
		if err := c.saveStarts(leaving); err != nil && !isFatal(err) {
			c.logger.Warn("could not record that no handler is running; another consumer may take this stop for a crash", "error", err)
		}
	}
	if err := c.sub.Close(leaving); err != nil {
		c.logger.Warn("could not leave the group cleanly; recent messages may come again", "error", err)
	}
	c.drainReports(drainEnds, stopReporting)
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.fatalErr
}

// drainHandlers returns once every running claim has an outcome, even if its handler never returns.
func (c *consumer) drainHandlers() {
	if c.awaitFor(c.drainTimeout, c.workersExited) {
		return
	}

	c.mu.Lock()
	for tc := range c.window.running {
		tc.interrupt(errDrainTimeout)
	}
	c.mu.Unlock()
	if c.awaitFor(interruptGrace, c.workersExited) {
		return
	}

	c.mu.Lock()
	stuck := len(c.window.running)
	for tc := range c.window.running {
		c.finish(tc, driver.Outcome{Claim: tc.claim, Action: driver.Release}, time.Now())
	}
	c.mu.Unlock()
	c.logger.Warn("handlers ignored the end of the drain time; their messages are handed back", "handlers", stuck)
}

func (c *consumer) workersExited() bool { return c.workers == 0 }

func (c *consumer) awaitFor(limit time.Duration, done func() bool) bool {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	return c.await(ctx, done)
}

// await reports whether done became true before ctx ended. It calls done with mu, each time that a goroutine of users' code exits.
func (c *consumer) await(ctx context.Context, done func() bool) bool {
	for {
		c.mu.Lock()
		finished := done()
		c.mu.Unlock()
		if finished {
			return true
		}
		select {
		case <-c.workerExited:
		case <-ctx.Done():
			return false
		}
	}
}

// stopWithError starts the drain because of a fatal error. Consume returns the first such error.
func (c *consumer) stopWithError(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.fatalErr == nil {
		c.fatalErr = err
	}
	c.stop()
}
