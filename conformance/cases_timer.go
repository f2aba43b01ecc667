package conformance

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/limits"
)

var timerCases = needing[driver.TimerKeeper]([]testCase{
	{"LastCallWins", timerLastCallWins, short},
	{"WhateverTheDueTimes", whateverTheDueTimes, 0},
	{"SameVersionAgain", sameVersionAgain, 0},
	{"AnotherClientHasTheLastWord", timerOfAnotherClient, 0},
	{"ThreeClientsSetOneName", threeClientsSetOneName, 0},
	{"ReplacesWhatIsOverdue", replacesWhatIsOverdue, 0},
	{"ReplacesBeforeAnyGroupExists", replacesBeforeAnyGroupExists, 0},
	{"ReplacesWhatIsRetryingOrSnoozed", replacesWhatIsRetryingOrSnoozed, 0},
	{"HandlerSetsItAgain", handlerSetsItAgain, 0},
	{"DeadLettersStay", deadLettersStay, 0},
	{"CancelRemovesDeadLetters", cancelRemovesDeadLetters, 0},
	{"Names", timerNames, 0},
	{"Reschedule", reschedule, 0},
	{"ManyReplacements", manyReplacements, noSlot},
	{"SurvivesAnOutage", timerSurvivesAnOutage, noSlot},
})

// timerSequences makes every sequence of up to four calls, each on a timer of its own, and returns the
// versions that should arrive. In a name, E and L set the timer to an earlier and a later time, N cancels it by
// name, and F and P cancel the own ID of its first and its most recent version.
func timerSequences(t *topic, due time.Time) (winners []delay.Message) {
	t.c.Helper()
	names, longest := []string{"E", "L", "NE"}, []string{"E", "L"}
	for range 3 {
		var longer []string
		for _, name := range longest {
			longer = append(longer, name+"E", name+"L", name+"N", name+"F", name+"P")
		}
		names, longest = append(names, longer...), longer
	}
	versions, present := map[string][]delay.Message{}, map[string]delay.Message{}
	for step := range 4 {
		var publishes, cancels []delay.Message
		for _, name := range names {
			if step >= len(name) {
				continue
			}
			switch set := versions[name]; name[step] {
			case 'E', 'L':
				at := due
				if name[step] == 'L' {
					at = due.Add(time.Second / 2)
				}
				m := delay.Timer(name, at, fmt.Appendf(nil, "call %d of %s", step+1, name))
				publishes, versions[name], present[name] = append(publishes, m), append(set, m), m
			case 'N':
				cancels = append(cancels, delay.Message{ID: delay.TimerID(name)})
				delete(present, name)
			case 'F', 'P':
				m := set[0]
				if name[step] == 'P' {
					m = set[len(set)-1]
				}
				if cancels = append(cancels, m); present[name].ID == m.ID {
					delete(present, name)
				}
			}
		}
		t.publish(publishes...)
		t.cancel(cancels...)
	}
	for _, m := range present {
		winners = append(winners, m)
	}
	inOneCall := t.publish(
		delay.Timer("twice", due.Add(time.Second/2), []byte("first in its call")),
		delay.Timer("twice", due, []byte("second in its call")))
	return append(winners, inOneCall[1])
}

func timerLastCallWins(c *check) {
	t := c.newTopic()
	running, stopped := t.group("running"), t.via(c.client(1)).group("stopped")
	second := stopped.start(succeed)
	c.awaitJoined(running.start(succeed), second)
	second.stop()
	c.beforeDue(cancelMargin, func(due time.Time) {
		winners := timerSequences(t, due)
		running.expect(once, winners...)
		stopped.expect(once, winners...)
	}, t)
	running.await()
	stopped.start(succeed)
}

func whateverTheDueTimes(c *check) {
	t := c.newTopic()
	g := t.group("g")
	g.join(succeed)
	c.beforeDue(cancelMargin, func(due time.Time) {
		for _, far := range []time.Duration{time.Hour, limits.Delay - time.Hour} {
			forward, postponed := fmt.Sprint("brought forward by ", far), fmt.Sprint("put off by ", far)
			t.publish(delay.Timer(forward, due.Add(far), []byte(forward)), delay.Timer(postponed, due, []byte(postponed)))
			replacements := t.publish(delay.Timer(forward, due, []byte("sooner")), delay.Timer(postponed, due.Add(far), []byte("later")))
			g.expect(once, replacements[0])
		}
		t.publish(timers("into the past", 3, due, "replaced")...)
		g.expect(once, t.publish(timers("into the past", 3, due.Add(-30*24*time.Hour), "present")...)...)
	}, t)
	g.await()

	// A timer that has fired can be set again.
	g.expect(once, t.publish(timers("into the past", 3, time.Now(), "again")...)...)
}

