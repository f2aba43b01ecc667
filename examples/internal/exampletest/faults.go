package exampletest

import (
	"context"
	"database/sql"
	"errors"
	"log/slog"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/anydelay/anydelay/backends/memory"
	"github.com/anydelay/anydelay/delay"
)

// ErrCrash ends an operation at the point where a crash would have.
var ErrCrash = errors.New("crashed")

// A Fault stands in for one call to the broker, which it may make or not.
type Fault func(call func() error) error

// CrashBefore fails without making the call.
func CrashBefore(func() error) error { return ErrCrash }

// CrashAfter makes the call and then fails.
func CrashAfter(call func() error) error { return errors.Join(call(), ErrCrash) }

// Client is an in-memory client whose calls can be given faults. It delivers
// every message twice at once, which every handler must tolerate.
type Client struct {
	*delay.Client
	t *testing.T

	// PublishFaults and CancelFaults are taken by the next calls, one each.
	PublishFaults, CancelFaults chan Fault
}

// NewClient returns a client that is closed when the test ends.
func NewClient(t *testing.T) *Client {
	c := &Client{
		Client: delay.New(memory.New(), delay.WithLogger(slog.New(slog.DiscardHandler))), t: t,
		PublishFaults: make(chan Fault, 8), CancelFaults: make(chan Fault, 8),
	}
	t.Cleanup(func() { assert.NoError(t, c.Close()) })
	return c
}

// Publish applies the next of PublishFaults, if there is one.
func (c *Client) Publish(ctx context.Context, topic string, msgs ...delay.Message) error {
	return WithNext(c.PublishFaults, func() error { return c.Client.Publish(ctx, topic, msgs...) })
}

// Cancel applies the next of CancelFaults, if there is one.
func (c *Client) Cancel(ctx context.Context, topic string, ids ...delay.ID) error {
	return WithNext(c.CancelFaults, func() error { return c.Client.Cancel(ctx, topic, ids...) })
}

// WithNext makes a call through the next of the faults, or directly if there is none.
func WithNext(faults chan Fault, call func() error) error {
	select {
	case fault := <-faults:
		return fault(call)
	default:
		return call()
	}
}

// Consume calls h twice, concurrently, for each delivery.
func (c *Client) Consume(ctx context.Context, topic string, h delay.Handler, opts ...delay.ConsumeOption) error {
	return c.Client.Consume(ctx, topic, func(ctx context.Context, d delay.Delivery) error {
		return Twice(func() error { return h(ctx, d) })
	}, opts...)
}

// Twice makes a call twice, concurrently.
func Twice(call func() error) error {
	var errs [2]error
	var both sync.WaitGroup
	for i := range errs {
		both.Go(func() { errs[i] = call() })
	}
	both.Wait()
	return errors.Join(errs[:]...)
}

// Scheduled counts the topic's messages that are not yet due.
func (c *Client) Scheduled(topic string) int {
	stats, err := c.Stats(context.Background(), topic)
	assert.NoError(c.t, err)
	return int(stats.Scheduled)
}

// Go runs a loop in the background until the test ends.
func Go(t *testing.T, loop func(context.Context) error) {
	var running sync.WaitGroup
	running.Go(func() { assert.NoError(t, loop(t.Context())) })
	t.Cleanup(running.Wait)
}

// BreakUpdates makes every update of a SQLite table fail, until it is repaired.
func BreakUpdates(t *testing.T, db *sql.DB, table string) (repair func()) {
	_, err := db.Exec(`CREATE TRIGGER broken BEFORE UPDATE ON ` + table + ` BEGIN SELECT RAISE(ABORT, 'crashed'); END`)
	assert.NoError(t, err)
	return func() {
		_, err := db.Exec(`DROP TRIGGER broken`)
		assert.NoError(t, err)
	}
}
