package conformance

import (
	"context"
	"log/slog"
	"os/exec"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

// Harness tells the suite how to reach one broker, and how to inject faults. It needs
// Open or URL. A case that needs a field which is nil is skipped, and says so.
// Every function may be called from several goroutines, so it reports a failure
// as an error. Later versions may add fields.
type Harness struct {
	// Open returns a new connection to a namespace. Backends opened on one
	// namespace see the same messages, and closing one leaves the others working.
	// If Open is nil, the suite opens the URL.
	Open func(ctx context.Context, c Config) (driver.Backend, error)

	// URL returns what another process passes to delay.Open to reach the same
	// namespace. The suite then kills publishers and consumers, which are copies
	// of the test binary: its TestMain must begin with [ServeChild].
	URL func(c Config) string

	// RequireOptional makes a case fail, and not be skipped, if the backend lacks one
	// of package driver's optional interfaces, as it does behind a wrapper without Unwrap.
	RequireOptional bool

	// Relay returns a command, not yet started, that moves a namespace's messages
	// towards their due time until it is killed. Leave it nil if the broker needs no relay.
	Relay func(namespace string) *exec.Cmd

	// Kill ends the broker as kill -9 does. Undoing it starts the broker again
	// with its data and address, and waits until it answers.
	Kill Fault
	// Stop is like Kill, but lets the broker shut down cleanly.
	Stop Fault
	// Cut closes every connection to the broker, and refuses new ones until undone.
	Cut Fault
	// Slow delays all traffic by about 100 ms until undone.
	Slow Fault
	// Silence makes every connection swallow its traffic without closing. Once it
	// is undone new connections work, and the old ones stay silent for good.
	Silence Fault

	// Truncate, for a broker whose clients keep offsets into logs, makes the next
	// Kill empty the logs of a namespace's messages and cancels, as a power cut can.
	// Offsets that were committed stay. It is called while the broker is up.
	Truncate func(ctx context.Context, namespace string) error

	// The next four are like Open, but for a client that the broker serves badly.
	// They must not affect other clients.

	// SlowLink also returns a fault that delays this client's traffic by 400 ms each way.
	SlowLink func(ctx context.Context, c Config) (driver.Backend, Fault, error)
	// RefusePart also returns a fault under which the broker stores only part of a
	// batch that this client publishes on the topic, and refuses the rest for now.
	// The batch has messages that are due, delayed ones and named ones.
	RefusePart func(ctx context.Context, c Config, topic string) (driver.Backend, Fault, error)
	// OpenThrottled is for a client whose writes the broker holds to a quota of 100 kB a second.
	OpenThrottled func(ctx context.Context, c Config) (driver.Backend, error)
	// OpenLimited is for clients that together may have only a few connections: about
	// 20, and at most 200. They need not see the messages of other clients.
	OpenLimited func(ctx context.Context, c Config) (driver.Backend, error)

	// Litter writes records that no client could have written, directly on the
	// broker, in each place where a topic's messages wait. The group exists.
	Litter func(ctx context.Context, namespace, topic, group string) error
	// DeleteDestination deletes, directly on the broker, the place to which a
	// topic's messages go when they come due. The group exists and is not running.
	DeleteDestination func(ctx context.Context, namespace, topic, group string) error
}

// Config is what the suite asks of one connection. Later versions may add fields.
type Config struct {
	Namespace string
	Logger    *slog.Logger
	// Lease asks that the claims of a dead consumer expire after this long, where
	// that is a setting. Zero means the backend's default.
	Lease time.Duration
	// NoRelay asks that the client leave relaying to others. It is set only if
	// the harness has a Relay.
	NoRelay bool
}

// Fault begins a fault, and returns the function that ends it. The suite runs only one fault at a time
// among those that affect every client of the broker.
type Fault func(ctx context.Context) (undo func(context.Context) error, err error)
