package conformance

import (
	"slices"
	"sync"
	"time"
)

// stallMeter records when the machine kept a bare timer waiting, so that a timed
// check does not blame the backend for it.
type stallMeter struct {
	quit, done chan struct{}

	mu     sync.Mutex
	stalls []span // in order
}

type span struct{ from, to time.Time }

func (s span) overlaps(o span) bool { return !s.from.After(o.to) && !o.from.After(s.to) }

func startStallMeter() *stallMeter {
	m := &stallMeter{quit: make(chan struct{}), done: make(chan struct{})}
	go func() {
		defer close(m.done)
		for {
			expected := time.Now().Add(pollInterval)
			select {
			case <-m.quit:
				return
			case <-time.After(pollInterval):
			}
			if now := time.Now(); now.Sub(expected) > 5*time.Millisecond {
				m.mu.Lock()
				m.stalls = append(m.stalls, span{expected, now})
				m.mu.Unlock()
			}
		}
	}()
	return m
}

func (m *stallMeter) stop() {
	close(m.quit)
	<-m.done
}

// longest returns the longest stall that touched the time from one moment to another.
func (m *stallMeter) longest(from, to time.Time) time.Duration {
	longest, _ := m.measure(from, to)
	return longest
}

// measure returns the longest of those stalls, and their sum.
func (m *stallMeter) measure(from, to time.Time) (longest, total time.Duration) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, stall := range slices.Backward(m.stalls) {
		if stall.to.Before(from) {
			break
		}
		if stall.overlaps(span{from, to}) {
			longest, total = max(longest, stall.to.Sub(stall.from)), total+stall.to.Sub(stall.from)
		}
	}
	return longest, total
}
