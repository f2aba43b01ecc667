package conformance

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/internal/shared/limits"
)

var retryCases = []testCase{
	{"ForThatGroupAlone", retryForThatGroupAlone, short},
	{"WaysToFail", waysToFail, 0},
	{"HoldsUpNoOtherMessage", retryHoldsUpNoOtherMessage, 0},
	{"OutlivesItsConsumer", retryOutlivesItsConsumer, 0},
	{"HandlerTimeout", handlerTimeout, 0},
	{"OnDead", onDead, 0},
	{"DeliveryAt", deliveryAt, 0},
}

var intactCases = []testCase{
	{"AwkwardBytes", awkwardBytes, short},
	{"AtTheLimits", atTheLimits, 0},
	{"EqualBodiesAreDifferentMessages", equalBodiesAreDifferentMessages, 0},
}

func alwaysFail(context.Context, delay.Delivery) error { return errRefusedByHandler }

// checkWaits reports retries that came sooner than they were asked for.
func (g *group) checkWaits(wait time.Duration, msgs ...delay.Message) {
	g.c.Helper()
	var f findings
	for _, m := range msgs {
		calls := g.callsOf(m.ID)
		for i := 1; i < len(calls); i++ {
			if gap := calls[i].Began.Sub(calls[i-1].Began); gap < wait {
				f.add(early, m.ID, "%.40q was tried again after %v, want %v", m.Body, gap, wait)
			}
		}
	}
	g.c.report(g.String(), f)
}

func (c *check) checkDeadLetter(letter delay.DeadLetter, attempts int, cause string) {
	c.Helper()
	if letter.Attempts != attempts || !strings.Contains(letter.Error, cause) {
		c.Errorf("%s: dead letter %v has %d attempts and the error %q, want %d and %q",
			altered, letter.ID, letter.Attempts, letter.Error, attempts, cause)
	}
}

func retryForThatGroupAlone(c *check) {
	const wait = 300 * time.Millisecond
	t := c.newTopic()
	failing, healthy := t.group("failing"), t.group("healthy")
	c.awaitJoined(failing.start(alwaysFail, delay.MaxAttempts(3), fixedBackoff(wait)), healthy.start(succeed))
	msgs := t.publish(dueNow("fails in one group", 5)...)
	failing.expect(attempts(1, 2, 3), msgs...)
	healthy.expect(once, msgs...)
	failing.await()
	failing.checkWaits(wait, msgs...)

	for id, letter := range failing.awaitDead(msgs...) {
		c.checkDeadLetter(letter, 3, errRefusedByHandler.Error())
		lastTry := failing.callsOf(id)[2].Began
		if letter.FailedAt.Before(lastTry.Add(-clockMargin)) || time.Until(letter.FailedAt) > clockMargin {
			c.Errorf("%s: dead letter %v failed at %v, but its last attempt began at %v", altered, id, letter.FailedAt, lastTry)
		}
	}
	healthy.awaitDead()
}

func waysToFail(c *check) {
	t := c.newTopic()
	g := t.group("g")
	g.join(func(_ context.Context, d delay.Delivery) error {
		switch way := string(d.Body); {
		case way == "permanent":
			return delay.Permanent(errRefusedByHandler)
		case way == "always panics", way == "panics once" && d.Attempt == 1:
			panic("a bug in the handler")
		case way == "asks for time" && d.Attempt == 1:
			return delay.RetryAfter(ladderDelay, nil)
		}
		return delay.Permanent(nil)
	}, delay.MaxAttempts(2), fixedBackoff(10*time.Millisecond))

	publish := func(way string, want deliveryCount) delay.Message {
		m := delay.After(0, []byte(way))
		g.expect(want, t.publish(m)...)
		return m
	}
	permanent, panicking := publish("permanent", once), publish("always panics", attempts(1, 2))
	patient := publish("asks for time", attempts(1, 2))
	publish("panics once", attempts(1, 2))
	g.await()
	g.checkWaits(ladderDelay, patient)
	letters := g.awaitDead(permanent, panicking)
	c.checkDeadLetter(letters[permanent.ID], 1, errRefusedByHandler.Error())
	c.checkDeadLetter(letters[panicking.ID], 2, "a bug in the handler")
}

