package conformance

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
)

var pauseCases = needing[driver.Pauser]([]testCase{
	{"PresentConsumers", pausePresentConsumers, short},
	{"FetchedMessagesWait", fetchedMessagesWait, 0},
	{"LaterConsumers", pauseLaterConsumers, 0},
	{"RetriesAndRedrivesWait", retriesAndRedrivesWait, 0},
	{"EndsWithItsGroup", pauseEndsWithItsGroup, noSlot},
	{"SurvivesAnOutage", pauseSurvivesAnOutage, noSlot},
})

func (g *group) isPaused() bool { return len(g.pauses) > 0 && g.pauses[len(g.pauses)-1].to.IsZero() }

// pause calls Pause. From then until resume, every audit reports the calls that the pause forbids.
func (g *group) pause() {
	g.c.Helper()
	ctx, cancel := g.c.call()
	defer cancel()
	g.c.must("Pause", g.topic.client.Pause(ctx, g.topic.name, g.name))
	if !g.isPaused() {
		g.pauses = append(g.pauses, span{from: time.Now()})
	}
}

func (g *group) endPause() {
	if g.isPaused() {
		g.pauses[len(g.pauses)-1].to = time.Now()
	}
}

func (g *group) resume() {
	g.c.Helper()
	g.endPause()
	ctx, cancel := g.c.call()
	defer cancel()
	g.c.must("Resume", g.topic.client.Resume(ctx, g.topic.name, g.name))
}

func (g *group) auditPauses(f *findings, c call) {
	for _, p := range g.pauses {
		into := c.Began.Sub(p.from)
		if into > pauseMargin && (p.to.IsZero() || c.Began.Before(p.to)) && into > pauseMargin+g.c.stalls.longest(p.from, c.Began) {
			f.add(unwanted, c.ID, "%.40q began %v after Pause returned", c.Body, into)
		}
	}
}

func pausePresentConsumers(c *check) {
	t := c.newTopic()
	paused, other := t.via(c.client(2)).group("paused"), t.group("other")
	c.awaitJoined(
		paused.startOn(context.Background(), c.client(0), succeed, delay.MaxAttempts(1)),
		paused.startOn(context.Background(), c.client(1), succeed, delay.MaxAttempts(1)),
		other.start(succeed))

	paused.resume() // which changes nothing
	msgs := t.publish(series("due around a pause", 80, time.Now(), 50*time.Millisecond)...)
	paused.pause()
	paused.pause() // and one Resume undoes both
	time.Sleep(pauseMargin)
	msgs = append(msgs, t.publish(dueNow("published in the pause", 20)...)...)
	other.expect(once, msgs...)
	other.await()
	time.Sleep(time.Second / 2)
	paused.resume()
	paused.expect(once, msgs...)
	paused.await()
	paused.awaitDead()
}

// fetchedMessagesWait pauses a consumer that runs one handler, and holds further messages.
func fetchedMessagesWait(c *check) {
	t := c.newTopic()
	g, b := t.group("g"), c.newBlocker()
	g.join(b.handle, delay.Concurrency(1))
	g.expect(once, t.publish(dueNow("in a backlog", 30)...)...)
	receive(c, "the first handler", b.started)
	time.Sleep(time.Second / 2) // for the consumer to fetch what it will
	g.pause()
	time.Sleep(pauseMargin + time.Second/2)
	b.release()
	if err := receive(c, "the handler to end", b.ended); err != nil {
		c.Errorf("Pause ended a running handler's context: %v", err)
	}
	time.Sleep(extraListenTime)
	g.resume()
}

func pauseLaterConsumers(c *check) {
	t := c.newTopic()
	operator := c.ownClient(Config{NoRelay: c.harness.Relay != nil})
	g := t.group("g")
	g.create()
	g.topic = t.via(operator)
	g.pause()
	c.must("Close", operator.Close())
	g.topic = t

	g.expect(once, t.publish(dueNow("waits for Resume", 20)...)...)
	cancelled := t.publish(dueNow("cancelled in the pause", 10)...)
	time.Sleep(pauseMargin)
	var ready readiness
	g.startOn(context.Background(), c.client(1), succeed, ready.option())
	ready.await(c, true, "in a paused group")
	time.Sleep(extraListenTime)
	t.cancel(cancelled...)
	time.Sleep(cancelMargin)
	g.resume()
}

func retriesAndRedrivesWait(c *check) {
	t := c.newTopic()
	g := t.group("g")
	g.join(func(ctx context.Context, d delay.Delivery) error {
		switch string(d.Body) {
		case "redriven":
			return g.deadLetterOnce(ctx, d)
		case "snoozed":
			return g.snoozeOnce(ladderDelay)(ctx, d)
		}
		return failFirst(ctx, d)
	}, fixedBackoff(ladderDelay))
	dead := t.publish(delay.After(0, []byte("redriven")))
	g.awaitDead(dead...)
	waiting := t.publish(delay.After(0, []byte("retried")), delay.After(0, []byte("snoozed")))
	g.expect(once, slices.Concat(dead, waiting)...)
	g.await()

	g.pause()
	time.Sleep(pauseMargin)
	if n := g.redrive(dead[0].ID); n != 1 {
		c.Errorf("in a pause, Redrive returned %d, want 1", n)
	}
	time.Sleep(ladderDelay - pauseMargin + time.Second)
	g.resume()
	g.expect(attempts(1, 2), waiting[0])
	g.expect(attempts(1, 1), waiting[1], dead[0])
}

func pauseEndsWithItsGroup(c *check) {
	t := c.newTopic()
	g := t.group("g")
	checkAbsent := func(when string) {
		ctx, cancel := c.call()
		defer cancel()
		for call, err := range map[string]error{
			"Resume": t.client.Resume(ctx, t.name, g.name), "Pause": t.client.Pause(ctx, t.name, g.name),
		} {
			if !errors.Is(err, delay.ErrNoGroup) {
				c.Errorf("%s, %s returned %v, want ErrNoGroup", when, call, err)
			}
		}
	}
	checkAbsent("before the group exists")
	g.create()
	g.pause()
	g.endPause()
	g.delete()
	checkAbsent("after DeleteGroup")
	time.Sleep(groupMargin)
	g.join(succeed)
	time.Sleep(pauseMargin)
	g.expect(once, t.publish(dueNow("for the new group", 5)...)...)
}

func pauseSurvivesAnOutage(c *check) {
	o := c.awaitOutages(c.timeline.kill, c.timeline.cut)[0]
	t := c.newTopic()
	paused, other := t.group("paused"), t.group("other")
	con := other.start(succeed)
	c.awaitJoined(paused.start(succeed), con)
	c.joinOutage(o, paused.pause, func() { time.Sleep(pauseMargin) })
	c.await(c.timeline.outagesEnd)

	c.awaitJoined(con)
	paused.startOn(context.Background(), c.client(1), succeed)
	msgs := t.publish(dueNow("after the outage", 20)...)
	other.expect(atLeastOnce, msgs...)
	other.await()
	time.Sleep(extraListenTime)
	paused.resume()
	paused.expect(atLeastOnce, msgs...)
}
