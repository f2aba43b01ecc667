package delay

import (
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/anydelay/anydelay/internal/shared/concur"
	"github.com/anydelay/anydelay/internal/shared/handling"
)

const (
	// bystanderAge is how long a suspect waits for a handler that was already running. One that
	// has run for so long without harm is taken to be harmless, since it may never return.
	bystanderAge = 10 * time.Second
	// maxAloneTime is how long a suspect keeps the process's other handlers from starting, in case it waits
	// for one of them. If its process dies later, that is no crash, but its next run has no such limit.
	maxAloneTime = time.Minute
	// maxFlushTime is how long a suspect waits for the broker to record the outcomes before it, which its crash would lose.
	maxFlushTime = time.Second
	// isolationPoll is how often a suspect looks whether it may start. Polling keeps the cost away from other handlers.
	isolationPoll = 2 * time.Millisecond
)

// suspect is a claim that another process died with, after an earlier one had.
type suspect struct {
	evidence
	finished chan struct{} // closed when its run has an outcome
}

// keptWaiting reports whether suspects have kept this consumer's claims from starting for so
// long that another process should have them. It needs mu.
func (c *consumer) keptWaiting(now time.Time) bool {
	if !c.window.process.Isolating.Load() {
		c.isolatingSince = time.Time{}
		return false
	}
	if c.isolatingSince.IsZero() {
		c.isolatingSince = now
	}
	return now.Sub(c.isolatingSince) >= maxQueueWait
}

// anyConsumer reports whether test is true of any consumer of the process. It calls test with that consumer's mu.
func (c *consumer) anyConsumer(test func(*consumer) bool) (found bool) {
	c.window.process.Consumers.Range(func(key, _ any) bool {
		other := key.(*consumer)
		other.mu.Lock()
		defer other.mu.Unlock()
		found = test(other)
		return !found
	})
	return found
}

// pollUntil waits until done is true, the time runs out or ctx ends.
func pollUntil(ctx context.Context, limit time.Duration, done func() bool) {
	for began := time.Now(); !done(); {
		if time.Since(began) >= limit || !concur.Sleep(ctx, isolationPoll) {
			return
		}
	}
}

// isolateLoop runs the suspects, one at a time, until the consumer is no longer active. Consumers read Isolating
// under their own mu, so awaitQuiet sees every handler that starts despite it. They notice its end at their next scan.
func (c *consumer) isolateLoop() {
	for {
		select {
		case <-c.crashes.wakeIsolator:
		case <-c.active.Done():
			return
		}
		if !c.window.process.Isolating.CompareAndSwap(false, true) {
			concur.Sleep(c.active, scanInterval)
			c.crashes.wakeIsolator.Raise()
			continue
		}
		tc := c.nextSuspect()
		for tc != nil && c.runAlone(tc) {
			tc = c.nextSuspect()
		}
		c.window.process.Isolating.Store(false)
		if tc != nil {
			concur.Sleep(c.active, time.Second) // the other handlers' turn
			c.crashes.wakeIsolator.Raise()
		}
	}
}

// nextSuspect gives up on the suspects that have crashed too often. It returns the one with the fewest
// crashes, so that the innocent are done with before the culprit's next crash, or nil if none is left.
func (c *consumer) nextSuspect() *trackedClaim {
	c.mu.Lock()
	suspects := slices.Clone(c.window.suspects)
	c.mu.Unlock()
	var next *trackedClaim
	for _, tc := range suspects {
		if tc.suspect.crashes >= c.crashes.maxCrashes {
			c.convict(tc)
		} else if next == nil || tc.suspect.crashes < next.suspect.crashes {
			next = tc
		}
	}
	return next
}

func (c *consumer) convict(tc *trackedClaim) {
	ev := tc.suspect
	a := &attempt{claim: tc.claim, note: note{occurrence: ev.occurrence}, next: ev.next}
	outcome := c.giveUp(a, tc.claim.Failures+ev.crashes, fmt.Sprintf("poison: it crashed its consumer's process while it ran alone (crashes: %d)", ev.crashes))
	c.reportCrashes(ev)
	c.mu.Lock()
	defer c.mu.Unlock()
	if !tc.settled {
		c.settle(tc, outcome)
		c.window.dropSettled()
	}
}

