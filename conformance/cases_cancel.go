package conformance

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/anydelay/anydelay/delay"
)

var cancelCases = []testCase{
	{"InEveryGroup", cancelInEveryGroup, short},
	{"CloseToTheDueTime", cancelCloseToTheDueTime, 0},
	{"OverdueInABacklog", cancelOverdueInABacklog, 0},
	{"BeforeAnyGroupExists", cancelBeforeAnyGroupExists, 0},
	{"BetweenRetries", cancelBetweenRetries, 0},
	{"BeforeARedrive", cancelBeforeARedrive, 0},
	{"DeadLetter", cancelDeadLetter, 0},
	{"RunningHandlerGoesOn", cancelLetsARunningHandlerGoOn, 0},
}

var namedCases = []testCase{
	{"LastCallWins", lastCallWins, short},
	{"LastCallWinsWhileNobodyConsumes", lastCallWinsWhileNobodyConsumes, 0},
	{"ThreeClientsPublishOneID", threeClientsPublishOneID, 0},
	{"AnotherClientHasTheLastWord", anotherClientHasTheLastWord, 0},
}

var errRefusedByHandler = errors.New("the handler says no: naïve ✗")

// afterCancel reports whether a handler started too long after Cancel returned.
// The handler reads the clock only once it gets a processor.
func (s *suite) afterCancel(began, returned time.Time) bool {
	return began.Sub(returned) > cancelMargin+s.stalls.longest(returned, began)
}

func (g *group) checkCancelled(f *findings, returned time.Time, msgs ...delay.Message) {
	for _, m := range msgs {
		for _, call := range g.callsOf(m.ID) {
			if g.c.afterCancel(call.Began, returned) {
				f.add(unwanted, m.ID, "%.40q began %v after it was withdrawn", m.Body, call.Began.Sub(returned))
			}
		}
	}
}

func cancelInEveryGroup(c *check) {
	t := c.newTopic()
	running, stopped := t.group("running"), t.group("stopped")
	second := stopped.start(succeed)
	c.awaitJoined(running.start(succeed), second)
	second.stop()

	t.cancel()
	t.cancel(delay.After(time.Hour, nil), delay.After(-time.Hour, nil), delay.Named("unknown", time.Unix(1e9, 0), nil))
	due := c.beforeDue(cancelMargin, func(due time.Time) {
		msgs := t.publish(slices.Concat(series("cancelled", 50, due, 0), series("left alone", 50, due, 0))...)
		t.cancel(msgs[:50]...)
		t.cancel(msgs[0], msgs[0])
		running.expect(once, msgs[50:]...)
		stopped.expect(once, msgs[50:]...)
	}, t)
	sleepUntil(due)
	stopped.start(succeed)
}

func cancelCloseToTheDueTime(c *check) {
	t := c.newTopic()
	g := t.group("g")
	// Slow handlers build a backlog, so that cancels find messages in every state.
	g.join(func(context.Context, delay.Delivery) error {
		time.Sleep(20 * time.Millisecond)
		return nil
	}, delay.Concurrency(c.size(2, 4)))

	canceller := t.via(c.client(1))
	canceller.cancel(delay.After(0, nil))
	due := time.Now().Add(ladderDelay)
	n := c.size(400, 1_000)
	msgs := t.publish(series("cancelled", n, due, time.Second/time.Duration(n))...)
	g.expect(atMostOnce, msgs...)
	g.expect(once, t.publish(series("left alone", 20, due.Add(time.Second), 0)...)...)

	// The first are cancelled 2 s before they are due, and the last 1 s after.
	parts := slices.Collect(slices.Chunk(msgs, n/40))
	returned := make([]time.Time, len(parts))
	for i, part := range parts {
		sleepUntil(due.Add(-2*time.Second + time.Duration(i)*100*time.Millisecond))
		returned[i] = canceller.cancel(part...)
	}
	c.verify()
	var f findings
	for i, part := range parts {
		g.checkCancelled(&f, returned[i], part...)
	}
	c.report(g.String(), f)
}

// blocker is a handler that waits until it is released or its context ends.
type blocker struct {
	started  chan delay.Delivery
	released chan struct{}
	ended    chan error // the state of each handler's context as it returned
	caseOver <-chan struct{}
}

func (c *check) newBlocker() *blocker {
	const room = 1000
	return &blocker{make(chan delay.Delivery, room), make(chan struct{}), make(chan error, room), c.ctx.Done()}
}