// sameVersionAgain publishes one message twice, as a program does that repeats a call which failed.
func sameVersionAgain(c *check) {
	t := c.newTopic()
	g := t.group("g")
	g.join(succeed)
	c.beforeDue(namedMargin, func(due time.Time) {
		msgs := t.publish(timers("timer", 4, due, "published twice")...)
		t.publish(delay.Timer(msgs[1].Timer, due, []byte("set in between")))
		t.cancelTimers(msgs[2].Timer)
		t.cancel(msgs[3])
		g.expect(once, t.publish(msgs...)...)
	}, t)
}

func timerOfAnotherClient(c *check) {
	t := c.newTopic()
	other := t.via(c.client(1))
	g := t.group("g")
	g.join(succeed)
	c.beforeDue(cancelMargin+clockMargin, func(due time.Time) {
		msgs := t.publish(timers("timer", 4, due, "of the first client")...)
		t.cancelTimers(msgs[0].Timer)
		time.Sleep(clockMargin)
		g.expect(once, other.publish(timers("timer", 2, due, "of the second client")...)...)
		other.cancelTimers(msgs[2].Timer)
		other.cancel(msgs[3])
	}, t)
}

// threeClientsSetOneName lets any version win, but only one, and the same in each group.
func threeClientsSetOneName(c *check) {
	const names = 20
	t := c.newTopic()
	a, b := t.group("a"), t.group("b")
	c.awaitJoined(a.start(succeed), b.startOn(context.Background(), c.client(1), succeed))
	clients := []client{c.client(0), c.client(1), c.client(2)}
	versions := make([][]delay.Message, len(clients))
	c.beforeDue(namedMargin, func(due time.Time) {
		errs, began := make([]error, len(clients)), time.Now()
		var running sync.WaitGroup
		for i, client := range clients {
			versions[i] = timers("timer", names, due, fmt.Sprint("client ", i))
			running.Go(func() {
				ctx, cancel := c.call()
				defer cancel()
				errs[i] = client.Publish(ctx, t.name, versions[i]...)
			})
		}
		running.Wait()
		c.must("Publish", errors.Join(errs...))
		t.recordPublish(span{began, time.Now()}, slices.Concat(versions...))
	}, t)

	winner := func(name int) int {
		return slices.IndexFunc(versions, func(set []delay.Message) bool { return len(a.callsOf(set[name].ID)) > 0 })
	}
	for name := range names {
		if !c.awaitProgress(func() int { return -min(0, winner(name)) }) {
			c.Fatalf("%s: no version of %q came", lost, versions[0][name].Timer)
		}
		a.expect(once, versions[winner(name)][name])
		b.expect(once, versions[winner(name)][name])
	}
}

// replacesWhatIsOverdue has one group that has handled a version, one that has fetched it, and one that is stopped.
func replacesWhatIsOverdue(c *check) {
	t := c.newTopic()
	ahead, busy, stopped, b := t.group("ahead"), t.group("busy"), t.group("stopped"), c.newBlocker()
	third := stopped.start(succeed)
	c.awaitJoined(ahead.start(succeed), busy.start(b.handle, delay.Concurrency(1)), third)
	third.stop()
	forAll := t.publish(dueNow("in the way", 1)...)
	receive(c, "the first handler", b.started)

	now := time.Now()
	cancelled := timers("cancelled", 10, now, "overdue")
	ahead.expect(once, t.publish(slices.Concat(timers("due", 10, now, "overdue"), timers("far", 10, now, "overdue"), cancelled)...)...)
	ahead.await()
	time.Sleep(clockMargin) // also for the busy consumer to fetch what it will
	other := t.via(c.client(1))
	other.publish(timers("far", 10, now.Add(time.Hour), "present")...)
	forAll = append(forAll, other.publish(timers("due", 10, now, "present")...)...)
	other.cancelTimers(namesOf(cancelled...)...)
	time.Sleep(cancelMargin)
	b.release()
	stopped.start(succeed)
	for _, g := range c.groups {
		g.expect(once, forAll...)
	}
}

func replacesBeforeAnyGroupExists(c *check) {
	t := c.newTopic()
	old := t.publish(timers("timer", 15, time.Now().Add(-time.Minute), "kept")...)
	time.Sleep(time.Second / 2) // for the broker to find that they are due
	t.publish(timers("timer", 10, time.Now().Add(time.Hour), "far")...)
	present := t.publish(timers("timer", 5, time.Now(), "present")...)
	t.cancelTimers(namesOf(old[10:14]...)...)
	time.Sleep(cancelMargin)

	g := t.via(c.client(1)).group("g")
	g.expect(once, append(present, old[14])...)
	g.start(succeed)
}

