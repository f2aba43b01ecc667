package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/relay"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/topology"
	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/logengine/ladder"
	"github.com/anydelay/anydelay/internal/testkit/broker"
)

// transportFixture is a transport without the engine, and a topic of its own.
type transportFixture struct {
	*fixture
	tr *transport
}

// ownNamespace returns a way to make fixtures in one new namespace. They need no control of
// the broker, so they take the one that the environment names, and leave nothing on it.
func ownNamespace(t *testing.T) func(*testing.T) transportFixture {
	namespace, pick := newName(), sharedBroker
	borrowed := os.Getenv(broker.RabbitMQ.Variable()) != ""
	if borrowed {
		pick = func(t *testing.T) *broker.Server { return broker.Shared(t, broker.RabbitMQ) }
	}
	server := pick(t)
	var mu sync.Mutex
	used := driver.Usage{Topics: []string{logengine.CheckTopic}, Groups: []string{testGroup}}
	open := func(t *testing.T) transportFixture {
		r := newFixture(t, server, namespace)
		config := r.config()
		config.NoRelay = true
		tr, err := newTransport(r.ctx, config)
		must(t, err)
		t.Cleanup(func() { must(t, tr.Close()) })
		mu.Lock()
		defer mu.Unlock()
		used.Topics = append(used.Topics, r.topic)
		return transportFixture{r, tr}
	}
	if first := open(t); borrowed {
		t.Cleanup(func() { must(t, first.tr.RemoveNamespace(context.Background(), used)) })
	}
	return open
}

func (r transportFixture) records(after time.Duration, bodies ...string) []envelope.Record {
	records := make([]driver.Record, len(bodies))
	for i, body := range bodies {
		records[i] = driver.Record{ID: driver.ID(delay.After(after, nil).ID), Payload: []byte(body)}
	}
	return envelope.New(r.topic, records)
}

func (r transportFixture) stored(writes []logengine.Write, err error) {
	r.t.Helper()
	must(r.t, err)
	for _, w := range writes {
		must(r.t, logengine.Await(r.ctx, w))
	}
}

func (r transportFixture) put(after time.Duration, bodies ...string) {
	r.t.Helper()
	r.stored(r.tr.Publish(r.ctx, r.topic, r.records(after, bodies...)))
}

func (r transportFixture) retry(g logengine.Group, after time.Duration, body string) {
	r.t.Helper()
	records := r.records(after, body)
	records[0].Group = g.Address()
	r.stored(g.Send(r.ctx, records))
}

// putAsFirstRelease neither lists the topic, nor indexes the records.
func (r transportFixture) putAsFirstRelease(after time.Duration, bodies ...string) {
	r.t.Helper()
	r.raw(func(ch *amqp.Channel) error {
		kept := r.names.kept(r.topic)
		_, err := ch.QueueDeclare(kept, true, false, false, false, amqp.Table{
			"x-queue-type": "quorum", "x-consumer-timeout": int64(1<<31 - 1), "x-delivery-limit": int64(1<<31 - 1),
			"x-dead-letter-exchange": r.names.aside(), "x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish",
		})
		return errors.Join(err, ch.QueueBind(kept, r.topic, r.names.of("ungrouped"), false, nil), ch.ExchangeDeclare(kept, "fanout", true, false, false, false, nil))
	})
	conn, err := r.tr.ns.Client.Publishing.Get(r.ctx)
	must(r.t, err)
	r.stored(r.tr.ns.PublishRouted(r.ctx, conn, r.topic, r.records(after, bodies...)))
}

func (r transportFixture) group() logengine.Group {
	r.t.Helper()
	g, err := logengine.EnsureGroup(r.ctx, r.tr, r.topic, testGroup)
	must(r.t, err)
	must(r.t, g.Declare(r.ctx))
	return g
}

func (r transportFixture) scan() (bodies []string) {
	r.t.Helper()
	must(r.t, r.tr.Scan(r.ctx, []string{r.topic}, func(_ context.Context, page []envelope.Record) error {
		require.LessOrEqual(r.t, len(page), 1000)
		for _, record := range page {
			bodies = append(bodies, string(record.Payload))
		}
		return nil
	}))
	return bodies
}

func (r transportFixture) awaitBacklog(g logengine.Group, want logengine.Backlog) {
	r.t.Helper()
	eventually(r.t, func() error {
		if got, err := r.tr.Backlog(r.ctx, r.topic, g, nil); err != nil || got != want {
			return errors.Join(err, fmt.Errorf("the backlog is %+v, want %+v", got, want))
		}
		return nil
	})
}

func (r transportFixture) receive(receiver logengine.Receiver, count int) (deliveries []logengine.Delivery) {
	r.t.Helper()
	for len(deliveries) < count {
		more, err := receiver.Receive(r.ctx, driver.Limit{Records: count - len(deliveries), Bytes: 1 << 20})
		must(r.t, err)
		deliveries = append(deliveries, more...)
	}
	return deliveries
}

