package conformance

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
)

var groupsCases = []testCase{
	{"ConsumersShareAndGroupsEachGetAll", consumersShareAndGroupsEachGetAll, 0},
	{"StoppedGroupMissesNothing", stoppedGroupMissesNothing, short},
	{"FirstGroupGetsWhatWasKept", firstGroupGetsWhatWasKept, noSlot},
	{"LaterGroupGetsWhatStillWaits", laterGroupGetsWhatStillWaits, 0},
	{"DeleteGroupEndsItsSpan", deleteGroupEndsItsSpan, noSlot},
	{"DeletingTheLastGroupKeepsMessagesAgain", deletingTheLastGroupKeepsMessagesAgain, noSlot},
	{"DeletedGroupsRetriesEndWithIt", deletedGroupsRetriesEndWithIt, noSlot},
	{"JoinerGetsAFairShare", joinerGetsAFairShare, noSlot},
	{"DefaultGroup", defaultGroup, 0},
	{"CreateGroup", createGroup, short | noSlot},
	{"OnReady", onReady, 0},
}

var noDuplicatesCases = []testCase{
	{"DelayLongerThanALease", delayLongerThanALease, noSlot},
	{"HandlerSlowerThanALease", handlerSlowerThanALease, noSlot},
	{"CleanRestart", cleanRestart, short | noSlot},
	{"SeveralProcesses", severalProcesses, noSlot},
	{"PartlyFailedBatch", partlyFailedBatch, noSlot},
	{"Quota", quota, noSlot},
}

func working(d time.Duration) delay.Handler {
	return func(context.Context, delay.Delivery) error {
		time.Sleep(d)
		return nil
	}
}

func consumersShareAndGroupsEachGetAll(c *check) {
	t := c.newTopic()
	shared, single := t.group("shared"), t.group("single")
	sharers := []*consumer{
		shared.start(working(50*time.Millisecond), delay.Concurrency(4)),
		shared.startOn(context.Background(), c.client(1), working(50*time.Millisecond), delay.Concurrency(4)),
	}
	c.awaitJoined(append(sharers, single.start(succeed))...)

	msgs := t.publish(dueNow("shared", 200)...)
	shared.expect(once, msgs...)
	single.expect(once, msgs...)
	shared.await()
	for i, con := range sharers {
		if con.handled.Load() == 0 {
			c.Errorf("consumer %d of 2 got none of %d messages", i+1, len(msgs))
		}
	}
}

func stoppedGroupMissesNothing(c *check) {
	t := c.newTopic()
	running, stopped := t.group("running"), t.group("stopped")
	second := stopped.start(succeed)
	c.awaitJoined(running.start(succeed), second)
	second.stop()

	msgs := t.publish(mixedDelays("while stopped", 50)...)
	running.expect(once, msgs...)
	running.await()
	stopped.expect(once, msgs...)
	stopped.startOn(context.Background(), c.client(1), succeed)
}

func firstGroupGetsWhatWasKept(c *check) {
	t := c.newTopic()
	first, later := t.group("first"), t.group("later")
	first.expect(once, t.publish(mixedDelays("before any group", 50)...)...)
	sleepUntil(c.lastDue)
	first.start(succeed)
	first.await()

	history := t.publish(dueNow("before the later group", 20)...)
	first.expect(once, history...)
	first.await()
	time.Sleep(groupMargin)
	later.join(succeed)
	msgs := t.publish(dueNow("for both", 20)...)
	first.expect(once, msgs...)
	later.expect(once, msgs...)
}

func laterGroupGetsWhatStillWaits(c *check) {
	t := c.newTopic()
	first := t.group("first")
	first.join(succeed)
	// The clock starts when Consume is called, but a busy broker may be slow to answer it.
	var joined int
	c.beforeDue(groupMargin, func(due time.Time) {
		msgs := t.publish(series("published before the group", 20, due, 0)...)
		joined++
		t.group(fmt.Sprint("later", joined)).join(succeed)
		for _, g := range c.groups {
			g.expect(once, msgs...)
		}
	}, t)
}

