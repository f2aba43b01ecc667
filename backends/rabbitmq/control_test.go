package rabbitmq

import (
	"context"
	"fmt"
	"net/url"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/amqpconn"
	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine/controltest"
	"github.com/anydelay/anydelay/internal/testkit/broker"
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
	queue := r.names.group(r.topic, testGroup)
	await := func(good func(amqp.Queue) bool) {
		t.Helper()
		eventually(t, func() error {
			return onChannel(r.server.URL(), func(ch *amqp.Channel) error {
				state, err := ch.QueueDeclarePassive(queue, true, false, false, false, nil)
				if err == nil && !good(state) {
					err = fmt.Errorf("the queue has %d messages and %d consumers", state.Messages, state.Consumers)
				}
				return err
			})
		})
	}
	c := r.join(succeed)
	must(t, r.Pause(r.ctx, r.topic, testGroup))
	r.publish(0, numbered("", count)...)
	await(func(q amqp.Queue) bool { return q.Messages == count && q.Consumers == 0 })
	c.stop()

	must(t, r.Resume(r.ctx, r.topic, testGroup))
	<-r.consume(succeed, delay.Rate(1, time.Hour)).deliveries
	await(func(q amqp.Queue) bool { return q.Messages >= count-4 })
}