func replacesWhatIsRetryingOrSnoozed(c *check) {
	t := c.newTopic()
	retrying, snoozing := t.group("retrying"), t.group("snoozing")
	c.awaitJoined(retrying.start(failFirst, fixedBackoff(ladderDelay)), snoozing.start(snoozing.snoozeOnce(ladderDelay)))
	old := t.publish(timers("timer", 12, time.Now(), "old")...)
	for _, g := range c.groups {
		g.expect(deliveryCount{least: 1, most: 2}, old...)
		g.await()
	}
	time.Sleep(300 * time.Millisecond) // for the outcomes to reach the broker
	t.publish(timers("timer", 6, time.Now().Add(time.Hour), "far")...)
	present := t.publish(timers("timer", 3, time.Now(), "present")...)
	returned := t.cancelTimers(namesOf(old[6:9]...)...)
	retrying.expect(attempts(1, 2), slices.Concat(present, old[9:])...)
	snoozing.expect(attempts(1, 1), slices.Concat(present, old[9:])...)

	c.verify()
	for _, g := range []*group{retrying, snoozing} {
		var f findings
		g.checkCancelled(&f, returned, old[:9]...)
		c.report(g.String(), f)
	}
}

// handlerSetsItAgain ends a replaced version in each way. None may revive it, or harm the new one.
func handlerSetsItAgain(c *check) {
	outcomes := map[string]error{
		"succeeds": nil, "fails": errRefusedByHandler, "snoozes": delay.Snooze(0), "gives up": delay.Permanent(errRefusedByHandler),
	}
	t := c.newTopic()
	g := t.group("g")
	set, errs := make(chan delay.Message, len(outcomes)), make(chan error, len(outcomes))
	g.join(func(ctx context.Context, d delay.Delivery) error {
		if string(d.Body) != "old" || len(g.callsOf(d.ID)) > 1 {
			return nil
		}
		next := delay.Timer(d.Timer, time.Now().Add(ladderDelay), []byte("set by the handler that "+d.Timer))
		err := t.client.Publish(ctx, t.name, next)
		offer(set, next)
		time.Sleep(cancelMargin + time.Second/2)
		offer(errs, errors.Join(err, context.Cause(ctx)))
		return outcomes[d.Timer]
	}, fixedBackoff(0))
	for name := range outcomes {
		g.expect(once, t.publish(delay.Timer(name, time.Now(), []byte("old")))...)
	}
	for range outcomes {
		g.expect(once, receive(c, "a handler to set its timer", set))
		c.must("a handler that set its timer again", receive(c, "a handler to end", errs))
	}
}

// deadVersions makes dead letters of two versions of each of n timers, and then sets a third.
func (g *group) deadVersions(n int, due func() time.Time) (first, second, present []delay.Message) {
	g.c.Helper()
	doomed := func(version string) []delay.Message {
		msgs := g.topic.publish(timers("timer", n, time.Now(), version)...)
		g.expect(once, msgs...)
		return msgs
	}
	g.join(func(ctx context.Context, d delay.Delivery) error {
		if strings.HasPrefix(string(d.Body), "present") {
			return nil
		}
		return g.deadLetterOnce(ctx, d)
	})
	first = doomed("first")
	g.awaitDead(first...)
	second = doomed("second")
	g.awaitDead(slices.Concat(first, second)...)
	return first, second, g.topic.publish(timers("timer", n, due(), "present")...)
}

func deadLettersStay(c *check) {
	t := c.newTopic()
	g := t.group("g")
	first, second, present := g.deadVersions(2, func() time.Time { return time.Now().Add(ladderDelay) })
	time.Sleep(cancelMargin)
	g.awaitDead(slices.Concat(first, second)...)

	// A redriven version runs, and does not take the place of the present one.
	if n := g.redrive(first[0].ID, second[0].ID); n != 2 {
		c.Errorf("Redrive of two replaced versions returned %d, want 2", n)
	}
	g.expect(attempts(1, 1), first[0], second[0])
	g.expect(once, present...)
	g.await()
	g.awaitDead(first[1], second[1])

	// They also outlast the timer's last version.
	g.redrive(first[1].ID)
	g.expect(attempts(1, 1), first[1])
	g.await()
	g.awaitDead(second[1])
}

