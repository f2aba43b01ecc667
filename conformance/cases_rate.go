package conformance

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
)

var rateCases = needing[driver.RateKeeper]([]testCase{
	{"WholeGroup", rateOfAWholeGroup, short | timed},
	{"OnlyOneConsumerIsFree", onlyOneConsumerIsFree, timed},
	{"MoreConsumersThanPartitions", moreConsumersThanPartitions, timed},
	{"RetriesCount", retriesCount, 0},
	{"BacklogStaysInTheBroker", backlogStaysInTheBroker, 0},
	{"ReservationsNeverOverlap", reservationsNeverOverlap, short},
})

const (
	// ratePeriod is short, so that ten periods pass soon.
	ratePeriod = 250 * time.Millisecond
	// caseRate is low, so that the cases do not disturb the others that measure lateness.
	caseRate = 10
)

var limited = delay.Rate(caseRate, ratePeriod)

// callsInOrder returns the group's calls that began at or after a time. The caller holds mu.
func (g *group) callsInOrder(since time.Time) []call {
	calls := slices.Concat(slices.Collect(maps.Values(g.calls))...)
	calls = slices.DeleteFunc(calls, func(c call) bool { return c.Began.Before(since) })
	slices.SortFunc(calls, func(a, b call) int { return a.Began.Compare(b.Began) })
	return calls
}

// auditRate reports calls that exceed a rate per ratePeriod, other than during an incident. A handler reads
// the clock only once it gets a processor, so a stall bunches calls. The suite cannot see a child's
// stalls: slack is how many calls those can move. It returns the most calls in ten periods.
func (g *group) auditRate(f *findings, rate, slack int) (peak int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	calls, incidents := g.callsInOrder(time.Time{}), g.c.incidents.seenBy(g)
	isDisturbed := func(during span) bool {
		return slices.ContainsFunc(incidents, func(i incident) bool { return i.reachesGroup(g) && i.overlaps(during) })
	}
	for window, allowed := range map[time.Duration]int{ratePeriod: 2 * rate, 10 * ratePeriod: 11 * rate} {
		first := 0
		for last, c := range calls {
			for c.Began.Sub(calls[first].Began) >= window {
				first++
			}
			if isDisturbed(span{calls[first].Began, c.Began}) {
				continue
			}
			if peak = max(peak, last-first+1); last-first < allowed+slack {
				continue
			}
			from := calls[last-allowed-slack].Began
			// A stall that is shorter than pollInterval can go unseen.
			if took := c.Began.Sub(from); took+pollInterval+2*g.c.stalls.longest(from.Add(-ratePeriod), c.Began) < window {
				f.add(tooFast, c.ID, "is the last of %d calls in %v; want at most %d in %v", allowed+slack+1, took, allowed, window)
			}
		}
	}
	return peak
}

func (g *group) checkRate() {
	g.c.Helper()
	var f findings
	g.auditRate(&f, caseRate, 0)
	g.c.report(g.String(), f)
}

// checkPace publishes a backlog, and checks that the group works through ten periods' worth of it
// neither too fast nor too slowly. It cancels the rest.
func (g *group) checkPace(backlog int) {
	const measured = 12 * caseRate
	c := g.c
	c.Helper()
	c.await(c.timeline.timing)
	c.retryIfLate(func() error {
		began, target := time.Now(), g.callCount()+measured
		msgs := g.topic.publish(dueNow("in a backlog", backlog)...)
		g.expect(maybe, msgs...)
		if !c.awaitProgress(func() int { return target - g.callCount() }) {
			c.Fatalf("%s: %v has stopped short of its backlog", lost, g)
		}
		g.topic.cancel(msgs...)

		g.mu.Lock()
		calls := g.callsInOrder(began)
		g.mu.Unlock()
		calls = calls[max(0, len(calls)-10*caseRate-1):] // after any burst that the idle time allowed
		from, to := calls[0].Began, calls[len(calls)-1].Began
		_, stalled := c.stalls.measure(from, to)
		if atFullRate := time.Duration(len(calls)-1) * ratePeriod / caseRate; (to.Sub(from)-2*stalled)*8/10 > atFullRate {
			return fmt.Errorf("%s: %d calls took %v, which is under 80%% of the rate: want about %v", late, len(calls), to.Sub(from), atFullRate)
		}
		return nil
	})
	g.checkRate()
}

func rateOfAWholeGroup(c *check) {
	g := c.newTopic().group("g")
	var consumers []*consumer
	for i := range 3 {
		consumers = append(consumers, g.startOn(context.Background(), c.client(i), succeed, limited))
	}
	c.awaitJoined(consumers...)
	g.checkPace(30 * caseRate)
}

// onlyOneConsumerIsFree has two of three consumers stuck in their only handler. On a broker
// with partitions they keep their share of the backlog, so it is three times as large.
func onlyOneConsumerIsFree(c *check) {
	g, b := c.newTopic().group("g"), c.newBlocker()
	defer b.release()
	consumers := []*consumer{g.start(succeed, limited)}
	for i := range 2 {
		consumers = append(consumers, g.startOn(context.Background(), c.client(i+1), b.handle, limited, delay.Concurrency(1)))
	}
	c.awaitJoined(consumers...)
	g.checkPace(90 * caseRate)
}