func (b *blocker) handle(ctx context.Context, d delay.Delivery) error {
	offer(b.started, d)
	select {
	case <-b.released:
	case <-b.caseOver:
	case <-ctx.Done():
	}
	offer(b.ended, ctx.Err())
	return ctx.Err()
}

func (b *blocker) release() { close(b.released) }

func offer[T any](to chan<- T, value T) {
	select {
	case to <- value:
	default:
	}
}

func cancelOverdueInABacklog(c *check) {
	t := c.newTopic()
	g, b := t.group("g"), c.newBlocker()
	g.join(b.handle, delay.Concurrency(1))
	g.expect(once, t.publish(dueNow("in the way", 1)...)...)
	receive(c, "the first handler", b.started)

	cancelled := dueNow("cancelled", 40)
	for i := range cancelled[:10] {
		cancelled[i].ID = delay.NamedID(fmt.Sprint(i), time.Now().Truncate(time.Second))
	}
	t.publish(cancelled...)
	g.expect(once, t.publish(dueNow("left alone", 10)...)...)
	time.Sleep(clockMargin) // also for the consumer to fetch what it will
	t.via(c.client(1)).cancel(cancelled...)
	time.Sleep(cancelMargin)
	b.release()
}

func cancelBeforeAnyGroupExists(c *check) {
	t := c.newTopic()
	cancelled := t.publish(series("cancelled", 10, time.Now().Add(-time.Hour), time.Second)...)
	cancelled = append(cancelled, t.publish(dueNow("cancelled", 10)...)...)
	kept := t.publish(dueNow("left alone", 10)...)
	t.cancel(cancelled...)
	time.Sleep(cancelMargin)

	g := t.via(c.client(1)).group("g")
	g.expect(once, kept...)
	g.start(succeed)
}

func failFirst(_ context.Context, d delay.Delivery) error {
	if d.Attempt == 1 {
		return errRefusedByHandler
	}
	return nil
}

func cancelBetweenRetries(c *check) {
	t := c.newTopic()
	g := t.group("g")
	g.join(failFirst, fixedBackoff(ladderDelay))
	cancelled, kept := t.publish(dueNow("cancelled", 10)...), t.publish(dueNow("left alone", 10)...)
	g.expect(deliveryCount{least: 1, most: 2}, cancelled...)
	g.await()
	g.expect(attempts(1, 2), kept...)
	time.Sleep(300 * time.Millisecond) // for the failures to reach the broker
	returned := t.via(c.client(1)).cancel(cancelled...)

	c.verify()
	var f findings
	g.checkCancelled(&f, returned, cancelled...)
	c.report(g.String(), f)
}

func cancelBeforeARedrive(c *check) {
	t := c.newTopic()
	g := t.group("g")
	g.join(g.deadLetterOnce)
	msgs := t.publish(delay.After(0, []byte("cancelled")), delay.After(0, []byte("left alone")))
	g.awaitDead(msgs...)
	t.cancel(msgs[0])
	time.Sleep(cancelMargin)
	g.redrive(idsOf(msgs...)...)
	g.expect(once, msgs[0])
	g.expect(attempts(1, 1), msgs[1])
}

func cancelDeadLetter(c *check) {
	t := c.newTopic()
	g := t.group("g")
	g.join(g.deadLetterOnce)
	msgs := t.publish(dueNow("dead", 4)...)
	g.expect(once, msgs...)
	g.awaitDead(msgs...)
	t.via(c.client(1)).cancel(msgs[:3]...)
	time.Sleep(cancelMargin)

	if n := g.redrive(msgs[0].ID); n != 0 {
		c.Errorf("Redrive of a cancelled dead letter returned %d, want 0", n)
	}
	if n := g.discard(msgs[1].ID); n != 0 {
		c.Errorf("Discard of a cancelled dead letter returned %d, want 0", n)
	}
	for _, letter := range g.deadLetters() {
		if letter.ID != msgs[3].ID {
			c.Fatalf("the cancelled dead letter %v is listed", letter.ID)
		}
	}
	g.awaitDead(msgs[3])
	t.awaitStats(func(s delay.Stats) error {
		if len(s.Groups) != 1 || s.Groups[0].Dead != 1 {
			return errors.New("want the one dead letter that was not cancelled")
		}
		return nil
	})
}

// deadLetterOnce is a handler that makes a dead letter of a message that it has not seen before.
func (g *group) deadLetterOnce(_ context.Context, d delay.Delivery) error {
	if len(g.callsOf(d.ID)) == 1 {
		return delay.Permanent(errRefusedByHandler)
	}
	return nil
}