func cancelRemovesDeadLetters(c *check) {
	t := c.newTopic()
	g := t.group("g")
	first, second, present := g.deadVersions(3, func() time.Time { return time.Now().Add(time.Hour) })
	t.cancel(delay.Message{ID: delay.TimerID(present[0].Timer)}, first[1], present[2])
	// Setting the timer again brings none of them back.
	g.expect(once, t.publish(timers("timer", 1, time.Now(), "present again")...)...)
	time.Sleep(cancelMargin)
	g.awaitDead(second[1], first[2], second[2])
	if n := g.redrive(first[0].ID, second[0].ID, first[1].ID); n != 0 {
		c.Errorf("Redrive of cancelled versions returned %d, want 0", n)
	}
}

func timerNames(c *check) {
	long := strings.Repeat("n", limits.TimerBytes-1)
	names := []string{"a.b", "a_b", "A.b", "a.b ", "a:b", "{a}", "*", "\x00", "a\x00b", "é", "e\u0301", "名前", long + "1", long + "2"}
	t := c.newTopic()
	g := t.group("g")
	g.join(succeed)
	c.beforeDue(namedMargin, func(due time.Time) {
		for _, version := range []string{"replaced", "present"} {
			var msgs []delay.Message
			for _, name := range names {
				m := delay.Timer(name, due, []byte(version))
				m.Key, m.Headers = "key", map[string]string{"version": version}
				msgs = append(msgs, m)
			}
			if t.publish(msgs...); version == "present" {
				g.expect(once, msgs...)
			}
		}
		// A named message and a timer share nothing but the spelling.
		g.expect(once, t.publish(delay.Named(names[0], due, []byte("named")), delay.Named("no timer", due, []byte("named")))...)
		t.cancel(delay.Named(names[1], due, nil), delay.Message{ID: delay.TimerID("no timer")})
	}, t)
}

func reschedule(c *check) {
	t := c.newTopic()
	g := t.group("g")
	g.join(succeed)
	c.beforeDue(namedMargin, func(due time.Time) {
		set, next := t.publish(timers("timer", 4, due, "old")...), timers("timer", 3, due, "new")
		plain, named := t.publish(series("old", 1, due, 0)...)[0], t.publish(delay.Named("named", due, []byte("old")))[0]
		for old, msg := range map[delay.ID]delay.Message{
			delay.TimerID(set[0].Timer): next[0],
			set[1].ID:                   next[1],
			plain.ID:                    next[2],
			delay.TimerID(set[3].Timer): delay.At(due, []byte("in a timer's place")),
			named.ID:                    delay.Named("named", due, []byte("new")),
		} {
			ctx, cancel := c.call()
			began := time.Now()
			err := delay.Reschedule(ctx, t.client, t.name, old, msg)
			cancel()
			c.must("Reschedule", err)
			t.recordPublish(span{began, time.Now()}, []delay.Message{msg})
			g.expect(once, msg)
		}
	}, t)
}

// manyReplacements puts its timers off again and again, as for chats that go on. Only the last version is near.
func manyReplacements(c *check) {
	names, rounds := c.size(1_050, 10_000), c.size(3, 20) // more than a batch
	t := c.newTopic()
	g := t.group("g")
	g.join(succeed)
	c.runBulk(func() {
		for round := range rounds {
			due := time.Now().Add(time.Duration(round+1) * time.Second)
			g.expect(atMostOnce, t.publish(timers("chat", names, due.Add(ladderDelay), "replaced")...)...)
		}
		g.expect(once, t.publish(timers("chat", names, time.Now().Add(time.Second), "present")...)...)
	})
	returned := time.Now()
	var replaced []delay.Message
	for _, want := range g.wanted {
		if want.least == 0 {
			replaced = append(replaced, want.message)
		}
	}
	c.verify()
	var f findings
	g.checkCancelled(&f, returned, replaced...)
	c.report(g.String(), f)
}

// timerSurvivesAnOutage checks that the broker remembers both what was withdrawn, and what a name stands for.
func timerSurvivesAnOutage(c *check) {
	o := c.awaitOutages(c.timeline.kill, c.timeline.cut)[0]
	t := c.newTopic()
	g := t.group("g")
	g.create()
	var old []delay.Message
	c.joinOutage(o, func() {
		old = t.publish(timers("timer", 20, time.Now(), "old")...)
		g.expect(atLeastOnce, t.publish(timers("timer", 5, time.Now().Add(time.Second), "set before")...)[3:]...)
		t.cancelTimers(namesOf(old[5:10]...)...)
	}, func() {})
	c.await(c.timeline.outagesEnd)

	g.expect(atLeastOnce, t.publish(timers("timer", 3, time.Now(), "set afterwards")...)...)
	t.cancelTimers(namesOf(old[10:15]...)...)
	g.expect(atLeastOnce, old[15:]...)
	time.Sleep(cancelMargin)
	g.start(succeed)
}