// moreConsumersThanPartitions leaves some consumers with no way to reach the backlog, on a broker that has few
// partitions. No probe would reach them either.
func moreConsumersThanPartitions(c *check) {
	g := c.newTopic().group("g")
	joined := c.incidents.beginChange(g)
	ready := make([]readiness, 8)
	for i := range ready {
		g.startOn(context.Background(), c.client(i%3), succeed, limited, ready[i].option())
	}
	for i := range ready {
		ready[i].await(c, true, "at first")
	}
	time.Sleep(groupMargin)
	joined()
	g.probeSpans = append(g.probeSpans, span{time.Now(), time.Now()}) // which ends the incident
	g.checkPace(30 * caseRate)
}

func retriesCount(c *check) {
	t := c.newTopic()
	g := t.group("g")
	handler := func(_ context.Context, d delay.Delivery) error {
		switch len(g.callsOf(d.ID)) {
		case 1:
			return errRefusedByHandler
		case 2:
			return delay.Snooze(0)
		}
		return nil
	}
	c.awaitJoined(g.start(handler, limited, fixedBackoff(0)), g.startOn(context.Background(), c.client(1), handler, limited, fixedBackoff(0)))
	g.expect(attempts(1, 2, 2), t.publish(dueNow("fails, and then snoozes", 5*caseRate)...)...)
	g.await()
	g.checkRate()
}

func backlogStaysInTheBroker(c *check) {
	const backlog = 600 // which lasts for longer than a case waits
	t := c.newTopic()
	slow := t.group("slow")
	slow.expect(atMostOnce, t.publish(dueNow("in a backlog", backlog)...)...)
	slow.start(succeed, delay.Rate(2, time.Second))
	if !c.awaitProgress(func() int { return 3 - slow.callCount() }) {
		c.Fatalf("%s: %v has stopped short of its backlog", lost, slow)
	}
	t.awaitStats(func(s delay.Stats) error {
		i := slices.IndexFunc(s.Groups, func(g delay.GroupStats) bool { return g.Name == slow.name })
		if i < 0 || s.Groups[i].Due >= 0 && s.Groups[i].Due < backlog/2 {
			return fmt.Errorf("want most of %d messages still due in %v", backlog, slow)
		}
		return nil
	})
}

// reservationsNeverOverlap calls the driver, since an overlap now and then hides within the promise's margins.
func reservationsNeverOverlap(c *check) {
	const callers, each, length = 4, 10, time.Second + time.Microsecond
	keepers := twoOptionals[driver.RateKeeper](c)
	name := c.newTopicName()
	t := c.topicOn(c.client(0), name+"a.b")
	g, others := t.group("a.b"), []*group{t.group("a_b"), c.topicOn(t.client, name+"a_b").group("a.b")}
	for _, g := range c.groups {
		g.create()
	}
	from := time.Now().Add(time.Minute).Truncate(time.Microsecond)
	reserve := func(g *group, what string, r driver.Reservation, want time.Time) {
		c.Helper()
		ctx, cancel := c.call()
		defer cancel()
		got, err := keepers[0].Reserve(ctx, g.topic.name, g.name, r)
		if c.must("Reserve", err); !got.Equal(want) {
			c.Errorf("in %v, %s starts %v after the first, want %v", g, what, got.Sub(from), want.Sub(from))
		}
	}
	usual := driver.Reservation{From: from, Latest: from.Add(time.Hour), Span: length}

	starts, errs := make([]time.Time, callers*each), make([]error, callers*each)
	var running sync.WaitGroup
	for caller := range callers {
		running.Go(func() {
			ctx, cancel := c.call()
			defer cancel()
			for i := caller * each; i < (caller+1)*each; i++ {
				starts[i], errs[i] = keepers[caller%2].Reserve(ctx, t.name, g.name, usual)
			}
		})
	}
	running.Wait()
	for _, err := range errs {
		c.must("Reserve", err)
	}
	slices.SortFunc(starts, time.Time.Compare)
	end := from
	for i, start := range starts {
		if !start.Equal(end) {
			c.Fatalf("reservation %d of %v each starts %v after the first, want %v", i+1, length, start.Sub(from), end.Sub(from))
		}
		end = end.Add(length)
	}

	reserve(g, "one that would start too late", driver.Reservation{From: from, Latest: end.Add(-time.Microsecond), Span: time.Hour}, end)
	reserve(g, "one that is just in time", driver.Reservation{From: from, Latest: end, Span: length}, end)
	reserve(g, "the next", usual, end.Add(length))
	later := end.Add(time.Minute)
	reserve(g, "one after a gap", driver.Reservation{From: later, Latest: later, Span: length}, later)
	end = later.Add(length)
	reserve(g, "one for which the last is not yet stale", driver.Reservation{From: from, Latest: from, Span: length, StaleAfter: end}, end)
	reserve(g, "one for which the last is stale", driver.Reservation{From: from, Latest: from, Span: length, StaleAfter: later}, from)
	reserve(g, "the one after that", usual, from.Add(length))
	for _, other := range others {
		reserve(other, "its first reservation", usual, from)
	}
}
