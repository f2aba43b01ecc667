package delay

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sort"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/concur"
)

const (
	// reserveAhead is how far into the future a consumer may reserve. It allows for clocks that disagree, and
	// lets busy consumers take turns. Permits for a later time would be wasted if the consumer stopped.
	reserveAhead = 2 * time.Second
	// reserveSpan is about the most that a consumer reserves at once, on a fast link.
	reserveSpan = 100 * time.Millisecond
	// staleMargin is more than reserveAhead, one reservation and the clocks' disagreement together.
	staleMargin = 10 * time.Second
	// maxBurstSpan keeps a reservation within what a [driver.RateKeeper] remembers.
	maxBurstSpan = 50 * time.Second
	// minPermitLife gives a timer and a round trip the time to use a permit, however short the period.
	minPermitLife = 10 * time.Millisecond
	// maxBackendLead is how long before its time a backend may hand over a claim.
	maxBackendLead = 2500 * time.Millisecond
)

// permits is a consumer's share of its group's rate. The consumer's mu guards it.
//
// The group's consumers reserve spans of time that never overlap, and cut them into permits, one interval
// apart. A handler starts on a permit, no sooner than its time and at most half a period later. So the starts
// of one period use permits from one and a half, and those of ten periods from ten and a half, whoever
// has the backlog. A consumer reserves only for claims that it holds, and holds few.
type permits struct {
	rate
	times     []time.Time   // ascending, on the wall clock
	roundTrip time.Duration // of Reserve; a moving average
}

// spanOf returns the time that count permits take, rounded up to a microsecond.
func (p *permits) spanOf(count int) time.Duration {
	span := time.Duration(float64(p.per) / float64(p.count) * float64(count))
	return max(span+time.Microsecond-1, time.Microsecond).Truncate(time.Microsecond)
}

// countIn returns how many permits a span has room for.
func (p *permits) countIn(span time.Duration) int {
	return int(min(float64(span)/float64(p.per)*float64(p.count), maxHeldClaims))
}

func (p *permits) life() time.Duration { return max(p.per/2, minPermitLife) }

// usable drops the permits that have expired, and counts those whose time has come.
func (p *permits) usable(now time.Time) int {
	upTo := func(t time.Time) int {
		return sort.Search(len(p.times), func(i int) bool { return p.times[i].After(t) })
	}
	p.times = p.times[upTo(now.Add(-p.life())):]
	return upTo(now)
}

// fetchRoom returns how many more claims a consumer may hold, given how many are due and how many early.
func (p *permits) fetchRoom(due, early int) int {
	most := p.countIn(maxQueueWait+4*p.roundTrip) + 2
	if due > most/2 { // waiting until the queue is half empty keeps batches large
		return 0
	}
	return min(most-due, max(most, p.countIn(maxBackendLead)+2)-due-early)
}

// reservation asks for count permits. An idle group may use a tenth of a period's at once.
func (p *permits) reservation(count int, now time.Time) driver.Reservation {
	burst := min(max(p.per/10-p.spanOf(1), 0), maxBurstSpan)
	now = now.Add(p.roundTrip).Truncate(time.Microsecond)
	return driver.Reservation{
		From: now.Add(-burst).Truncate(time.Microsecond), Latest: now.Add(reserveAhead),
		Span: p.spanOf(count), StaleAfter: now.Add(p.spanOf(1) + staleMargin),
	}
}

func (p *permits) add(start time.Time, span time.Duration, count int) {
	for i := range count {
		p.times = append(p.times, start.Add(span/time.Duration(count)*time.Duration(i)))
	}
	slices.SortFunc(p.times, time.Time.Compare) // a clock may have been set back
}

// permitsWanted returns how many permits to reserve now. If none, it also returns how soon that may change by itself.
func (w *window) permitsWanted(now time.Time) (count int, wait time.Duration) {
	p := w.permits
	p.usable(now)
	span := reserveSpan + 2*p.roundTrip
	if n := len(p.times); n > 0 && p.times[n-1].Sub(now) > span {
		return 0, p.times[n-1].Sub(now) - span
	}
	// A claim gets its permit before it is due, but not so early that the permit would expire.
	lead := min(span, p.life()/2)
	wanted, next := w.early.countUntil(now.Add(lead))
	if count = min(len(w.ready)+wanted-len(p.times), max(p.countIn(span), 1)); count > 0 {
		return count, 0
	}
	if !next.IsZero() {
		return 0, next.Sub(now) - lead/2 // those that are due a little later then share its reservation
	}
	return 0, time.Hour
}

// reserveLoop keeps the window supplied with permits.
func (c *consumer) reserveLoop() {
	retrier := c.newRetrier("reserve")
	timer := time.NewTimer(time.Hour)
	defer timer.Stop()
	for c.active.Err() == nil {
		c.mu.Lock()
		count, wait := c.window.permitsWanted(time.Now())
		c.mu.Unlock()
		if count == 0 {
			timer.Reset(wait)
			select {
			case <-timer.C:
			case <-c.wakeReserver:
			case <-c.active.Done():
			}
			continue
		}
		err := retrier.attemptWithTimeout(c.active, func(ctx context.Context) (err error) {
			wait, err = c.reserve(ctx, count)
			return err
		})
		if isFatal(err) {
			c.stopWithError(err)
		} else if wait > 0 {
			concur.Sleep(c.active, wait)
		}
	}
}

// reserve adds permits to the window, or returns how long to wait before asking again.
func (c *consumer) reserve(ctx context.Context, count int) (wait time.Duration, err error) {
	p, sent := c.window.permits, time.Now()
	c.mu.Lock()
	asked := p.reservation(count, sent)
	c.mu.Unlock()
	start, err := c.rateKeeper.Reserve(ctx, c.topic, c.group, asked)
	if errors.Is(err, ErrNoGroup) {
		return 0, errors.New("the broker has lost the group") // which Fetch mends, or ends Consume for
	}
	if err != nil {
		return 0, err
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	p.roundTrip += (min(now.Sub(sent), maxCheckAge) - p.roundTrip) / 4
	if start.After(asked.Latest) {
		// At a random time, so that the same consumer does not always come first.
		return min(start.Sub(asked.Latest), time.Minute) + rand.N(reserveAhead/4), nil
	}
	p.add(start, asked.Span, count)
	c.dispatch(now)
	return 0, nil
}
