package conformance

import (
	"bytes"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/anydelay/anydelay/delay"
)

// deliveryCount says how often a message should reach a group.
type deliveryCount struct {
	// If most is withCause, any repeat is allowed that an incident explains.
	least, most int
	// attempts, if set, is the Attempt of each call.
	attempts []int
}

const withCause = math.MaxInt

var (
	once        = attempts(1)
	atMostOnce  = deliveryCount{least: 0, most: 1}
	atLeastOnce = deliveryCount{least: 1, most: withCause}
	maybe       = deliveryCount{least: 0, most: withCause}
)

func attempts(each ...int) deliveryCount { return deliveryCount{len(each), len(each), each} }

// orMoreIf allows repeats after a failed call, which is no incident.
func (d deliveryCount) orMoreIf(failed bool) deliveryCount {
	if failed {
		return deliveryCount{least: d.least, most: withCause - 1}
	}
	return d
}

type expectation struct {
	deliveryCount
	message delay.Message
}

// expect says what the group should have been given by the end of the case.
// Whatever it is given beyond that is wrong.
func (g *group) expect(t deliveryCount, msgs ...delay.Message) {
	for _, m := range msgs {
		g.wanted[m.ID] = expectation{t, m}
	}
}

// await waits until the group has been given what it expects so far.
func (g *group) await() {
	g.c.Helper()
	if !g.wait() {
		g.c.Fatalf("%v", g.audit())
	}
}

func (g *group) wait() (complete bool) {
	g.c.Helper()
	pending := slices.Collect(maps.Keys(g.wanted))
	return g.c.awaitProgress(func() int {
		g.mu.Lock()
		defer g.mu.Unlock()
		pending = slices.DeleteFunc(pending, func(id delay.ID) bool {
			return len(g.calls[id]) >= g.wanted[id].least || g.topic.excused[id]
		})
		return len(pending)
	})
}

// awaitProgress waits for a number to reach zero, for as long as it keeps falling.
func (c *check) awaitProgress(remaining func() int) bool {
	c.Helper()
	fewest, progressed := math.MaxInt, time.Now()
	for n := remaining(); n > 0; n = remaining() {
		if n < fewest {
			fewest, progressed = n, time.Now()
		}
		if time.Since(progressed) > waitTimeout {
			return false
		}
		c.checkConsumers()
		time.Sleep(pollInterval + time.Since(progressed)/50 + time.Duration(n)*10*time.Microsecond)
	}
	return true
}

// verify ends every case: it waits for what should come, listens for what should
// not, and reports each message that broke the contract.
func (c *check) verify() {
	c.Helper()
	if len(c.groups) == 0 {
		return
	}
	for _, g := range c.groups {
		if !g.wait() {
			break
		}
	}
	c.idle()
	sleepUntil(c.lastDue)
	time.Sleep(extraListenTime)
	for _, g := range c.groups {
		if err := g.audit(); err != nil {
			c.Errorf("%v", err)
		}
	}
	c.groups = nil
}

func (g *group) audit() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	var f findings
	for id, want := range g.wanted {
		if n := len(g.calls[id]); n < want.least && !g.topic.excused[id] {
			f.add(lost, id, "%.40q came %d times, want %d", want.message.Body, n, want.least)
		}
	}
	repeats := g.duplicateChecker()
	for id, calls := range g.calls {
		g.auditEach(&f, calls)
		want, wanted := g.wanted[id]
		// A named message that was published too late may come once for each call.
		if p := g.topic.published[id]; g.topic.excused[id] && len(p.calls) == 1 || !g.topic.excused[id] && want.most == withCause {
			if _, permitted := repeats.evaluate(p, calls); !permitted {
				f.add(duplicated, id, "%.40q came as %s, and no fault explains that", calls[0].Body, describe(calls))
			}
		}
		switch {
		case g.topic.excused[id]:
		case !wanted:
			f.add(unwanted, id, "%.40q came at %s", calls[0].Body, clock(calls[0].Began))
		default:
			want.audit(&f, calls)
		}
	}
	return f.err(g.String())
}

// auditEach checks what must hold for every call: it is not early nor in a pause, and names this topic and group.
func (g *group) auditEach(f *findings, calls []call) {
	for _, c := range calls {
		if due := c.ID.Due(); c.Began.Before(due) {
			f.add(early, c.ID, "%.40q by %v", c.Body, due.Sub(c.Began))
		} else if c.Began.Before(c.At) {
			f.add(early, c.ID, "%.40q began %v before its Delivery.At", c.Body, c.At.Sub(c.Began))
		}
		g.auditPauses(f, c)
		if c.Topic != g.topic.name || c.Group != g.name {
			f.add(altered, c.ID, "says that it is for group %q of topic %q", c.Group, c.Topic)
		}
	}
}

func (want expectation) audit(f *findings, calls []call) {
	id := want.message.ID
	got := make([]int, len(calls))
	for i, c := range calls {
		got[i] = c.Attempt
		if diff := difference(c.Message, want.message); diff != "" {
			f.add(altered, id, "%s", diff)
		}
	}
	switch {
	case len(calls) > want.most:
		f.add(duplicated, id, "%.40q came as %s; want at most %d", want.message.Body, describe(calls), want.most)
	case len(got) == len(want.attempts) && !slices.Equal(got, want.attempts):
		f.add(miscounted, id, "%.40q came as attempts %v, want %v", want.message.Body, got, want.attempts)
	}
}

// difference describes how a message differs from the one that was published.
func difference(got, want delay.Message) string {
	switch {
	case !bytes.Equal(got.Body, want.Body):
		return fmt.Sprintf("has the body %.40q (%d bytes), want %.40q (%d bytes)", got.Body, len(got.Body), want.Body, len(want.Body))
	case got.Key != want.Key:
		return fmt.Sprintf("has the key %.40q, want %.40q", got.Key, want.Key)
	case got.Timer != want.Timer:
		return fmt.Sprintf("has the timer %.40q, want %.40q", got.Timer, want.Timer)
	case !maps.Equal(got.Headers, want.Headers):
		return fmt.Sprintf("has the headers %.40q, want %.40q", got.Headers, want.Headers)
	}
	return ""
}

func describe(calls []call) string {
	each := make([]string, len(calls))
	for i, c := range calls {
		each[i] = fmt.Sprintf("attempt %d at %s", c.Attempt, clock(c.Began))
	}
	return strings.Join(each, ", ")
}

func clock(t time.Time) string { return t.Format("15:04:05.000") }
