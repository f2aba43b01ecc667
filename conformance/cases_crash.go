package conformance

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/anydelay/anydelay/delay"
)

var atLeastOnceCases = []testCase{
	{"ManyCallers", manyCallers, noSlot},
	{"PublisherIsGone", publisherIsGone, short},
	{"PublisherKilled", publisherKilled, short | noSlot | killsProcesses},
	{"ConsumerKilled", consumerKilled, noSlot | killsProcesses},
	{"RelayKilled", relayKilled, noSlot},
	{"BrokerKilledUnderLoad", func(c *check) { underLoad(c, c.timeline.kill) }, short | noSlot},
	{"BrokerKilledWhileMessagesWait", func(c *check) { downWhileMessagesWait(c, c.timeline.kill) }, short | noSlot},
	{"BrokerStoppedWhileMessagesWait", brokerStoppedWhileMessagesWait, noSlot},
	{"TruncatedLog", truncatedLog, noSlot},
}

func manyCallers(c *check) {
	const callers, each = 32, 32
	t := c.newTopic()
	g := t.group("g")
	g.join(succeed)
	errs := make([]error, callers)
	c.runBulk(func() {
		var running sync.WaitGroup
		for i := range callers {
			msgs := mixedDelays(fmt.Sprint("from caller ", i), each)
			g.expect(once, msgs...)
			running.Go(func() {
				for j := 0; j < each && errs[i] == nil; j += 4 {
					ctx, cancel := c.call()
					errs[i] = t.client.Publish(ctx, t.name, msgs[j:j+4]...)
					cancel()
				}
			})
		}
		running.Wait()
	})
	c.must("Publish", errors.Join(errs...))
}

func publisherIsGone(c *check) {
	t := c.newTopic()
	g := t.group("g")
	publisher := c.ownClient(Config{})
	g.expect(once, t.via(publisher).publish(mixedDelays("outlives its publisher", 50)...)...)
	c.must("Close", publisher.Close())
	g.start(succeed)
}

func publisherKilled(c *check) {
	c.needs("URL", c.harness.URL != nil)
	t := c.newTopic()
	g := t.group("g")
	g.join(succeed)
	p := t.startPublisherChild(Config{Namespace: c.namespace})
	p.awaitAcknowledged(100)
	c.kill(p.process)
	p.expectIn(g, atLeastOnce, maybe)
}

// consumerKilled kills a consumer that has finished some messages, is in the
// middle of others, and has fetched yet more. All settings are the defaults.
func consumerKilled(c *check) {
	c.needs("URL", c.harness.URL != nil)
	t := c.newTopic()
	g := t.group("g")
	victim := g.startChild(Config{Namespace: c.namespace}, task{HangAfter: 20})
	defer c.kill(victim.process)
	c.awaitJoined(victim.consumer, g.start(working(50*time.Millisecond)))

	var msgs []delay.Message
	c.eventually(100*time.Millisecond, func() error {
		if victim.hanging.Load() > 0 {
			return nil
		}
		msgs = append(msgs, t.publish(dueNow("due before the kill", 40)...)...)
		return errors.New("one of two consumers gets next to nothing")
	})
	g.expect(atLeastOnce, t.publish(mixedDelays("waiting at the kill", 100)...)...)
	c.kill(victim.process)
	killed := time.Now()
	c.idle()
	g.expect(atLeastOnce, msgs...)
	g.await()

	var f findings
	var slowest time.Duration
	for _, m := range msgs {
		began := g.callsOf(m.ID)[0].Began
		slowest = max(slowest, began.Sub(killed))
		if began.Sub(killed) > takeoverLimit+2*c.stalls.longest(killed, began) {
			f.add(late, m.ID, "reached another consumer %v after the kill", began.Sub(killed))
		}
	}
	c.report(g.String(), f)
	c.Logf("the killed consumer's messages reached another within %v", slowest.Round(100*time.Millisecond))
}

func relayKilled(c *check) {
	c.needs("Relay", c.harness.Relay != nil)
	config := Config{Namespace: c.spareNamespace, NoRelay: true}
	c.namespace = config.Namespace
	t := c.topicOn(c.ownClient(config), c.newTopicName())
	g := t.group("g")
	relay := c.startRelay(config.Namespace)
	g.join(succeed)

	p := t.startPublisher()
	g.expect(atLeastOnce, t.publish(series("through the first relay", 10, time.Now().Add(ladderDelay), 0)...)...)
	g.await()
	c.kill(relay)
	g.expect(atLeastOnce, t.publish(series("while no relay runs", 50, time.Now().Add(ladderDelay), 50*time.Millisecond)...)...)
	c.must("the publisher", p.stop())
	p.expectIn(g, atLeastOnce, maybe)
	c.startRelay(config.Namespace)
}
