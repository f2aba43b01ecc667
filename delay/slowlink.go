package delay

import "time"

// A consumer whose renewals all take longer than maxCheckAge can start no handler, yet it would keep its
// claims from the rest of its group for ever. So after enough such renewals in a row it releases its
// claims, lets running handlers finish, and leaves the group, which also frees Kafka's partitions and
// RabbitMQ's prefetched messages. It joins again after a backoff that grows while the link stays slow.
const (
	// Both must be reached, so that neither one long stall nor a short slow spell counts.
	slowRenewalsToLeave = 3
	slowTimeToLeave     = 5 * time.Second
)

func rejoinBackoff(rejoins int) time.Duration {
	return exponential(5*time.Second, 2, 30*time.Second, rejoins)
}

// slowRenewals counts consecutive renewals that took longer than maxCheckAge. The count restarts after a
// timely renewal, a handler's start, or a second with nothing to renew.
type slowRenewals struct {
	count       int
	since, last time.Time
}

// checkLink records how long a renewal took, and deactivates a consumer whose link is too slow.
func (c *consumer) checkLink(sent time.Time) {
	if now := time.Now(); c.linkIsTooSlow(sent, now) {
		c.logger.Warn("the broker's answers are too slow to start a handler; leaving the group's messages to other consumers for a while",
			"renewal", now.Sub(sent).Round(time.Millisecond), "limit", maxCheckAge)
		c.deactivate()
	}
}

func (c *consumer) linkIsTooSlow(sent, now time.Time) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	w, slow := &c.window, &c.slowRenewals
	switch {
	case now.Sub(sent) < maxCheckAge:
		slow.count = 0
	case slow.count == 0 || w.lastStart.After(slow.since) || sent.Sub(slow.last) > time.Second:
		*slow = slowRenewals{count: 1, since: sent}
	default:
		slow.count++
	}
	slow.last = now
	starved := w.freeSlots() > 0 && w.needsRenewal(now)
	return starved && !c.stopping() && slow.count >= slowRenewalsToLeave && now.Sub(slow.since) >= slowTimeToLeave
}
