package marks

import (
	"time"
	"weak"
)

const (
	evictionInterval = 5 * time.Minute
	// timerEvictionSpan is the least that is worth evicting of a day's marks, since each eviction copies the rest.
	timerEvictionSpan = time.Hour
)

// evictIfDue evicts old marks at most once an interval, and keeps a timer set while any are left. The caller holds the lock.
func (c *tierCache) evictIfDue() {
	now := c.now()
	if c.evicted.IsZero() {
		c.evicted = now
	}
	if now.Sub(c.evicted) >= evictionInterval {
		c.evicted = now
		c.evict(now)
	}
	if !c.timerSet && !c.marks.empty() {
		c.timerSet = true
		scheduleEviction(weak.Make(c))
	}
}

// scheduleEviction frees an idle cache's memory, without keeping an abandoned one alive.
func scheduleEviction(cache weak.Pointer[tierCache]) {
	time.AfterFunc(evictionInterval, func() {
		c := cache.Value()
		if c == nil {
			return
		}
		select {
		case c.lock <- struct{}{}:
			c.timerSet = false
			c.evictIfDue()
			c.lock.Release()
		default:
			scheduleEviction(cache)
		}
	})
}

// evict deletes the marks that concern neither a recently checked copy nor one that is not yet due.
func (c *tierCache) evict(now time.Time) {
	if c.start.IsZero() {
		return
	}
	if c.gap != nil && now.Sub(c.gap.wanted) >= evictionInterval {
		c.gap = nil
	}
	keep := window{written: now.Add(-maxTimeLeft[nearTier]), due: now}
	keep.include(c.recent)
	keep.include(c.previous)
	c.recent, c.previous = window{}, c.recent
	c.floor = keep.due.Add(-skewMargin)

	// A copy that keeps being retried stops the floor from rising, but needs only new marks, so evict by age too.
	start := keep.written.Add(-skewMargin)
	byAge := (c.tier == nearTier || c.tier == lateTier || c.ofTimers) && start.After(c.start) && c.gap == nil && !c.checked.IsZero()
	if c.ofTimers && (!byAge || start.Sub(c.start) < timerEvictionSpan) {
		return
	}
	c.marks.deleteFunc(func(m mark) bool {
		return c.dropIfBelowFloor(m) || byAge && time.Unix(0, m.stamp.Clock).Before(start)
	})
	if byAge {
		c.start, c.first = start, c.next.Offset
	}
}

// dropIfBelowFloor reports whether a mark is not to be kept, and if so records that it is missing.
func (c *tierCache) dropIfBelowFloor(m mark) bool {
	due := m.due()
	if !due.Before(c.floor) {
		return false
	}
	c.dropped = later(c.dropped, due)
	if c.gap != nil {
		c.gap.dropped = later(c.gap.dropped, due)
	}
	return true
}