func retryHoldsUpNoOtherMessage(c *check) {
	t := c.newTopic()
	g := t.group("g")
	g.join(func(_ context.Context, d delay.Delivery) error {
		switch {
		case bytes.HasPrefix(d.Body, []byte("long")):
			return delay.RetryAfter(time.Hour, errRefusedByHandler)
		case bytes.HasPrefix(d.Body, []byte("short")) && d.Attempt == 1:
			return delay.RetryAfter(time.Second, errRefusedByHandler)
		}
		return nil
	}, delay.Concurrency(1))
	g.expect(once, t.publish(dueNow("long wait", 50)...)...)
	g.await()
	g.expect(attempts(1, 2), t.publish(dueNow("short wait", 10)...)...)
	g.expect(once, t.publish(dueNow("behind the failures", 50)...)...)
}

func retryOutlivesItsConsumer(c *check) {
	t := c.newTopic()
	g := t.group("g")
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	first := g.startOn(ctx, c.client(1), func(context.Context, delay.Delivery) error {
		stop()
		return errRefusedByHandler
	}, fixedBackoff(ladderDelay))
	msgs := t.publish(dueNow("fails as its consumer stops", 1)...)
	receive(c, "Consume to return", first.done)
	g.start(succeed)
	g.expect(attempts(1, 2), msgs...)
	g.await()
	g.checkWaits(ladderDelay, msgs...)
}

// sendByEveryPath checks messages on every path: the first delivery, a retry, the dead letters and a redrive.
func sendByEveryPath(c *check, build func(due time.Time) []delay.Message) {
	c.Helper()
	t := c.newTopic()
	g := t.group("g")
	g.join(func(_ context.Context, d delay.Delivery) error {
		if len(g.callsOf(d.ID)) <= 2 {
			return errRefusedByHandler
		}
		return nil
	}, delay.MaxAttempts(2), fixedBackoff(0))
	msgs := t.publish(build(time.Now().Add(ladderDelay))...)
	g.expect(attempts(1, 2), msgs...)
	g.await()
	g.awaitDead(msgs...)
	g.redrive(idsOf(msgs...)...)
	g.expect(attempts(1, 2, 1), msgs...)
}

func awkwardBytes(c *check) {
	everyByte := make([]byte, 256)
	for i := range everyByte {
		everyByte[i] = byte(i)
	}
	msgs := []delay.Message{
		{},
		{Body: []byte{0}},
		{Body: everyByte, Key: string(everyByte), Headers: map[string]string{"bytes": string(everyByte)}},
		{Body: []byte("\xff\xfe not UTF-8"), Key: "\xc3\x28"},
		{Body: []byte("\ufeff line\r\n\n "), Key: " spaces "},
		{Body: []byte(`{"n": 1.0, "s": "\u0000"}`), Key: "007"},
		{Body: []byte("'); DROP TABLE messages; --"), Key: "{tag}"},
		{Headers: map[string]string{"empty": "", "Case": "upper", "case": "lower", "名前": "値", "a\x00b": "nul", " ": "space"}},
		{Headers: map[string]string{"x-death": "1", "x-delay": "60000", "CC": "other", "anydelay-id": "mine", "x-match": "any"}},
	}
	sendByEveryPath(c, func(due time.Time) []delay.Message {
		for i := range msgs {
			msgs[i].ID = delay.At(due, nil).ID
		}
		return msgs
	})
}

// largest returns a message that is at every limit.
func largest(due time.Time) delay.Message {
	body := make([]byte, limits.BodyBytes)
	rand.Read(body)
	m := delay.At(due, body)
	m.Key = strings.Repeat("k", limits.KeyBytes)
	m.Headers = map[string]string{}
	for i := range limits.Headers {
		name := fmt.Sprintf("h%02d", i)
		m.Headers[name] = strings.Repeat("v", limits.HeaderBytes/limits.Headers-len(name))
	}
	return m
}

func atTheLimits(c *check) {
	// Together they are more than one request to a broker may hold.
	sendByEveryPath(c, func(due time.Time) []delay.Message {
		return []delay.Message{largest(due), largest(due), largest(due), delay.At(due, []byte("small"))}
	})
}

func equalBodiesAreDifferentMessages(c *check) {
	t := c.newTopic()
	g := t.group("g")
	g.join(succeed)
	c.beforeDue(cancelMargin, func(due time.Time) {
		msgs := make([]delay.Message, 100)
		for i := range msgs {
			msgs[i] = delay.At(due, []byte("the same"))
			msgs[i].Key = "the same"
		}
		t.publish(msgs...)
		t.cancel(msgs[42])
		g.expect(once, slices.Delete(msgs, 42, 43)...)
	}, t)
}
