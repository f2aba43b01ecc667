package rabbitmq

import (
	"context"
	"log/slog"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/relay"
	"github.com/anydelay/anydelay/internal/logengine"
)

// RunRelay moves a namespace's messages from level to level, and on to their groups. Every
// consumer does that too, unless its URL has relay=off. It also checks long timers. Any number of
// relays may run. It takes the URL of delay.Open, and ignores its relay parameter.
// A nil logger means [slog.Default].
//
// It returns nil when the context ends. It outlasts outages, but returns an error if
// the broker does not answer at the start, or refuses to let it read.
func RunRelay(ctx context.Context, url string, logger *slog.Logger) error {
	config, err := configOf(url, logger)
	if err != nil {
		return err
	}
	return withRightScheme(RunRelayWithConfig(ctx, config), url, config)
}

// RunRelayWithConfig is [RunRelay] with a Config in place of a URL. It ignores NoRelay.
func RunRelayWithConfig(ctx context.Context, config Config) error {
	t, err := newTransport(ctx, config)
	if err == nil {
		backend := logengine.New(t, logengine.Config{Keep: t.ns.Keep, Logger: t.ns.Logger, HoldsLetters: true})
		defer backend.Close()
		r := t.startRelay()
		backend.CheckTimers()
		err = r.AwaitRefusal(ctx)
	}
	if ctx.Err() != nil {
		return nil
	}
	return err
}

// startRelay returns the transport's relay, which it starts if need be.
func (t *transport) startRelay() *relay.Relay {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.relay == nil {
		t.roll.Start()
		t.relay = relay.Start(t.sender, t.readGroupList, t.roll)
	}
	return t.relay
}

// FilterRelay implements [logengine.RelayHost].
func (t *transport) FilterRelay(filter logengine.Filter) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.relay != nil {
		t.relay.SetFilter(filter)
	}
}

func (t *transport) stopRelay() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.relay != nil {
		t.relay.Stop()
		t.relay = nil
	}
}