// reportCrashes is for a suspect that will not crash again. A report before its run would be lost with the process.
func (c *consumer) reportCrashes(ev *suspect) {
	for range ev.crashes {
		for _, observer := range handling.Observers(c.handlerCtx) {
			observer.Crashed(c.handlerCtx, c.topic, c.group)
		}
	}
}

// runAlone records a suspect's start, and runs it. It returns false if the process's other handlers are to start again.
func (c *consumer) runAlone(tc *trackedClaim) bool {
	c.logger.Warn("consumers died while they were handling this message; it runs alone, and the process's other handlers wait",
		"id", ID(tc.claim.ID), "crashes", tc.suspect.crashes)
	if !c.awaitQuiet() {
		return false
	}
	// Whatever happens, the entry no longer says that the suspect runs alone by the time that others do.
	defer func() {
		_ = c.updateAloneRun(func(run *aloneRun) { run.outlasted = run.key != 0 })
	}()
	if c.updateAloneRun(func(run *aloneRun) { *run = aloneRun{key: keyOf(tc.claim)} }) != nil || !c.startAlone(tc) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.crashes.alone = aloneRun{}
		if !tc.settled {
			c.release([]*trackedClaim{tc})
			c.window.dropSettled()
		}
		return false
	}

	limit := maxAloneTime
	if tc.suspect.outlasted || tc.claim.MaybeReleased { // the promise has no room for another uncounted death
		limit = math.MaxInt64
	}
	timer := time.NewTimer(limit)
	defer timer.Stop()
	select {
	case <-tc.suspect.finished:
		c.reportCrashes(tc.suspect)
		return true
	case <-timer.C:
		c.logger.Warn("a message has run alone for too long; the process's other handlers start again", "id", ID(tc.claim.ID), "running", limit)
		return false
	}
}

// awaitQuiet waits for the process's handlers to return, and then for the broker to have their outcomes.
func (c *consumer) awaitQuiet() bool {
	pollUntil(c.active, bystanderAge, func() bool {
		return !c.anyConsumer(func(other *consumer) bool {
			return len(other.window.running) > 0 && time.Since(other.window.lastStart) < bystanderAge
		})
	})
	pollUntil(c.active, maxFlushTime, func() bool {
		return !c.anyConsumer(func(other *consumer) bool { return other.window.settling() })
	})
	return c.active.Err() == nil
}

func (c *consumer) updateAloneRun(change func(*aloneRun)) error {
	c.mu.Lock()
	change(&c.crashes.alone)
	c.mu.Unlock()
	err := c.saveStarts(c.handlerCtx)
	if err != nil {
		c.rarely.Warn("could not record that a message runs alone", "error", err)
		c.crashes.wakeScreener.Raise() // which tries again
	}
	return err
}

// recordOccurrence is called by a suspect's handler. If it fails, a crash may cost the whole schedule, as a dead letter.
func (c *consumer) recordOccurrence(occurrence, next time.Time) {
	_ = c.updateAloneRun(func(run *aloneRun) { run.occurrence, run.next = occurrence, next })
}

// startAlone reports whether it started a suspect's handler. It takes no permit: suspects are few, and
// a rate does not hold while consumers come and go, whereas waiting for one would hold up the whole process.
func (c *consumer) startAlone(tc *trackedClaim) (started bool) {
	pollUntil(c.active, slowTimeToLeave, func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		now, w := time.Now(), &c.window
		if tc.settled || c.stopping() || w.freeSlots() == 0 {
			return true
		}
		if started = tc.mayStart(now); started {
			w.suspects = slices.DeleteFunc(w.suspects, func(other *trackedClaim) bool { return other == tc })
			c.workers++
			go c.workFrom(c.begin(tc, now), tc)
		}
		return started
	})
	return started
}
