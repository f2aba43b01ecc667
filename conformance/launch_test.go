package conformance

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/internal/shared/handling"
)

// child runs a task in a goroutine. Killing it cuts it off from the broker and the suite.
func (b *modelBroker) child(config Config, t task, onEvent func(event)) (*process, error) {
	connection := b.open(config)
	ctx, stop := context.WithCancel(handling.WithNewProcess(context.Background()))
	p := &process{finish: stop, done: make(chan struct{})}
	var mu sync.Mutex
	whileAlive := func(f func()) {
		mu.Lock()
		defer mu.Unlock()
		if !isClosed(p.done) {
			f()
		}
	}
	p.terminate = func() {
		connection.killedAt.Store(new(time.Now()))
		if t.Group == "" {
			b.happened(publisherDied)
		} else {
			b.happened(consumerDied)
		}
		whileAlive(func() { close(p.done) })
		stop()
	}
	go func() {
		client := apply[client](b.client, delay.New(connection, delay.WithLogger(slog.New(slog.DiscardHandler))))
		defer client.Close()
		err := t.perform(ctx, client, func(e event) { whileAlive(func() { onEvent(e) }) }, p.terminate)
		whileAlive(func() {
			p.err = err
			close(p.done)
		})
	}()
	return p, nil
}

// relay has nothing to move, but its death can lose messages.
func (b *modelBroker) relay(string) (*process, error) {
	p := &process{done: make(chan struct{})}
	p.terminate = func() {
		b.set(healthy, b.relayForgets)
		close(p.done)
	}
	return p, nil
}

// inProcess makes a client's consumers part of a process of the model. In the test's real process,
// one bubble's search for a poison message would hold up the handlers of all the others.
type inProcess struct {
	client
	process context.Context
}

func (p inProcess) Consume(ctx context.Context, topic string, h delay.Handler, opts ...delay.ConsumeOption) error {
	return p.client.Consume(withValuesOf{ctx, p.process}, topic, h, opts...)
}

// withValuesOf is a context that also has another's values.
type withValuesOf struct {
	context.Context
	other context.Context
}

func (c withValuesOf) Value(key any) any {
	if value := c.Context.Value(key); value != nil {
		return value
	}
	return c.other.Value(key)
}