func cancelLetsARunningHandlerGoOn(c *check) {
	t := c.newTopic()
	g, b := t.group("g"), c.newBlocker()
	g.join(func(ctx context.Context, d delay.Delivery) error {
		_ = b.handle(ctx, d)
		return errRefusedByHandler // which must not bring the message back
	}, fixedBackoff(0))
	msgs := t.publish(dueNow("running", 1)...)
	g.expect(once, msgs...)
	receive(c, "the handler", b.started)
	t.cancel(msgs...)
	time.Sleep(cancelMargin + time.Second)
	b.release()
	if err := receive(c, "the handler to end", b.ended); err != nil {
		c.Errorf("Cancel ended a running handler's context: %v", err)
	}
}

// namedSequences makes every sequence of up to four calls, each on a name of its
// own, and returns the messages that should arrive. In a name P is Publish and C is Cancel.
func namedSequences(t *topic, due time.Time) (winners []delay.Message) {
	t.c.Helper()
	names, longest := []string{}, []string{""}
	for range 4 {
		var longer []string
		for _, name := range longest {
			longer = append(longer, name+"P", name+"C")
		}
		names, longest = append(names, longer...), longer
	}
	for step := range 4 {
		var publishes, cancels []delay.Message
		for _, name := range names {
			m := delay.Named(name, due, fmt.Appendf(nil, "call %d of %s", step+1, name))
			m.Headers = map[string]string{fmt.Sprint("call-", step+1): name}
			switch {
			case step >= len(name):
			case name[step] == 'C':
				cancels = append(cancels, m)
			case step == len(name)-1:
				winners = append(winners, m)
				fallthrough
			default:
				publishes = append(publishes, m)
			}
		}
		t.publish(publishes...)
		t.cancel(cancels...)
	}

	inOneCall := t.publish(
		delay.Named("twice", due, []byte("first in its call")),
		delay.Named("twice", due, []byte("second in its call")),
		delay.Named("twice", due.Add(time.Second), []byte("same name, another time")))
	return append(winners, inOneCall[1:]...)
}

func lastCallWins(c *check) {
	t := c.newTopic()
	a, b := t.group("a"), t.group("b")
	c.awaitJoined(a.start(succeed), b.start(succeed))
	c.beforeDue(namedMargin, func(due time.Time) {
		winners := namedSequences(t, due)
		a.expect(once, winners...)
		b.expect(once, winners...)
	}, t)
}

func lastCallWinsWhileNobodyConsumes(c *check) {
	t := c.newTopic()
	g := t.via(c.client(1)).group("g")
	g.create()
	sleepUntil(c.beforeDue(namedMargin, func(due time.Time) { g.expect(once, namedSequences(t, due)...) }, t))
	g.start(succeed)
}

func threeClientsPublishOneID(c *check) {
	t := c.newTopic()
	g := t.group("g")
	g.join(succeed)
	clients := []client{c.client(0), c.client(1), c.client(2)}
	c.beforeDue(namedMargin, func(due time.Time) {
		msgs := make([]delay.Message, 20)
		for i := range msgs {
			msgs[i] = delay.Named(fmt.Sprint("tick ", i), due, []byte("the same from everyone"))
		}
		g.expect(once, t.publish(msgs...)...)
		errs, began := make(chan error), time.Now()
		for i, client := range clients {
			go func() {
				// This call is given up at some point on its way, and then repeated.
				shortCtx, giveUp := context.WithTimeout(c.ctx, time.Duration(1+i*i)*300*time.Microsecond)
				defer giveUp()
				_ = client.Publish(shortCtx, t.name, msgs...)
				ctx, cancel := c.call()
				defer cancel()
				errs <- client.Publish(ctx, t.name, msgs...)
			}()
		}
		c.must("Publish", errors.Join(<-errs, <-errs, <-errs))
		for range 2 * len(clients) {
			t.recordPublish(span{began, time.Now()}, msgs)
		}
	}, t)
}

func anotherClientHasTheLastWord(c *check) {
	t := c.newTopic()
	other := t.via(c.client(1))
	g := t.group("g")
	g.join(succeed)
	c.beforeDue(namedMargin+clockMargin, func(due time.Time) {
		first := t.publish(
			delay.Named("cancelled", due, []byte("cancelled by another client")),
			delay.Named("replaced", due, []byte("replaced by another client")),
			delay.Named("revived", due, []byte("cancelled by its own client")))
		t.cancel(first[2])
		time.Sleep(clockMargin)
		other.cancel(first[0])
		g.expect(once, other.publish(
			delay.Named("replaced", due, []byte("the replacement")),
			delay.Named("revived", due, []byte("brought back")))...)
	}, t)
}