func deleteGroupEndsItsSpan(c *check) {
	t := c.newTopic()
	staying, deleted := t.group("staying"), t.group("deleted")
	toDelete := deleted.start(deleted.deadLetterOnce)
	c.awaitJoined(staying.start(succeed), toDelete)
	dead := t.publish(dueNow("a dead letter", 1)...)
	deleted.expect(once, dead...)
	deleted.awaitDead(dead...)
	toDelete.stop()

	backlog := t.publish(dueNow("in the backlog", 20)...)
	staying.expect(once, slices.Concat(dead, backlog)...)
	staying.await()
	deleted.delete()
	staying.expect(once, t.publish(dueNow("while the group was gone", 20)...)...)
	staying.await()
	t.awaitStats(func(s delay.Stats) error { return hasGroups(s, staying.name) })
	deleted.checkAbsent()
	time.Sleep(groupMargin)

	deleted.join(succeed)
	deleted.awaitDead()
	msgs := t.publish(dueNow("for both", 20)...)
	staying.expect(once, msgs...)
	deleted.expect(once, msgs...)
}

func deletingTheLastGroupKeepsMessagesAgain(c *check) {
	t := c.newTopic()
	old, next := t.group("old"), t.group("next")
	old.expect(once, t.publish(dueNow("handled by the old group", 20)...)...)
	con := old.start(succeed)
	old.await()
	con.stop()
	t.publish(dueNow("in the old group's backlog", 20)...)
	waiting := t.publish(series("waiting at the deletion", 20, time.Now().Add(2*groupMargin+time.Second), 0)...)
	time.Sleep(groupMargin)
	old.delete()
	if time.Until(waiting[0].ID.Due()) < groupMargin {
		t.excuse(idsOf(waiting...))
	}

	next.expect(once, waiting...)
	next.expect(once, t.publish(series("while there was no group", 20, time.Now().Add(groupMargin), 0)...)...)
	sleepUntil(c.lastDue.Add(time.Second / 2))
	next.start(succeed)
}

// deletedGroupsRetriesEndWithIt has a retry come due once there is a new group of the same name.
func deletedGroupsRetriesEndWithIt(c *check) {
	const wait = 2*groupMargin + time.Second
	t := c.newTopic()
	g := t.group("g")
	con := g.join(failFirst, fixedBackoff(wait))
	g.expect(once, t.publish(dueNow("failed in the deleted group", 5)...)...)
	g.await()
	retried := time.Now().Add(wait)
	con.stop()
	time.Sleep(groupMargin)
	g.delete()
	g.join(succeed)
	c.idle()
	sleepUntil(retried)
}

// joinerGetsAFairShare keeps the jobs slow until the joiner has its share, so the
// time that it takes to join does not count against it.
func joinerGetsAFairShare(c *check) {
	const jobs, fair = 128, 128 / 5
	t := c.newTopic()
	g := t.group("g")
	joined := make(chan struct{})
	slow := func(ctx context.Context, _ delay.Delivery) error {
		select {
		case <-joined:
			time.Sleep(200 * time.Millisecond)
		case <-c.ctx.Done():
		case <-ctx.Done():
		}
		return ctx.Err()
	}
	first := g.join(slow, delay.Concurrency(4))
	msgs := t.publish(dueNow("slow job", jobs)...)
	g.expect(once, msgs...)
	started := func(con *consumer) func() error {
		return func() error {
			if con.handled.Load() == 0 {
				return fmt.Errorf("a consumer with free slots has none of %d waiting jobs", jobs)
			}
			return nil
		}
	}
	c.eventually(pollInterval, started(first))
	second := g.startOn(context.Background(), c.client(1), slow, delay.Concurrency(4))
	c.eventually(pollInterval, started(second))
	for _, m := range msgs {
		if len(g.callsOf(m.ID)) > 0 { // it is being handled as the second consumer joins
			g.expect(deliveryCount{least: 1, most: 2}, m)
		}
	}
	close(joined)
	g.await()
	if a, b := first.handled.Load(), second.handled.Load(); min(a, b) < fair {
		c.Errorf("two equal consumers got %d and %d of %d slow jobs", a, b, jobs)
	}
}

func defaultGroup(c *check) {
	t := c.newTopic()
	g := t.group("default")
	g.expect(once, t.publish(dueNow("no group named", 5)...)...)
	g.startOn(context.Background(), withoutOptions{t.client}, succeed)
}

func createGroup(c *check) {
	needsOptional[driver.GroupCreator](c)
	t := c.newTopic()
	first, second := t.group("first"), t.via(c.client(1)).group("second")
	first.expect(once, t.publish(dueNow("kept for the first group", 10)...)...)
	first.createEmpty()
	time.Sleep(groupMargin)
	second.createEmpty()
	t.awaitStats(func(s delay.Stats) error { return hasGroups(s, first.name, second.name) })
	second.awaitDead()

	msgs := t.publish(series("with no consumer yet", 20, time.Now().Add(groupMargin), 0)...)
	first.expect(once, msgs...)
	second.expect(once, msgs...)
	first.start(succeed)
	first.await()
	c.idle()
	time.Sleep(groupMargin) // after which a group that began only now would not get them
	first.createEmpty()
	second.createEmpty()
	second.start(succeed)
}

