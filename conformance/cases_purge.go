package conformance

import (
	"context"
	"slices"
	"time"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
)

var purgeCases = needing[driver.Purger]([]testCase{
	{"EveryState", purgeEveryState, short | noSlot},
	{"WhatConsumersHold", purgeWhatConsumersHold, 0},
	{"CreatesNothing", purgeCreatesNothing, 0},
})

// purge returns the time at which Purge returned.
func (t *topic) purge() time.Time {
	t.c.Helper()
	ctx, cancel := t.c.call()
	defer cancel()
	t.c.must("Purge", t.client.Purge(ctx, t.name))
	return time.Now()
}

func purgeEveryState(c *check) {
	s := stageEveryState(c)
	var waited []delay.Message
	for _, p := range s.waiting[s.grouped] {
		if p.Group == "" {
			waited = append(waited, p.Message)
		}
	}
	neighbour := c.topicOn(c.client(0), s.grouped.name+".b")
	neighbour.publish(waited...)
	s.addWaiting(s.grouped, series("over a batch", overABatch, time.Now().Add(time.Hour), time.Millisecond)...)

	// Names that were purged can be used again at once.
	again := slices.DeleteFunc(slices.Clone(waited), func(m delay.Message) bool { return !driver.ID(m.ID).Named() })
	again = append(again, delay.Timer("far", time.Now().Add(30*day), []byte("set again")), delay.After(time.Hour, []byte("after the purge")))
	for _, t := range s.topics() {
		t.via(c.client(1)).purge()
		s.due[t], s.waiting[t] = t.publish(series("due after the purge", 5, time.Now().Add(-time.Second), 0)...), nil
		s.addWaiting(t, again...)
	}
	s.overdue, s.dead = nil, nil

	for _, t := range s.topics() {
		t.checkListed("after Purge", delay.Filter{}, s.waiting[t]...)
	}
	neighbour.checkListed("after another topic's Purge", delay.Filter{}, notYetDue(waited...)...)
	s.grouped.awaitReport("after Purge", s.groupsProblem)
	s.stopped.awaitDead()
	s.paused.awaitDead()
	c.idle()
	s.consume()
}

// purgeWhatConsumersHold has one group's handlers running, with a backlog behind them, and another's keeping up.
func purgeWhatConsumersHold(c *check) {
	t := c.newTopic()
	busy, free, b := t.group("busy"), t.group("free"), c.newBlocker()
	c.awaitJoined(free.start(succeed), busy.start(func(ctx context.Context, d delay.Delivery) error {
		if d.Key == "" {
			return nil
		}
		_ = b.handle(ctx, d)
		if d.Key == "dies" { // neither may bring the message back
			return delay.Permanent(errRefusedByHandler)
		}
		return errRefusedByHandler
	}, delay.Concurrency(2), fixedBackoff(0)))
	running := dueNow("running", 2)
	running[0].Key, running[1].Key = "dies", "fails"
	t.publish(running...)
	for range running {
		receive(c, "the handlers", b.started)
	}
	busy.expect(once, running...)
	free.expect(once, running...)
	free.await()

	around := t.publish(series("due around the purge", 100, time.Now(), 60*time.Millisecond)...)
	free.expect(atMostOnce, around...)
	returned := t.via(c.client(1)).purge()
	spared := t.publish(mixedDelays("after the purge", 20)...)
	busy.expect(once, spared...)
	free.expect(once, spared...)
	time.Sleep(cancelMargin + time.Second/2)
	b.release()
	if err := receive(c, "a handler to end", b.ended); err != nil {
		c.Errorf("Purge ended a running handler's context: %v", err)
	}

	c.verify()
	busy.awaitDead()
	var f findings
	free.checkCancelled(&f, returned, around...)
	c.report(free.String(), f)
}

func purgeCreatesNothing(c *check) {
	needsOptional[driver.Lister](c)
	t := c.newTopic()
	t.purge()
	t.checkExists("after Purge", false)
	t.checkListed("after Purge and Publish", delay.Filter{}, notYetDue(t.publish(delay.After(time.Hour, nil))...)...)
}
