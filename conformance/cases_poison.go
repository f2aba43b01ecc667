package conformance

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/limits"
)

var poisonCases = []testCase{
	{"SparesTheMessagesBesideIt", poisonSparesTheMessagesBesideIt, noSlot | killsProcesses},
	{"AmongSeveralProcesses", poisonAmongSeveralProcesses, noSlot | killsProcesses},
	{"OneKillSlowsNothing", oneKillSlowsNothing, noSlot | killsProcesses},
	{"CutConnectionsAreNoCrashes", cutConnectionsAreNoCrashes, noSlot},
	{"StartsAreKept", startsAreKept, short},
}

// crashConfig is for a child that loses its claims soon after it dies, and takes no relay with it.
func (c *check) crashConfig() Config {
	c.Helper()
	c.needs("URL", c.harness.URL != nil)
	needsOptional[driver.StartKeeper](c)
	return Config{Namespace: c.namespace, Lease: shortLease, NoRelay: c.harness.Relay != nil}
}

// poisonMessages are due at once, and kill their process once they have run for a while.
func poisonMessages(n int, after time.Duration) []delay.Message {
	return withHeaders(map[string]string{poisonHeader: "yes", slowHeader: after.String()}, dueNow("poison", n)...)
}

// innocentMessages are due at once, and outlast a poison message that starts with them.
func innocentMessages(n int) []delay.Message {
	return withHeaders(map[string]string{slowHeader: "400ms"}, dueNow("innocent", n)...)
}

// checkContained waits until the poison messages, and no others, are dead letters of the first group.
func (s *supervisor) checkContained(poisons []delay.Message) {
	c := s.c
	c.Helper()
	for _, g := range s.groups {
		defer c.incidents.beginChange(g)() // consumers come and go all the while
	}
	c.idle()
	began := time.Now()
	var f findings
	s.awaitContained(&f, s.groups[0], idsOf(poisons...))
	if err := f.err(s.groups[0].String()); err != nil {
		c.Fatalf("%v", err)
	}
	c.Logf("%d poison messages took %d deaths and %v", len(poisons), s.deaths.Load(), time.Since(began).Round(time.Second))
	s.groups[0].awaitDead(poisons...)
	for _, g := range s.groups[1:] {
		g.awaitDead()
	}
	for _, g := range s.groups {
		g.await()
	}
}

func poisonSparesTheMessagesBesideIt(c *check) {
	config := c.crashConfig()
	t := c.newTopic()
	g, neighbour, healthy := t.group("g"), c.newTopic().group("g"), t.group("healthy")
	s := c.newSupervisor(config, 1, g, neighbour)
	consumers := s.start()
	c.awaitJoined(append(consumers, healthy.start(succeed))...)

	poisons, beside := poisonMessages(c.size(1, 2), 200*time.Millisecond), innocentMessages(5)
	neighbour.expect(atLeastOnce, neighbour.topic.publish(innocentMessages(4)...)...)
	healthy.expect(once, t.publish(slices.Concat(beside, poisons)...)...)
	g.expect(atLeastOnce, beside...)
	s.checkContained(poisons)
	healthy.awaitDead()

	// Once the bug is mended, a redrive is not held to account for the old deaths.
	consumers[0].stop()
	g.startChild(config, task{MaxCrashes: 1})
	g.redrive(idsOf(poisons...)...)
	g.expect(atLeastOnce, poisons...)
}

// poisonAmongSeveralProcesses has the message go from one process to another, and kill each as soon as it starts.
func poisonAmongSeveralProcesses(c *check) {
	config := c.crashConfig()
	t := c.newTopic()
	g := t.group("g")
	const byDefault = 0
	s := c.newSupervisor(config, c.size(2, byDefault), g)
	c.awaitJoined(slices.Concat(s.start(), s.start())...)

	poisons, beside := poisonMessages(1, 0), slices.Concat(innocentMessages(4), dueNow("quick", 40))
	t.publish(slices.Concat(beside[:20], poisons, beside[20:])...)
	g.expect(atLeastOnce, beside...)
	s.checkContained(poisons)
}

// awaitHanging waits until the child has at least n handlers running at once.
func (child *consumerChild) awaitHanging(n int64, when string) {
	c := child.group.c
	c.Helper()
	c.eventually(pollInterval, func() error {
		c.checkConsumers()
		if running := child.hanging.Load(); running < n {
			return fmt.Errorf("%s, a consumer runs %d handlers at once, want %d", when, running, n)
		}
		return nil
	})
}

