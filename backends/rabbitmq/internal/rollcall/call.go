package rollcall

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/amqpconn"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/topology"
)

// A call is repeated for the clients that have joined since, and given up after maxCalls.
const (
	callInterval = 500 * time.Millisecond
	maxCalls     = 8
)

// Call adds up what the clients report of a subject. It is complete if they all have answered. If not, it logs why.
func Call(ctx context.Context, ns *topology.Namespace, subject string) (sum Report, complete bool, err error) {
	conn, err := ns.Connect(ctx, ns.Client.Consuming)
	if err != nil {
		return Report{}, false, err
	}
	c := caller{ns: ns, conn: conn, call: call{Subject: subject, ReplyTo: rand.Text()}, answers: map[string]Report{}}
	err = c.run(ctx)
	for _, report := range c.answers {
		sum.add(report)
	}
	if errors.Is(err, errSilent) || errors.Is(err, amqpconn.ErrBlocked) || amqpconn.IsRefusal(err) {
		ns.Logger.Warn("consumers, and what they hold, cannot be counted", "cause", err)
		return sum, false, nil
	}
	return sum, err == nil, err
}

var errSilent = errors.New("a client is frozen, or its machine is cut off")

type caller struct {
	ns      *topology.Namespace
	conn    *amqpconn.Conn
	call    call
	inbox   amqpconn.Consumer // zero before the first call
	answers map[string]Report // by client
}

func (c *caller) run(ctx context.Context) error {
	for calls := 0; ; calls++ {
		clients, err := c.ns.CountConsumers(ctx, c.conn, c.ns.Clients())
		switch {
		case err != nil || len(c.answers) >= clients:
			return err
		case calls == maxCalls:
			return fmt.Errorf("%d of %d clients have answered: %w", len(c.answers), clients, errSilent)
		case calls == 0:
			c.inbox, err = c.conn.OpenConsumer(ctx, func(ch *amqpconn.Channel) (amqpconn.Consumer, error) {
				return c.ns.OpenInbox(ch, c.call.ReplyTo, c.call.ReplyTo)
			})
			if err != nil {
				return err
			}
			defer c.inbox.Channel.CloseAsync()
		}
		if err := c.send(ctx); err != nil {
			return err
		}
		if err := c.collect(ctx, clients); err != nil {
			return err
		}
	}
}

func (c *caller) send(ctx context.Context) error {
	body, err := json.Marshal(c.call)
	if err != nil {
		return err
	}
	conn, err := c.ns.Client.Marking.Get(ctx)
	if err != nil {
		return err
	}
	limited, cancel := context.WithTimeout(ctx, callInterval)
	defer cancel()
	err = conn.PublishAsync(c.ns.ToInboxes(callsKey, body)).Wait(limited)
	if errors.Is(err, amqpconn.ErrNacked) || limited.Err() != nil {
		return context.Cause(ctx) // an inbox has gone with its client or its node, and the others have the call
	}
	return err
}

// collect waits a while for that many clients to have answered.
func (c *caller) collect(ctx context.Context, clients int) error {
	timeout := time.After(callInterval + 2*c.conn.RoundTrip())
	for len(c.answers) < clients {
		select {
		case d, ok := <-c.inbox.Deliveries:
			if !ok {
				return c.inbox.Err()
			}
			var a answer
			if err := json.Unmarshal(d.Body, &a); err != nil {
				return fmt.Errorf("reading an answer to a roll call: %w", err)
			}
			c.answers[a.Client] = a.Report
		case <-timeout:
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}
