package conformance

import (
	"context"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"sync"
	"time"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
)

var recoverCases = []testCase{
	{"OneConsumeThroughThreeOutages", oneConsumeThroughThreeOutages, short | noSlot},
	{"CallsReturnByTheirDeadline", callsReturnByTheirDeadline, short | noSlot},
	{"ConsumeBeginsDuringAnOutage", consumeBeginsDuringAnOutage, noSlot},
	{"OnReadyThroughOutages", onReadyThroughOutages, noSlot},
	{"CutConnections", func(c *check) { underLoad(c, c.timeline.cut) }, noSlot},
	{"SilentConnections", func(c *check) { underLoad(c, c.timeline.silence) }, noSlot},
	{"SlowConnections", slowConnections, noSlot},
	{"LastinglySlowLink", lastinglySlowLink, noSlot},
	{"ConnectionLimit", connectionLimit, noSlot},
}

// awaitOutages returns those of the outages that will take place, once the cases that
// need a healthy broker have ended. The caller then sets up, before the first outage.
func (c *check) awaitOutages(outages ...*outage) []*outage {
	c.Helper()
	name := outages[0].name
	outages = slices.DeleteFunc(slices.Clone(outages), func(o *outage) bool { return o.fault == nil })
	c.needs(name, len(outages) > 0)
	c.await(c.timeline.outagesBegin)
	return outages
}

// joinOutage calls before ahead of an outage and during while it lasts, and returns once its fault has been
// undone.
func (c *check) joinOutage(o *outage, before, during func()) {
	c.Helper()
	c.await(o.prepare)
	before()
	c.await(o.begin)
	during()
	c.await(o.finish)
}

func underLoad(c *check, o *outage) {
	c.awaitOutages(o)
	t := c.newTopic()
	g := t.group("g")
	con := g.join(working(10 * time.Millisecond))
	var p *publisher
	c.joinOutage(o, func() {
		c.awaitJoined(con)
		p = t.startPublisher()
		p.awaitAcknowledged(100)
	}, func() { time.Sleep(time.Second) })

	p.awaitAcknowledged(20)
	c.must("the publisher", p.stop())
	c.awaitJoined(con)
	p.expectIn(g, atLeastOnce, maybe)
	c.await(c.timeline.outagesEnd) // the next outage need not wait for the last messages
}

func brokerStoppedWhileMessagesWait(c *check) {
	c.needs("Stop", c.harness.Stop != nil)
	if c.timeline.stopOrCut.name != "Stop" {
		c.Skipf("a usual run restarts the broker only once: set ANYDELAY_CONFORMANCE_FULL=1")
	}
	downWhileMessagesWait(c, c.timeline.stopOrCut)
}

// downWhileMessagesWait has the broker hold messages in every state as it goes down.
func downWhileMessagesWait(c *check, o *outage) {
	c.awaitOutages(o)
	t := c.newTopic()
	running, stopped := t.group("running"), t.group("stopped")
	con, second := running.start(scripted, fixedBackoff(ladderDelay)), stopped.start(succeed)
	c.awaitJoined(con, second)
	second.stop()
	publish := func(want deliveryCount, msgs ...delay.Message) {
		running.expect(want, t.publish(msgs...)...)
		stopped.expect(atLeastOnce, msgs...)
	}
	dead := delay.After(0, []byte("a dead letter"))
	dead.Headers = map[string]string{permanentHeader: "yes"}
	publish(atLeastOnce, dead)
	running.awaitDead(dead)

	retried := delay.After(0, []byte("between retries"))
	retried.Headers = map[string]string{failuresHeader: "1"}
	var due time.Time
	c.joinOutage(o, func() {
		c.awaitJoined(con)
		publish(atLeastOnce, retried)
		running.await()
		running.expect(deliveryCount{least: 2, most: withCause}, retried)
		due = c.beforeDue(namedMargin, func(due time.Time) {
			publish(atLeastOnce, series("due while the broker is down", 100, due.Add(-time.Second), 10*time.Millisecond)...)
			t.cancel(t.publish(series("cancelled", 10, due, 0)...)...)
			t.publish(delay.Named("replaced", due, []byte("replaced")))
			publish(atLeastOnce, delay.Named("replaced", due, []byte("the replacement")))
		}, t)
	}, func() { sleepUntil(due) })

	c.awaitJoined(con)
	stopped.start(succeed)
	running.await()
	stopped.await()
	running.awaitDead(dead)
	c.await(c.timeline.outagesEnd)
}

func oneConsumeThroughThreeOutages(c *check) {
	outages := c.awaitOutages(c.timeline.kill, c.timeline.cut, c.timeline.stopOrCut)
	t := c.newTopic()
	log := &logRecorder{}
	c.withoutLeaks(Config{Logger: log.logger()}, func(client client) {
		g := t.via(client).group("g")
		con := g.join(succeed)
		for _, o := range outages {
			var logged int
			c.joinOutage(o, func() {
				g.expect(atLeastOnce, g.topic.publish(series("before "+o.name, 20, time.Now(), 50*time.Millisecond)...)...)
				logged = log.count()
			}, func() {
				c.eventually(pollInterval, func() error {
					if log.count() == logged {
						return fmt.Errorf("the consumer has logged no warning of the outage (%s)", o.name)
					}
					return nil
				})
			})
			c.awaitJoined(con)
			g.await()
		}
		con.stop()
	})
	c.await(c.timeline.outagesEnd)
}