// startHanging starts a child, and leaves it with n handlers that hang.
func (g *group) startHanging(config Config, n int64) *consumerChild {
	g.c.Helper()
	child := g.startChild(config, task{HangAfter: 1, MaxCrashes: 1})
	g.c.awaitJoined(child.consumer)
	g.expect(atLeastOnce, g.topic.publish(dueNow("hangs", int(n)+1)...)...)
	child.awaitHanging(n, "at first")
	return child
}

// oneKillSlowsNothing has a clean stop before and after the kill, as in two deploys. Neither is a death.
func oneKillSlowsNothing(c *check) {
	config := c.crashConfig()
	config.Lease = 0 // a short one can lapse in a stall, and the kill would then be the second loss of its claims
	g := c.newTopic().group("g")
	defer c.incidents.beginChange(g)()
	hanging := int64(10)
	first := g.startHanging(config, hanging)
	next := func(when string) *consumerChild {
		child := g.startChild(config, task{HangAfter: 1, MaxCrashes: 1})
		hanging-- // it handles one message first
		child.awaitHanging(hanging, when)
		return child
	}
	c.idle()
	first.stop()
	c.kill(next("after a clean stop").process)
	next("after a clean stop and one kill").stop()
	next("after one kill between clean stops").stop()
	g.startChild(config, task{MaxCrashes: 1})
	g.await()
	g.awaitDead()
}

// cutConnectionsAreNoCrashes has a process lose its claims again and again while their handlers run.
func cutConnectionsAreNoCrashes(c *check) {
	config := c.crashConfig()
	outages := c.awaitOutages(c.timeline.kill, c.timeline.cut, c.timeline.stopOrCut)
	g := c.newTopic().group("g")
	defer c.incidents.beginChange(g)()
	child := g.startHanging(config, 8)
	for _, o := range outages {
		c.joinOutage(o, func() {}, func() { time.Sleep(shortLease + time.Second/2) })
		c.awaitJoined(child.consumer)
		g.awaitDead()
		child.awaitHanging(8, "after an outage ("+o.name+")")
	}
	c.await(c.timeline.outagesEnd)
	child.stop()
	g.startChild(config, task{MaxCrashes: 1})
	g.await()
	g.awaitDead()
}

// startsAreKept calls the driver, since a wrong entry shows only in rare orders of deaths.
func startsAreKept(c *check) {
	keepers := twoOptionals[driver.StartKeeper](c)
	name := c.newTopicName()
	t := c.topicOn(c.client(0), name+"a.b")
	g, others := t.group("a.b"), []*group{t.group("a_b"), c.topicOn(t.client, name+"a_b").group("a.b")}
	for _, g := range c.groups {
		g.create()
	}
	save := func(keeper int, consumer string, entry []byte) {
		c.Helper()
		c.mustEventually("SaveStarts", func(ctx context.Context) error {
			return keepers[keeper].SaveStarts(ctx, t.name, g.name, consumer, entry)
		})
	}
	expect := func(g *group, when string, want map[string][]byte) {
		c.Helper()
		for _, keeper := range keepers {
			var got map[string][]byte
			c.mustEventually("LoadStarts", func(ctx context.Context) (err error) {
				got, err = keeper.LoadStarts(ctx, g.topic.name, g.name)
				return err
			})
			if !maps.EqualFunc(got, want, bytes.Equal) {
				c.Errorf("%s, %v has the entries %.20q, want %.20q", when, g, got, want)
			}
		}
	}

	largest, longest := make([]byte, 8<<10), strings.Repeat("c", limits.NameLength)
	rand.Read(largest)
	expect(g, "at first", nil)
	save(0, "a.b", []byte("replaced"))
	save(0, "a_b", []byte("deleted"))
	save(1, longest, largest)
	expect(g, "after three saves", map[string][]byte{"a.b": []byte("replaced"), "a_b": []byte("deleted"), longest: largest})
	save(0, "a.b", []byte{0})
	save(1, "a_b", nil)
	save(1, "unknown", nil)
	expect(g, "after a replacement and a deletion", map[string][]byte{"a.b": {0}, longest: largest})
	for _, other := range others {
		expect(other, "after saves in another group", nil)
	}
	g.delete()
	g.create()
	expect(g, "after DeleteGroup", nil)
}
