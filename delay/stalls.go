package delay

import "time"

const (
	// A handler is slow once it has run for slowFactor times as long as its consumer's usually do, and at
	// least minSlowTime. Until one has returned, there is only firstSlowTime to go by.
	slowFactor    = 10
	minSlowTime   = 5 * time.Second
	firstSlowTime = 30 * time.Second
	// timeoutGrace is how long a handler may take to notice its timeout.
	timeoutGrace = time.Second
	// maxStallLogInterval bounds the time between two lines about one handler, which otherwise doubles.
	maxStallLogInterval = 10 * time.Minute
)

// stall is the handlers that are due to be logged for one reason.
type stall struct {
	longest  *trackedClaim
	handlers int
}

func (s *stall) add(tc *trackedClaim) {
	if s.handlers++; s.longest == nil || tc.startedAt.Before(s.longest.startedAt) {
		s.longest = tc
	}
}

// logStalls logs the handlers that run far longer than the others, or past their timeout.
func (c *consumer) logStalls() {
	c.mu.Lock()
	now, w := time.Now(), &c.window
	usual, free := w.usualHandlerTime, w.freeSlots()
	slowFrom := max(slowFactor*usual, minSlowTime)
	if usual == 0 {
		slowFrom = firstSlowTime
	}
	var slow, overdue stall
	for tc := range w.running {
		switch ran := now.Sub(tc.startedAt); {
		case c.handlerTimeout > 0 && ran-timeoutGrace >= c.handlerTimeout && (!tc.overdue || ran >= tc.logAfter):
			tc.overdue, tc.logAfter = true, ran+min(ran, maxStallLogInterval)
			overdue.add(tc)
		case ran >= max(slowFrom, tc.logAfter):
			tc.logAfter = ran + min(ran, maxStallLogInterval)
			slow.add(tc)
		}
	}
	reports, reportTime := len(c.unreported), now.Sub(c.reportBegan)
	c.mu.Unlock()

	describe := func(s stall) []any {
		return []any{"id", ID(s.longest.claim.ID), "running", now.Sub(s.longest.startedAt).Round(time.Millisecond), "handlers", s.handlers, "free_slots", free}
	}
	if overdue.handlers > 0 {
		c.logger.Error("a handler ignores its timeout, and keeps its slot until it returns", append(describe(overdue), "timeout", c.handlerTimeout)...)
	}
	if slow.handlers > 0 {
		var usually any = usual
		if usual == 0 {
			usually = "unknown"
		}
		c.logger.Warn("a handler is running far longer than usual", append(describe(slow), "usual", usually)...)
	}
	if reports > 0 && reportTime >= firstSlowTime {
		c.rarely.Warn("OnDead has not returned; consuming stops if too many dead letters wait for it", "running", reportTime.Round(time.Second), "waiting", reports)
	}
}
