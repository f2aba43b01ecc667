package rabbitmq

import (
	"context"
	"fmt"
	"log/slog"
	"net/url"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/amqpconn"
	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/testkit/broker"
	"github.com/anydelay/anydelay/internal/testkit/controltest"
)

func TestControl(t *testing.T) {
	t.Parallel()
	r := newFixture(t, sharedBroker(t), newName())
	r.ctx = context.WithoutCancel(r.ctx) // for the cleanup
	b, err := New(r.ctx, r.config())
	must(t, err)
	var used driver.Usage
	t.Cleanup(func() {
		must(t, b.(driver.Housekeeper).RemoveNamespace(r.ctx, used))
		must(t, b.Close())
		if listed := r.ctl("list_exchanges", "name") + r.ctl("list_queues", "name"); strings.Contains(listed, string(r.names)) {
			t.Errorf("some of %s is left in:\n%s", r.names, listed)
		}
	})
	conn, err := amqp.Dial(r.server.URL())
	must(t, err)
	must(t, conn.Close())
	proxy, address := broker.ProxyForTest(t, r.server), r.url("relay", "off")
	used = controltest.Run(t, controltest.Broker{
		URL: address, CountsReleases: amqpconn.ReleasedBefore(conn.Properties, 4, 3),
		CutURL: strings.Replace(address, r.server.Addr(), proxy.Addr(), 1), Cut: proxy.Cut, Restore: proxy.Restore,
		Delete: func(word string) error {
			r.deleteQueue(r.names.of(word))
			return nil
		},
	})
}

func TestUserWhoMayNotDeclareControlStreams(t *testing.T) {
	t.Parallel()
	const user = "older"
	r := sharedFixture(t)
	r.ctl("add_user", user, user)
	older := "^" + sharedNamespace + ":(?!control$|rates|long-rates|starts)"
	r.ctl("set_permissions", user, older, older, older)
	must(t, r.dial(r.editedURL(func(u *url.URL) { u.User = url.UserPassword(user, user) })))
	must(t, r.CreateGroup(r.ctx, r.topic, testGroup))
	must(t, r.Pause(r.ctx, r.topic, testGroup))
	must(t, r.Resume(r.ctx, r.topic, testGroup))

	r.publish(0, "redelivered")
	queue := r.names.group(r.topic, testGroup)
	r.awaitCount(queue, 1)
	r.raw(func(ch *amqp.Channel) error {
		_, _, err := ch.Get(queue, false)
		return err
	})
	c := r.consume(succeed)
	c.expect("redelivered")
	r.awaitLog("WARN", "crashes", r.names.of("starts"))
	c.stop()

	r.publish(0, "limited")
	err := r.Consume(r.ctx, r.topic, succeed, delay.Group(testGroup), delay.Rate(10, time.Second))
	wantError(t, err, driver.ErrRefused, r.names.of("rates"), "permission")
}

func TestWhatWaitsStaysInTheQueue(t *testing.T) {
	t.Parallel()
	const count = 200
	r := sharedFixture(t)
	c := r.join(succeed)
	must(t, r.Pause(r.ctx, r.topic, testGroup))
	r.publish(0, numbered("", count)...)
	r.awaitQueue(func(q amqp.Queue) bool { return q.Messages == count && q.Consumers == 0 })
	c.stop()

	must(t, r.Resume(r.ctx, r.topic, testGroup))
	<-r.consume(succeed, delay.Rate(1, time.Hour)).deliveries
	r.awaitQueue(func(q amqp.Queue) bool { return q.Messages >= count-4 })
}

func TestABufferOutwaitsTheRateButNotForLong(t *testing.T) {
	t.Parallel()
	r := sharedFixture(t)
	b, err := driver.Open(r.ctx, r.url("relay", "off"), slog.Default())
	must(t, err)
	defer b.Close()
	sub, err := b.Subscribe(r.ctx, r.topic, testGroup)
	must(t, err)
	defer sub.Close(r.ctx)
	r.publish(0, "fetched", "buffered")
	var claims []*driver.Claim
	for len(claims) == 0 {
		claims, err = sub.Fetch(r.ctx, driver.Limit{Records: 1, Bytes: 1})
		must(t, err)
	}
	began := time.Now()
	for range 2 {
		_, err := b.(driver.RateKeeper).Reserve(r.ctx, r.topic, testGroup, driver.Reservation{From: began, Latest: began, Span: time.Hour})
		must(t, err)
	}
	must(t, sub.Settle(r.ctx, []driver.Outcome{{Claim: claims[0], Action: driver.Done}}))
	r.awaitQueue(func(q amqp.Queue) bool { return q.Messages == 1 && q.Consumers == 0 })
	if waited := time.Since(began); waited < 2*time.Second {
		t.Errorf("the buffer was requeued after %v", waited)
	}
}

// awaitQueue waits until the group's queue is as wanted.
func (r *fixture) awaitQueue(wanted func(amqp.Queue) bool) {
	r.t.Helper()
	eventually(r.t, func() error {
		return onChannel(r.server.URL(), func(ch *amqp.Channel) error {
			state, err := ch.QueueDeclarePassive(r.names.group(r.topic, testGroup), true, false, false, false, nil)
			if err == nil && !wanted(state) {
				err = fmt.Errorf("the queue has %d messages and %d consumers", state.Messages, state.Consumers)
			}
			return err
		})
	})
}
