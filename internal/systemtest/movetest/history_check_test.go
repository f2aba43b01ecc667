//go:build move

package movetest

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/anydelay/anydelay/delay"
)

func TestHistoryNamesEachViolation(t *testing.T) {
	due := time.Now().Truncate(time.Millisecond)
	for _, c := range []struct {
		name string
		fate fate
		// calls are the running group's attempts, each at a time after the due time.
		calls           []time.Duration
		cancelled, dead bool
		listed          func(*delay.Pending)
		want            string
	}{
		{name: "delivered", calls: []time.Duration{0}},
		{name: "never delivered", want: lost},
		{name: "early", calls: []time.Duration{-time.Millisecond}, want: early},
		{name: "retried", fate: retries, calls: []time.Duration{0, shortWait}},
		{name: "retried early", fate: retries, calls: []time.Duration{0, time.Second}, want: early},
		{name: "never retried", fate: retries, calls: []time.Duration{0}, want: lost},
		{name: "cancelled", cancelled: true},
		{name: "cancel ignored", cancelled: true, calls: []time.Duration{time.Minute}, want: revived},
		{name: "waits", fate: keepsOn, calls: []time.Duration{0, 0}, listed: func(*delay.Pending) {}},
		{name: "not listed", fate: keepsOn, calls: []time.Duration{0, 0}, want: lost},
		{name: "attempts dropped", fate: keepsOn, calls: []time.Duration{0, 0}, listed: func(p *delay.Pending) { p.Attempts = 0 }, want: altered},
		{name: "cancelled and listed", fate: snoozes, cancelled: true, listed: func(*delay.Pending) {}, want: revived},
		{name: "dead", fate: dies, calls: []time.Duration{0, 0}, dead: true},
		{name: "letter dropped", fate: dies, calls: []time.Duration{0, 0}, want: lost},
		{name: "cancelled and dead", fate: dies, cancelled: true, dead: true, want: revived},
	} {
		h, m := newHistory(func(_, _ time.Time) time.Duration { return 0 }), delay.At(due, nil)
		m.Headers = map[string]string{fateField: string(c.fate)}
		h.add(ordersTopic, m)
		h.resume()
		h.record(delay.Delivery{Message: m, Topic: ordersTopic, Group: pausedGroup, Attempt: 1}, due)
		for i, after := range c.calls {
			h.record(delay.Delivery{Message: m, Topic: ordersTopic, Group: runningGroup, Attempt: i + 1}, due.Add(after))
		}
		var held holdings
		if p, _ := h.entries[m.ID].pending(); c.listed != nil {
			c.listed(&p)
			held.waiting = append(held.waiting, p)
		}
		if c.dead {
			held.dead = append(held.dead, delay.DeadLetter{Message: m, Attempts: 2, Error: errDeclined.Error()})
		}
		if c.cancelled {
			h.withdraw(false, m.ID)
		}
		if _, err := h.check(held, due); c.want == "" {
			assert.NoError(t, err, c.name)
		} else {
			assert.ErrorContains(t, err, "1 "+c.want, c.name)
		}
	}
}
