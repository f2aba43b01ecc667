package delay

import (
	"context"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/safely"
)

// letterOf returns the dead letter that an outcome makes, or nil.
func letterOf(outcome driver.Outcome) *driver.DeadLetter {
	if outcome.Action == driver.Bury {
		return &driver.DeadLetter{Record: outcome.Claim.Record, Failures: outcome.Failures, Error: outcome.Error, FailedAt: outcome.At}
	}
	return outcome.Letter
}

// reportLater queues an outcome that the broker has, if it is one for the OnDead functions. Its claim
// stays counted as held until they have returned, which bounds the queue. It needs mu.
func (c *consumer) reportLater(outcome driver.Outcome) bool {
	if len(c.onDead) == 0 || letterOf(outcome) == nil {
		return false
	}
	if c.unreported = append(c.unreported, outcome); len(c.unreported) == 1 {
		c.reportBegan = time.Now()
		go c.reportDead(outcome)
	}
	return true
}

// reportDead works through c.unreported, whose first is the outcome. It has a goroutine to itself, so that a slow function delays no settling.
func (c *consumer) reportDead(outcome driver.Outcome) {
	for more := true; more; {
		for _, f := range c.onDead {
			if err := safely.Call(func() { f(c.reporting, deadLetterOf(*letterOf(outcome))) }); err != nil {
				c.logger.Error("OnDead failed", "id", ID(letterOf(outcome).ID), "error", err)
			}
		}
		c.mu.Lock()
		c.window.countHeld(outcome.Claim, -1)
		c.reportBegan = time.Now()
		c.wakeFetcherIfWanted(c.reportBegan)
		c.unreported[0], c.unreported = driver.Outcome{}, c.unreported[1:]
		if more = len(c.unreported) > 0; more {
			outcome = c.unreported[0]
		} else {
			c.workerExited.Raise()
		}
		c.mu.Unlock()
	}
}

// drainReports gives the OnDead functions what is left of the drain time, and then ends their context.
func (c *consumer) drainReports(drainEnds time.Time, stop context.CancelFunc) {
	reported := func() bool { return len(c.unreported) == 0 }
	if c.awaitFor(max(time.Until(drainEnds), interruptGrace), reported) {
		return
	}
	stop()
	if !c.awaitFor(interruptGrace, reported) {
		c.logger.Warn("OnDead ignored the end of the drain time; it may miss dead letters")
	}
}
