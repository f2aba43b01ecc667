package delay

import (
	"context"
	"fmt"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

const (
	// renewAfter is the age at which a claim is renewed. It leaves the reply at least 300 ms to arrive before
	// the claim reaches maxCheckAge.
	renewAfter = 400 * time.Millisecond
	// scanInterval is how often renewLoop checks the claims in the window.
	scanInterval = 100 * time.Millisecond
)

// renewLoop renews claims before they reach maxCheckAge, and releases those that would wait too long for a
// handler. It sleeps while the window is empty.
func (c *consumer) renewLoop(ctx context.Context) {
	retrier := c.newRetrier("renew")
	nextScan := time.NewTimer(scanInterval)
	defer nextScan.Stop()
	for {
		select {
		case <-nextScan.C:
		case <-c.wakeRenewer:
		case <-ctx.Done():
			return
		}
		c.logStalls()
		toRenew, holding := c.scanClaims()
		if holding {
			nextScan.Reset(scanInterval)
		}
		if len(toRenew) == 0 {
			continue
		}
		if err := retrier.attemptWithTimeout(ctx, func(ctx context.Context) error { return c.renew(ctx, toRenew) }); isFatal(err) {
			c.stopWithError(err)
			return
		}
	}
}

// scanClaims releases surplus claims. It returns those to renew, and whether the window still holds any.
func (c *consumer) scanClaims() (toRenew []*trackedClaim, holding bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	c.dispatch(now) // nextDue is a monotonic timer, so it misses a change of the wall clock
	surplus, busy := c.window.removeSurplus(now)
	if c.keptWaiting(now) {
		surplus, busy = append(surplus, c.window.removeWaiting()...), true
	}
	if busy {
		c.cancelFetch()
	}
	c.release(surplus)

	// When one claim needs renewing, those at least half that old are renewed with it, to save round trips.
	needed := false
	for tc := range c.window.unsettled {
		if age := tc.age(now); age >= renewAfter/2 {
			toRenew = append(toRenew, tc)
			needed = needed || age >= renewAfter
		}
	}
	if !needed {
		toRenew = nil
	}
	return toRenew, !c.window.empty() || len(c.unreported) > 0
}

func (c *consumer) renew(ctx context.Context, tracked []*trackedClaim) error {
	claims := make([]*driver.Claim, len(tracked))
	for i, tc := range tracked {
		claims[i] = tc.claim
	}
	sent := time.Now()
	statuses, err := c.sub.Renew(ctx, claims)
	if err != nil {
		return err
	}
	if len(statuses) != len(claims) {
		return fmt.Errorf("%w: the backend gave %d statuses for %d claims", driver.ErrRefused, len(statuses), len(claims))
	}
	c.applyStatuses(tracked, statuses, sent)
	c.checkLink(sent)
	return nil
}

func (c *consumer) applyStatuses(tracked []*trackedClaim, statuses []driver.Status, checkedAt time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for i, tc := range tracked {
		tc.checkedAt = checkedAt
		c.applyStatus(tc, statuses[i])
	}
	c.window.dropSettled()
	now := time.Now()
	c.dispatch(now)
	c.wakeFetcherIfWanted(now)
}

// applyStatus acts on what Renew said of a claim. A lost claim interrupts its handler, or is released if it
// has not started. A withdrawn one is settled without running, and a paused one released, but a running
// handler is left alone. It needs mu.
func (c *consumer) applyStatus(tc *trackedClaim, status driver.Status) {
	running := tc.interrupt != nil
	switch {
	case tc.settled, status == driver.Held, running && status == driver.Paused:
	case running && status == driver.Withdrawn:
		tc.withdrawn = true
	case running:
		tc.interrupt(errClaimLost)
		c.unlist(tc)
	case status == driver.Withdrawn:
		// It counts as instant, so that a backlog of cancelled messages is fetched fast.
		c.window.handlerTime = movingAverage(c.window.handlerTime, 0)
		c.settle(tc, driver.Outcome{Claim: tc.claim, Action: driver.Done})
	default:
		c.release([]*trackedClaim{tc})
	}
}
