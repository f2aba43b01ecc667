package conformance

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/limits"
)

var isolationCases = []testCase{
	{"Namespaces", isolatedNamespaces, noSlot},
	{"Topics", isolatedTopics, short | noSlot},
	{"Groups", isolatedGroups, noSlot},
	{"Timers", isolatedTimers, noSlot},
	{"Pauses", isolatedPauses, noSlot},
}

// checkIsolated publishes equal IDs on every topic, each with a body of its own, and
// cancels a different one on each. Each topic has one of the groups.
func checkIsolated(c *check, want deliveryCount, groups []*group) {
	c.Helper()
	var topics []*topic
	var consumers []*consumer
	for _, g := range groups {
		topics, consumers = append(topics, g.topic), append(consumers, g.start(succeed))
	}
	c.awaitJoined(consumers...)

	c.beforeDue(namedMargin, func(due time.Time) {
		unnamed := idsOf(series("", len(groups), due, 0)...)
		for i, g := range groups {
			var kept, cancelled []delay.Message
			for j, id := range unnamed {
				body := fmt.Appendf(nil, "for topic %d of %d", i+1, len(groups))
				pair := []delay.Message{{ID: id, Body: body}, delay.Named(fmt.Sprint(j), due, body)}
				if i == j {
					cancelled = pair
				} else {
					kept = append(kept, pair...)
				}
			}
			g.expect(want, g.topic.publish(kept...)...)
			g.topic.cancel(g.topic.publish(cancelled...)...)
		}
	}, topics...)
}

func isolatedNamespaces(c *check) {
	name := c.newTopicName()
	var groups []*group
	for _, namespace := range []string{c.mainNamespace, c.timedNamespace, c.crashNamespace} {
		groups = append(groups, c.topicOn(c.clientWith(Config{Namespace: namespace}, 0), name).group("g"))
	}
	c.namespace = c.crashNamespace // whose relays other cases kill
	checkIsolated(c, atLeastOnce, groups)
}

func isolatedTopics(c *check) {
	long := strings.Repeat("L", limits.NameLength-1)
	names := [][2]string{
		{"a.b", "c"}, {"a_b", "c"}, {"A.b", "c"},
		{"a", "b.c"}, // joined with a dot, the same as the first
		{"..", ".."}, {long + ".", long + "."}, {long + "_", long + "."},
	}
	if c.short {
		names = names[:3]
	}
	var groups []*group
	for _, name := range names {
		groups = append(groups, c.topicOn(c.client(0), name[0]).group(name[1]))
	}
	checkIsolated(c, once, groups)
}

func isolatedGroups(c *check) {
	t := c.newTopic()
	var groups []*group
	var consumers []*consumer
	for _, name := range []string{"a.b", "a_b", "A.b"} {
		g := t.group(name)
		groups = append(groups, g)
		consumers = append(consumers, g.start(func(_ context.Context, d delay.Delivery) error {
			if string(d.Body) == name && len(g.callsOf(d.ID)) <= 2 {
				return errRefusedByHandler
			}
			return nil
		}, delay.MaxAttempts(2), fixedBackoff(0)))
	}
	c.awaitJoined(consumers...)

	// Each message fails in the group that it names, and is redriven there.
	msgs := make([]delay.Message, len(groups))
	for i, g := range groups {
		msgs[i] = delay.After(0, []byte(g.name))
	}
	t.publish(msgs...)
	for i, g := range groups {
		g.expect(once, msgs...)
		g.expect(attempts(1, 2), msgs[i])
		g.await()
	}
	for i, g := range groups {
		g.awaitDead(msgs[i])
		if n := g.redrive(idsOf(msgs...)...); n != 1 {
			c.Errorf("in %v, Redrive found %d dead letters, want 1", g, n)
		}
		g.expect(attempts(1, 2, 1), msgs[i])
	}
}

// alikeGroups returns running groups whose names differ as little as possible: in their namespace, their
// topic or, if sameTopic is set, also in their own name alone. The first is the one that the others resemble.
func alikeGroups(c *check, sameTopic bool) []*group {
	c.Helper()
	name := c.newTopicName()
	groups := []*group{c.topicOn(c.client(0), name+"a.b").group("a.b")}
	for _, alike := range []string{"a_b", "A.b"} {
		groups = append(groups, c.topicOn(c.client(0), name+alike).group("a.b"))
		if sameTopic {
			groups = append(groups, groups[0].topic.group(alike))
		}
	}
	for _, namespace := range []string{c.timedNamespace, c.crashNamespace} {
		groups = append(groups, c.topicOn(c.clientWith(Config{Namespace: namespace}, 0), name+"a.b").group("a.b"))
	}
	c.namespace = c.crashNamespace // whose relays other cases kill
	consumers := make([]*consumer, len(groups))
	for i, g := range groups {
		consumers[i] = g.start(succeed)
	}
	c.awaitJoined(consumers...)
	return groups
}

// isolatedTimers sets the same timers on every topic, and then cancels a different one on each.
func isolatedTimers(c *check) {
	needsOptional[driver.TimerKeeper](c)
	groups := alikeGroups(c, false)
	var topics []*topic
	for _, g := range groups {
		topics = append(topics, g.topic)
	}
	c.beforeDue(cancelMargin, func(due time.Time) {
		for i, g := range groups {
			set := g.topic.publish(timers("timer", len(groups), due, fmt.Sprint("topic ", i+1))...)
			g.expect(atLeastOnce, slices.Delete(slices.Clone(set), i, i+1)...)
			g.topic.cancelTimers(set[i].Timer)
		}
	}, topics...)
}

func isolatedPauses(c *check) {
	needsOptional[driver.Pauser](c)
	groups := alikeGroups(c, true)
	paused, others := groups[0], groups[1:]
	paused.pause()
	time.Sleep(pauseMargin)
	publish := func(label string) {
		msgs := map[*topic][]delay.Message{}
		for _, g := range groups {
			if msgs[g.topic] == nil {
				msgs[g.topic] = g.topic.publish(dueNow(label, 5)...)
			}
			g.expect(atLeastOnce, msgs[g.topic]...)
		}
		for _, g := range others {
			g.await()
		}
	}
	publish("beside a paused group")
	for _, g := range others {
		g.resume()
	}
	publish("after the others were resumed")
	time.Sleep(extraListenTime)
	paused.resume()
}