func consumeBeginsDuringAnOutage(c *check) {
	o := c.awaitOutages(c.timeline.cut, c.timeline.kill)[0]
	t := c.newTopic()
	g := t.group("g")
	g.create()
	c.joinOutage(o, func() {
		g.expect(atLeastOnce, t.publish(dueNow("before the outage", 20)...)...)
	}, func() {
		g.start(succeed)
		time.Sleep(time.Second / 2)
	})
	c.position.pass(c.timeline.outagesEnd)
}

func callsReturnByTheirDeadline(c *check) {
	const deadline = time.Second
	outages := c.awaitOutages(c.timeline.kill, c.timeline.cut, c.timeline.silence)
	t := c.topicOn(c.client(2), c.newTopicName())
	g := t.group("g")
	g.create()
	later := func() delay.Message { return delay.After(time.Hour, nil) }
	calls := map[string]func(context.Context) error{
		"Publish": func(ctx context.Context) error { return t.client.Publish(ctx, t.name, later()) },
		"Cancel":  func(ctx context.Context) error { return t.client.Cancel(ctx, t.name, later().ID) },
		"Stats": func(ctx context.Context) error {
			_, err := t.client.Stats(ctx, t.name)
			return err
		},
		"DeadLetters": func(ctx context.Context) error {
			for _, err := range t.client.DeadLetters(ctx, t.name, g.name) {
				return err
			}
			return nil
		},
		"Discard": func(ctx context.Context) error {
			_, err := t.client.Discard(ctx, t.name, g.name, later().ID)
			return err
		},
		"Open": func(ctx context.Context) error {
			backend, err := c.connect(ctx, Config{Namespace: c.namespace, Logger: c.log.logger()})
			if err != nil {
				return err
			}
			return backend.Close()
		},
		"Redrive": func(ctx context.Context) error {
			_, err := t.client.Redrive(ctx, t.name, g.name, later().ID)
			return err
		},
	}
	if hasOptional[driver.Pinger](c) {
		calls["Ping"] = t.client.Ping
	}
	if hasOptional[driver.Pauser](c) {
		calls["Pause"] = func(ctx context.Context) error { return t.client.Pause(ctx, t.name, g.name) }
	}
	if hasOptional[driver.Lister](c) {
		calls["Waiting"] = func(ctx context.Context) error {
			_, err := listWaiting(ctx, t.client, t.name, delay.Filter{})
			return err
		}
	}
	try := func(name string, allowed time.Duration) error {
		ctx, cancel := context.WithTimeout(c.ctx, allowed)
		defer cancel()
		if err := calls[name](ctx); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		return nil
	}
	allWork := func() {
		for _, name := range slices.Sorted(maps.Keys(calls)) {
			c.eventually(100*time.Millisecond, func() error { return try(name, 5*deadline) })
		}
	}

	for _, o := range outages {
		c.joinOutage(o, allWork, func() {
			var running sync.WaitGroup
			for name := range calls {
				running.Go(func() {
					began := time.Now()
					err := try(name, deadline)
					if err == nil {
						c.Errorf("%s succeeded while the broker was away (%s)", name, o.name)
					}
					if took := time.Since(began); took > deadline+looseLateness+2*c.stalls.longest(began, time.Now()) {
						c.Errorf("%s took %v with a deadline of %v, while the broker was away (%s)", name, took, deadline, o.name)
					}
				})
			}
			returned := make(chan struct{})
			go func() {
				running.Wait()
				close(returned)
			}()
			receive(c, "calls whose deadline has passed", returned)
		})
		allWork()
	}
	c.await(c.timeline.outagesEnd)
}

// slowConnections allows no duplicates, since no connection is cut and no call fails.
func slowConnections(c *check) {
	c.awaitOutages(c.timeline.slowness)
	t := c.newTopic()
	g := t.group("g")
	g.join(succeed)
	c.joinOutage(c.timeline.slowness, func() {
		g.expect(once, t.publish(series("published before", 100, time.Now(), 20*time.Millisecond)...)...)
	}, func() {
		g.expect(once, t.publish(series("published slowly", 100, time.Now(), 10*time.Millisecond)...)...)
		g.await()
	})
}

// truncatedLog has the broker lose records that a running and a stopped group have
// read, and then store more than it lost, so that their offsets are valid again.
func truncatedLog(c *check) {
	c.needs("Truncate", c.harness.Truncate != nil)
	o := c.awaitOutages(c.timeline.kill)[0]
	log := &logRecorder{parent: c.log}
	t := c.topicOn(c.ownClient(Config{Namespace: c.spareNamespace, Logger: log.logger()}), c.newTopicName())
	c.namespace = c.spareNamespace
	running, stopped := t.group("running"), t.group("stopped")
	second := stopped.start(succeed)
	c.awaitJoined(running.start(succeed), second)
	publish := func(msgs ...delay.Message) {
		running.expect(atLeastOnce, t.publish(msgs...)...)
		stopped.expect(atLeastOnce, msgs...)
	}
	const before = 12
	publish(dueNow("before the truncation", before)...)
	t.cancel(series("unknown", 5, time.Now(), 0)...)
	running.await()
	stopped.await()
	second.stop()

	c.joinOutage(o, func() {
		ctx, cancel := c.call()
		defer cancel()
		c.must("the harness's Truncate", c.harness.Truncate(ctx, c.namespace))
	}, func() {})
	c.await(c.timeline.outagesEnd)

	publish(mixedDelays("after the truncation", 4*(before+int(t.probes)))...)
	c.beforeDue(cancelMargin, func(due time.Time) { t.cancel(t.publish(series("cancelled", 5, due, 0)...)...) }, t)
	running.await()
	stopped.start(succeed)
	stopped.await()
	c.awaitLog(log, regexp.MustCompile(`level=ERROR`))
}
