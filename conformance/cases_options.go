package conformance

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/anydelay/anydelay/delay"
)

// These cases are about what a consumer is told: by OnReady, by OnDead, by its context and in its Delivery.

// readiness records what OnReady has said.
type readiness struct {
	mu   sync.Mutex
	said []bool
}

func (r *readiness) option() delay.ConsumeOption {
	return delay.OnReady(func(ready bool) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.said = append(r.said, ready)
	})
}

// await waits for the last word to be the wanted one, and checks that the words so far alternate.
func (r *readiness) await(c *check, want bool, when string) {
	c.Helper()
	c.eventually(pollInterval, func() error {
		c.checkConsumers()
		r.mu.Lock()
		defer r.mu.Unlock()
		for i, ready := range r.said {
			if ready != (i%2 == 0) {
				c.Fatalf("OnReady has said %v, want true and false in turn", r.said)
			}
		}
		if len(r.said) == 0 || r.said[len(r.said)-1] != want {
			return fmt.Errorf("%s, OnReady has said %v, want %v last", when, r.said, want)
		}
		return nil
	})
}

// onReady relies on a consumer that is ready to have created its group.
func onReady(c *check) {
	g := c.newTopic().group("g")
	var ready readiness
	con := g.start(succeed, ready.option())
	ready.await(c, true, "on an idle topic")
	g.awaitDead()
	con.stop()
	ready.await(c, false, "after Consume has returned")
}

func onReadyThroughOutages(c *check) {
	outages := []*outage{c.timeline.kill, c.timeline.cut}
	if c.full {
		outages = append(outages, c.timeline.silence) // which takes long to notice
	}
	outages = c.awaitOutages(outages...)
	g := c.newTopic().group("g")
	var ready, lateReady readiness
	con := g.join(succeed, ready.option())
	for i, o := range outages {
		c.joinOutage(o, func() { ready.await(c, true, "before "+o.name) }, func() {
			ready.await(c, false, "while the broker is away ("+o.name+")")
			if i > 0 {
				return
			}
			g.topic.group("late").start(succeed, lateReady.option())
			time.Sleep(time.Second / 2)
			lateReady.mu.Lock()
			defer lateReady.mu.Unlock()
			if len(lateReady.said) > 0 {
				c.Errorf("a consumer that began while the broker was away has had OnReady say %v", lateReady.said)
			}
		})
		// No message is needed for it to notice.
		ready.await(c, true, "after "+o.name)
		lateReady.await(c, true, "after "+o.name)
	}
	c.await(c.timeline.outagesEnd)
	c.awaitJoined(con)
}

func onDead(c *check) {
	t := c.newTopic()
	g := t.group("g")
	type report struct {
		delay.DeadLetter
		listed bool
	}
	reports := make(chan report, 100)
	g.join(scripted, delay.MaxAttempts(2), delay.OnDead(func(ctx context.Context, letter delay.DeadLetter) {
		r := report{DeadLetter: letter}
		for listed, err := range t.client.DeadLetters(ctx, t.name, g.name) {
			r.listed = r.listed || err == nil && listed.ID == letter.ID
		}
		offer(reports, r)
	}))
	permanent := withHeaders(map[string]string{permanentHeader: "yes"}, dueNow("permanent", 2)...)
	exhausted := withHeaders(map[string]string{failuresHeader: "2"}, dueNow("out of attempts", 2)...)
	recovered := withHeaders(map[string]string{failuresHeader: "1"}, dueNow("recovers", 2)...)
	g.expect(attempts(1, 2), t.publish(slices.Concat(permanent, exhausted, recovered)...)...)
	g.expect(once, permanent...)

	letters := g.awaitDead(slices.Concat(permanent, exhausted)...)
	for range len(letters) {
		got := receive(c, "a call of OnDead", reports)
		want, ok := letters[got.ID]
		delete(letters, got.ID)
		switch {
		case !ok:
			c.Errorf("OnDead was called for %.40q, again or though it is no dead letter", got.Body)
		case !got.listed:
			c.Errorf("OnDead was called for %.40q before the broker listed it", got.Body)
		case difference(got.Message, want.Message) != "" || got.Attempts != want.Attempts || got.Error != want.Error || !got.FailedAt.Equal(want.FailedAt):
			c.Errorf("OnDead was given %+v, but the broker lists %+v", got.DeadLetter, want)
		}
	}
	c.verify()
	if len(reports) > 0 {
		c.Errorf("OnDead was called %d times too often", len(reports))
	}
}

func handlerTimeout(c *check) {
	const timeout = 300 * time.Millisecond
	t := c.newTopic()
	g := t.group("g")
	g.join(func(ctx context.Context, d delay.Delivery) error {
		if string(d.Body) == "slow once" && d.Attempt > 1 {
			return nil
		}
		select {
		case <-ctx.Done():
		case <-c.ctx.Done():
		}
		switch {
		case string(d.Body) == "succeeds too late":
			return nil
		case !errors.Is(context.Cause(ctx), context.DeadlineExceeded):
			return fmt.Errorf("the context ended for another reason: %v", context.Cause(ctx)) //nolint:errorlint // the cause may be nil
		}
		return fmt.Errorf("%w: %w", errRefusedByHandler, ctx.Err())
	}, delay.HandlerTimeout(timeout), delay.MaxAttempts(2), fixedBackoff(0))

	msgs := t.publish(delay.After(0, []byte("always slow")), delay.After(0, []byte("slow once")), delay.After(0, []byte("succeeds too late")))
	g.expect(attempts(1, 2), msgs[:2]...)
	g.expect(once, msgs[2])
	g.await()
	c.checkDeadLetter(g.awaitDead(msgs[0])[msgs[0].ID], 2, errRefusedByHandler.Error())
}

// deliveryAt takes a message through a retry, a snooze and a redrive, with no consumer running at the last.
func deliveryAt(c *check) {
	const wait = 700 * time.Millisecond
	t := c.newTopic()
	g := t.group("g")
	handler := func(_ context.Context, d delay.Delivery) error {
		outcomes := []error{delay.RetryAfter(wait, errRefusedByHandler), delay.Snooze(wait), delay.Permanent(errRefusedByHandler), nil}
		return outcomes[min(len(g.callsOf(d.ID)), len(outcomes))-1]
	}
	con := g.join(handler)
	msgs := t.publish(delay.After(time.Second, []byte("ahead")), delay.After(-time.Hour, []byte("past")))
	g.awaitDead(msgs...)
	con.stop()
	redriven := span{from: time.Now()}
	g.redrive(idsOf(msgs...)...)
	redriven.to = time.Now()
	time.Sleep(2 * clockMargin)
	g.start(handler)
	g.expect(attempts(1, 2, 2, 1), msgs...)
	g.await()

	var f findings
	for _, m := range msgs {
		calls := g.callsOf(m.ID)
		// Every audit checks that no call began before its At.
		for i, want := range []span{
			{m.ID.Due(), m.ID.Due()},
			{calls[0].Began.Add(wait), calls[1].Began},
			{calls[1].Began.Add(wait), calls[2].Began},
			{redriven.from.Add(-clockMargin), redriven.to.Add(clockMargin)},
		} {
			if at := calls[i].At; !want.overlaps(span{at, at}) {
				f.add(altered, m.ID, "%q has Delivery.At %s in call %d, want %s to %s", m.Body, clock(at), i+1, clock(want.from), clock(want.to))
			}
		}
	}
	c.report(g.String(), f)
}