type withoutOptions struct{ client }

func (w withoutOptions) Consume(ctx context.Context, topic string, h delay.Handler, _ ...delay.ConsumeOption) error {
	return w.client.Consume(ctx, topic, h)
}

// joinWithShortLeases starts consumers on clients of their own.
func (g *group) joinWithShortLeases(n int, h delay.Handler) {
	g.c.Helper()
	consumers := make([]*consumer, n)
	for i := range consumers {
		client := g.c.clientWith(Config{Namespace: g.c.namespace, Lease: shortLease}, i)
		consumers[i] = g.startOn(context.Background(), client, h)
	}
	g.c.awaitJoined(consumers...)
}

// expectOnceUnlessFrozen expects messages once, unless the machine has frozen for so
// long that a healthy consumer could lose a short lease. It reports whether it has.
func (g *group) expectOnceUnlessFrozen(since time.Time, msgs []delay.Message) bool {
	g.expect(once, msgs...)
	stall := g.c.stalls.longest(since, time.Now())
	if stall < shortLease/4 {
		return false
	}
	g.c.Logf("the machine froze for %v, so a message may come twice", stall)
	g.expect(deliveryCount{least: 1, most: 2}, msgs...)
	return true
}

func delayLongerThanALease(c *check) {
	t := c.newTopic()
	g := t.group("g")
	g.joinWithShortLeases(3, succeed)
	c.await(c.timeline.timing)
	due := time.Now().Add(time.Duration(c.size(5, 15)) * time.Second)
	msgs := t.publish(series("outlasts leases", 20, due, 0)...)
	g.expect(once, msgs...)
	g.await()
	time.Sleep(extraListenTime)
	g.expectOnceUnlessFrozen(due.Add(-shortLease), msgs)
}

func handlerSlowerThanALease(c *check) {
	t := c.newTopic()
	g := t.group("g")
	ended := make(chan error, 100)
	g.joinWithShortLeases(2, func(ctx context.Context, d delay.Delivery) error {
		select {
		case <-time.After(time.Until(d.ID.Due().Add(3*shortLease + time.Second/2))):
		case <-ctx.Done():
		}
		offer(ended, context.Cause(ctx))
		return nil
	})
	c.await(c.timeline.timing)
	began := time.Now()
	msgs := t.publish(dueNow("slow", 4)...)
	g.expect(once, msgs...)
	g.await()
	var cause error
	for range g.callCount() {
		cause = cmp.Or(cause, receive(c, "a handler to end", ended))
	}
	if frozen := g.expectOnceUnlessFrozen(began, msgs); cause != nil && !frozen {
		c.Errorf("a slow handler's context ended: %v", cause)
	}
}

func cleanRestart(c *check) {
	n := c.size(600, 10_000)
	t := c.newTopic()
	g := t.group("g")
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	var handled atomic.Int64
	client := c.ownClient(Config{})
	first := g.startOn(ctx, client, func(context.Context, delay.Delivery) error {
		if handled.Add(1) == int64(n*3/10) {
			stop()
		}
		return nil
	})
	c.awaitJoined(first)

	c.runBulk(func() {
		// Some that are due later go first, so that the stop finds settled ones behind held ones.
		g.expect(once, t.publish(series("held at the stop", n/10, time.Now().Add(time.Second), time.Millisecond)...)...)
		g.expect(once, t.publish(dueNow("around a restart", n-n/10)...)...)
		receive(c, "Consume to return", first.done)
		c.must("Close", client.Close())
	})
	g.start(succeed)
}

func severalProcesses(c *check) {
	c.needs("URL", c.harness.URL != nil)
	t := c.newTopic()
	g := t.group("g")
	config := Config{Namespace: c.namespace}
	c.awaitJoined(g.startChild(config, task{}).consumer, g.startChild(config, task{}).consumer)
	publishers := []*publisher{t.startPublisherChild(config), t.startPublisherChild(config)}
	for _, p := range publishers {
		p.awaitAcknowledged(150)
	}
	for _, p := range publishers {
		c.must("the publisher", p.stop())
		p.expectIn(g, once, atMostOnce)
	}
}
