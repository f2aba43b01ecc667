package conformance

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/internal/shared/limits"
)

// Timer/ReplacesWhatIsRetryingOrSnoozed covers replacement.
var snoozeCases = []testCase{
	{"ForThatGroupAlone", snoozeForThatGroupAlone, short},
	{"KeepsTheAttempt", snoozeKeepsTheAttempt, 0},
	{"CancelReachesIt", cancelReachesASnooze, 0},
	{"OutlivesItsConsumer", snoozeOutlivesItsConsumer, 0},
}

// snoozeOnce is a handler that snoozes a message that it has not seen before.
func (g *group) snoozeOnce(wait time.Duration) delay.Handler {
	return func(_ context.Context, d delay.Delivery) error {
		if len(g.callsOf(d.ID)) == 1 {
			return delay.Snooze(wait)
		}
		return nil
	}
}

func snoozeForThatGroupAlone(c *check) {
	const wait = 300 * time.Millisecond
	t := c.newTopic()
	snoozing, other := t.group("snoozing"), t.group("other")
	c.awaitJoined(other.start(succeed), snoozing.start(func(_ context.Context, d delay.Delivery) error {
		switch {
		case d.Key == "for years":
			return delay.Snooze(limits.Delay - time.Hour)
		case len(snoozing.callsOf(d.ID)) <= 3:
			return fmt.Errorf("not yet: %w", delay.Snooze(wait))
		}
		return nil
	}, delay.MaxAttempts(1), delay.Concurrency(1)))

	long := dueNow("snoozed for years", 20)
	for i := range long {
		long[i].Key = "for years"
	}
	msgs := append(dueNow("snoozed three times", 5), delay.Named("named", time.Now().Truncate(time.Second), []byte("named")))
	other.expect(once, t.publish(slices.Concat(long, msgs)...)...)
	snoozing.expect(once, long...)
	snoozing.expect(attempts(1, 1, 1, 1), msgs...)
	snoozing.await()
	snoozing.checkWaits(wait, msgs...)
	snoozing.awaitDead()
}

func snoozeKeepsTheAttempt(c *check) {
	t := c.newTopic()
	g := t.group("g")
	g.join(func(_ context.Context, d delay.Delivery) error {
		if len(g.callsOf(d.ID))%2 == 1 {
			return delay.Snooze(0)
		}
		return errRefusedByHandler
	}, delay.MaxAttempts(3), fixedBackoff(0))
	msgs := t.publish(dueNow("snoozes and fails in turn", 3)...)
	g.expect(attempts(1, 1, 2, 2, 3, 3), msgs...)
	g.await()
	for _, letter := range g.awaitDead(msgs...) {
		c.checkDeadLetter(letter, 3, errRefusedByHandler.Error())
	}
}

func cancelReachesASnooze(c *check) {
	t := c.newTopic()
	g := t.group("g")
	g.join(g.snoozeOnce(ladderDelay))
	cancelled, kept := t.publish(dueNow("cancelled", 10)...), t.publish(dueNow("left alone", 10)...)
	g.expect(deliveryCount{least: 1, most: 2}, cancelled...)
	g.await()
	g.expect(attempts(1, 1), kept...)
	time.Sleep(300 * time.Millisecond) // for the snoozes to reach the broker
	returned := t.via(c.client(1)).cancel(cancelled...)

	c.verify()
	var f findings
	g.checkCancelled(&f, returned, cancelled...)
	c.report(g.String(), f)
}

func snoozeOutlivesItsConsumer(c *check) {
	t := c.newTopic()
	g := t.group("g")
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	first := g.startOn(ctx, c.client(1), func(context.Context, delay.Delivery) error {
		stop()
		return delay.Snooze(ladderDelay)
	})
	msgs := t.publish(dueNow("snoozed as its consumer stops", 1)...)
	receive(c, "Consume to return", first.done)
	g.start(succeed)
	g.expect(attempts(1, 1), msgs...)
	g.await()
	g.checkWaits(ladderDelay, msgs...)
}
