package kafka

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/testkit/broker"
	"github.com/anydelay/anydelay/internal/testkit/controltest"
)

func TestControl(t *testing.T) {
	t.Parallel()
	s := shared(t)
	a, proxy := s.openApp(s.smallURL("relay", "off")), broker.ProxyForTest(t, s.Server)
	var used driver.Usage
	t.Cleanup(func() {
		ctx := context.Background()
		must(t, a.backend.RemoveNamespace(ctx, used))
		eventually(t, func() error {
			topics, err := a.transport.cluster.AllTopics(ctx)
			for name := range topics {
				if strings.HasPrefix(name, a.transport.config.Namespace+".") {
					return fmt.Errorf("the topic %s is left", name)
				}
			}
			return err
		})
	})
	used = controltest.Run(t, controltest.Broker{
		URL: a.url, Exclusive: true,
		CutURL: strings.Replace(a.url, s.Addr(), proxy.Addr(), 1), Cut: proxy.Cut, Restore: proxy.Restore,
		Delete: func(word string) error { return s.deleteTopic(t.Context(), a.transport.names.name("", word)) },
	})
}

func TestAPausedConsumerReadsNothingAhead(t *testing.T) {
	t.Parallel()
	const body = "waiting in the broker"
	var read atomic.Bool
	a := shared(t).newAppBehind(func(x *exchange) []byte {
		response := x.forward()
		if x.api == protocol.Fetch && bytes.Contains(response, []byte(body)) {
			read.Store(true)
		}
		return response
	}, "relay", "off")
	must(t, a.CreateGroup(t.Context(), a.topic, "default"))
	must(t, a.Pause(t.Context(), a.topic, "default"))
	in := a.listen()
	a.awaitLog("paused")
	waiting := a.publish(delay.After(0, []byte(body)))
	eventually(t, func() error {
		commits, err := a.transport.cluster.Coordinator(a.transport.names.consumers(a.ensureGroup().groupRecord)).AllCommitted(t.Context())
		if len(commits) == 0 {
			return errors.Join(err, errors.New("the consumer has no partition"))
		}
		return nil
	})
	if time.Sleep(time.Second); read.Load() {
		t.Error("the consumer fetched a record during the pause")
	}
	must(t, a.Resume(t.Context(), a.topic, "default"))
	if in.awaitOnce(waiting...); !read.Load() {
		t.Error("the test cannot see what is fetched")
	}
}

func TestControlTopicsMadeByHand(t *testing.T) {
	t.Parallel()
	a := shared(t).newAppBehind(topicPolicy(kafka.TopicAuthorizationFailed, "cleanup.policy"), "relay", "off")
	a.createListed(a.CreateGroup(t.Context(), a.topic, "default").Error())
	must(t, a.CreateGroup(t.Context(), a.topic, "default"))
	must(t, a.Pause(t.Context(), a.topic, "default"))
	must(t, a.Resume(t.Context(), a.topic, "default"))

	// A member that leaves with a record in hand makes it redelivered, which needs start entries.
	msgs, r := a.publish(delay.After(0, nil)), a.join()
	_, err := r.Receive(t.Context(), driver.Limit{Records: 1, Bytes: 1})
	must(t, err)
	must(t, r.Close(t.Context()))
	in := newInbox(t)
	stop := a.consume(a.topic, in.handle)
	in.awaitOnce(msgs...)
	a.awaitLog("WARN", "crashes", "grant this user Create")
	stop()

	reserve := func() error {
		_, err := a.backend.Reserve(t.Context(), a.topic, "default", driver.Reservation{From: time.Now(), Latest: time.Now()})
		return err
	}
	err = reserve()
	wantError(t, err, driver.ErrRefused, "3 topics with 3 partitions")
	a.createListed(fmt.Sprint(err))
	must(t, reserve())
}