func sameBodies(t *testing.T, want, got []string) {
	t.Helper()
	require.Equal(t, slices.Sorted(slices.Values(want)), slices.Sorted(slices.Values(got)))
}

// The cases share a namespace. Those that count or damage all of it are not parallel, and so come first.
func TestInventory(t *testing.T) {
	t.Parallel()
	open := ownNamespace(t)

	t.Run("WhatTheFirstReleasePublishedIsCounted", func(t *testing.T) {
		r, second, fresh := open(t), open(t), open(t)
		wantUnlisted := func(r transportFixture, want int64) {
			t.Helper()
			eventually(t, func() error {
				if got, err := r.tr.Unlisted(r.ctx, r.topic); err != nil || got != want {
					return errors.Join(err, fmt.Errorf("%d are unlisted, want %d", got, want))
				}
				return nil
			})
		}
		wantKnown := func(r transportFixture, wantExists, wantNamed bool) {
			t.Helper()
			exists, err := r.tr.Exists(r.ctx, r.topic)
			must(t, err)
			topics, err := r.tr.Topics(r.ctx)
			must(t, err)
			require.Equal(t, [2]bool{wantExists, wantNamed}, [2]bool{exists, slices.Contains(topics, r.topic)})
		}
		wantUnlisted(fresh, 0)
		require.Empty(t, fresh.scan())
		fresh.awaitBacklog(nil, logengine.Backlog{})
		must(t, fresh.tr.DropDue(fresh.ctx, fresh.topic))
		wantKnown(fresh, false, false)
		fresh.put(time.Hour, "a", "b")
		wantKnown(fresh, true, true)

		r.putAsFirstRelease(time.Hour, "1", "2", "3")
		wantKnown(r, true, false)
		wantUnlisted(r, 3)
		r.put(time.Hour, "4")
		wantKnown(r, true, true)
		wantUnlisted(r, 3)
		wantUnlisted(fresh, 0)
		sameBodies(t, []string{"4"}, r.scan())

		must(t, second.tr.appendGroupEvent(r.ctx, second.topic, testGroup, groupCreated, 0))
		wantKnown(second, true, true)
		wantUnlisted(r, topology.Unknown)
	})

	t.Run("ADeletedStreamIsRestoredAndRepeatsNothing", func(t *testing.T) {
		r := open(t)
		r.deleteQueue(r.names.index(5))
		require.Empty(t, r.scan())
		r.awaitLog("ERROR", "index was deleted")
		r.put(365*day+time.Hour, "once")
		sameBodies(t, []string{"once"}, r.scan())
		r.wantCount(r.levelOf(365*day), 1)
	})

	t.Run("TheIndexAloneConfirmsNoBundle", func(t *testing.T) {
		r := open(t).bundling()
		conn, err := r.tr.ns.Client.Publishing.Get(r.ctx)
		must(t, err)
		must(t, r.tr.ns.EnsureIndexRoutes(r.ctx, conn))
		r.put(20*day, "on", "a level")
		r.wantCount(r.levelOf(20*day), 1)

		// A bundle whose level is gone, or for a burst was never declared, comes early.
		r.deleteQueue(r.levelOf(5 * day))
		r.put(5*day, "fell", "through")
		r.wantCount(r.names.relay(), 1)
		burst := r.records(time.Hour, "a burst")
		message := r.tr.ns.ToRelay(ladder.Level(time.Hour), true, relay.Pack(r.topic, []*envelope.Record{&burst[0]})[0])
		must(t, conn.PublishAsync(r.tr.ns.AlsoToIndex(message, 1, r.topic)).Wait(r.ctx))
		r.wantCount(r.names.of("relay", "bulk"), 1)

		r.put(time.Minute, "alone")
		sameBodies(t, []string{"on", "a level", "fell", "through", "a burst", "alone"}, r.scan())
	})

	t.Run("ScanHasWhatIsAhead", func(t *testing.T) {
		t.Parallel()
		r, neighbour := open(t), open(t)
		want := numbered("in one batch ", 1100)
		r.put(2*time.Hour, want...)
		for _, body := range numbered("alone ", 100) { // more entries than a page, and then a run of another topic's
			r.put(2*time.Hour, body)
			want = append(want, body)
		}
		for range 20 {
			neighbour.put(2*time.Hour, "another topic's")
		}
		for _, after := range []time.Duration{4 * time.Minute, day, 9 * day, 50 * day, 100 * day, 3650 * day} {
			r.put(after, after.String())
			want = append(want, after.String())
		}
		r.put(0, "due")
		r.put(50*time.Millisecond, "due by then")
		r.raw(func(ch *amqp.Channel) error {
			return publishRaw(ch, "", r.names.index(0), amqp.Table{labelHeader: r.topic}, []byte("foreign"))
		})
		deleted := r.group()
		r.retry(deleted, time.Hour, "for a deleted group")
		must(t, deleted.Delete(r.ctx))
		r.retry(r.group(), time.Hour, "a retry")
		sameBodies(t, append(want, "a retry"), r.scan())
		r.awaitLog("ERROR", "foreign", r.names.index(0))

		newer := envelope.Format{Kind: "adb", Version: 2}.Append(nil, func(b []byte) []byte { return b })
		r.raw(func(ch *amqp.Channel) error {
			return publishRaw(ch, "", r.names.index(0), amqp.Table{labelHeader: r.topic}, newer)
		})
		require.ErrorIs(t, r.tr.Scan(r.ctx, []string{r.topic}, func(context.Context, []envelope.Record) error { return nil }), envelope.ErrNewer)
		require.Len(t, neighbour.scan(), 20)
	})

	t.Run("ScanHasChecksThatAreDue", func(t *testing.T) {
		t.Parallel()
		r := open(t)
		r.topic = logengine.CheckTopic
		records := r.records(0, "a week overdue", "nine days overdue")
		records[0].At, records[1].At = records[0].At.Add(-7*day), records[1].At.Add(-9*day)
		r.stored(r.tr.Publish(r.ctx, r.topic, records))
		sameBodies(t, []string{"a week overdue"}, r.scan())
	})

	t.Run("BacklogCountsWhatConsumersHold", func(t *testing.T) {
		t.Parallel()
		r, other := open(t), open(t)
		other.topic = r.topic
		r.put(0, "1", "2", "3")
		r.awaitBacklog(nil, logengine.Backlog{Due: 3, Late: -1, Unfinished: 3})
		g := r.group()
		r.awaitBacklog(nil, logengine.Backlog{})
		r.awaitBacklog(g, logengine.Backlog{Due: 3, Late: -1, Unfinished: 3})

		busy, err := other.group().Join(r.ctx)
		must(t, err)
		idle, err := g.Join(r.ctx) // like a paused one, it has no AMQP consumer
		must(t, err)
		held := other.receive(busy, 3)
		r.awaitBacklog(g, logengine.Backlog{Unfinished: 3, Consumers: 2})
		must(t, busy.Ack(r.ctx, held))
		must(t, errors.Join(busy.Close(r.ctx), idle.Close(r.ctx)))
		r.awaitBacklog(g, logengine.Backlog{})

		r.raw(func(ch *amqp.Channel) error {
			_, err := ch.Consume(r.names.group(r.topic, testGroup), "of the first release", false, false, false, false, nil)
			r.awaitBacklog(g, logengine.Backlog{Unfinished: -1, Consumers: 1})
			return err
		})
	})

	t.Run("DropDueEmptiesTheQueues", func(t *testing.T) {
		t.Parallel()
		r := open(t)
		r.put(0, "kept")
		g := r.group()
		r.put(0, "due")
		r.stored(g.Bury(r.ctx, r.records(0, "dead")))
		must(t, r.tr.DropDue(r.ctx, r.topic))
		stats, err := r.tr.Stats(r.ctx, r.topic)
		must(t, err)
		require.Equal(t, []driver.GroupStats{{Name: testGroup, Retrying: -1}}, stats.Groups)
	})

	t.Run("AMoverComesFirst", func(t *testing.T) {
		t.Parallel()
		r := open(t)
		g := r.group()
		consumer, err := g.Join(r.ctx)
		must(t, err)
		mover, err := r.tr.JoinFirst(r.ctx, g)
		must(t, err)
		const count = 10
		got := make(chan logengine.Receiver, 2)
		for _, receiver := range []logengine.Receiver{consumer, mover} {
			go func() {
				for received := 0; received < count; {
					deliveries, err := receiver.Receive(r.ctx, driver.Limit{Records: count, Bytes: 1 << 20})
					if received += len(deliveries); err != nil {
						return
					}
				}
				got <- receiver
			}()
		}
		eventually(t, func() error {
			if _, readers, err := r.tr.ns.CountReady(r.ctx, r.names.group(r.topic, testGroup)); err != nil || readers != 2 {
				return errors.Join(err, fmt.Errorf("the queue has %d consumers", readers))
			}
			return nil
		})
		wantTaker := func(want logengine.Receiver) {
			t.Helper()
			select {
			case receiver := <-got:
				require.Same(t, want, receiver)
			case <-time.After(waitTimeout):
				t.Fatal("neither receiver got all the records")
			}
		}
		r.put(0, numbered("", count)...)
		wantTaker(mover)
		r.awaitBacklog(g, logengine.Backlog{Unfinished: count, Consumers: 1})
		must(t, mover.Close(r.ctx))
		wantTaker(consumer)
		must(t, consumer.Close(r.ctx))
	})
}
