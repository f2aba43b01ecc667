package delay

import (
	"context"
	"log/slog"
	"math"
	"math/rand/v2"
	"slices"
	"time"
)

// Option configures a [Client].
type Option func(*clientConfig)

type clientConfig struct{ logger *slog.Logger }

func newClientConfig(opts []Option) clientConfig {
	var config clientConfig
	for _, opt := range opts {
		opt(&config)
	}
	if config.logger == nil {
		config.logger = slog.Default()
	}
	return config
}

// WithLogger sets where outages, failed attempts, dead letters and warnings
// about the broker's settings are logged. The default is slog.Default.
func WithLogger(l *slog.Logger) Option {
	return func(c *clientConfig) { c.logger = l }
}

// ConsumeOption configures one Consume call. A wrong value makes it return [ErrInvalid].
type ConsumeOption func(*consumeConfig)

type consumeConfig struct {
	group        string
	concurrency  int
	maxAttempts  int
	backoff      func(attempt int) time.Duration
	drainTimeout time.Duration

	handlerTimeout time.Duration // 0 is none
	maxCrashes     *int          // nil is the default
	rate           *rate
	onDead         []func(context.Context, DeadLetter)
	onReady        []func(bool)
}

const defaultMaxCrashes = 3

// crashLimit returns after how many crashes a message is a dead letter, or false for never.
func (c consumeConfig) crashLimit() (int, bool) {
	if c.maxCrashes != nil {
		return *c.maxCrashes, *c.maxCrashes < math.MaxInt32
	}
	return defaultMaxCrashes, c.maxAttempts < math.MaxInt32
}

// rate is how many handlers a group may start in a period.
type rate struct {
	count int
	per   time.Duration
}

// maxRateInterval bounds how long a backend must remember a group's last start.
const maxRateInterval = 24 * time.Hour

func (r *rate) check() error {
	switch {
	case r == nil:
	case r.count < 1 || r.per <= 0:
		return invalidf("Rate is %d per %s; both must be positive", r.count, r.per)
	case r.per/time.Duration(r.count) > maxRateInterval:
		return invalidf("Rate is %d per %s; it must be at least one a day", r.count, r.per)
	}
	return nil
}

func newConsumeConfig(opts []ConsumeOption) (consumeConfig, error) {
	config := consumeConfig{
		group:        "default",
		concurrency:  16,
		maxAttempts:  80,
		backoff:      defaultBackoff,
		drainTimeout: 15 * time.Second,
	}
	for _, opt := range opts {
		opt(&config)
	}
	switch {
	case config.concurrency < 1:
		return config, invalidf("Concurrency is %d; it must be at least 1", config.concurrency)
	case config.maxAttempts < 1:
		return config, invalidf("MaxAttempts is %d; it must be at least 1", config.maxAttempts)
	case config.backoff == nil:
		return config, invalidf("Backoff is nil")
	case config.drainTimeout < 0:
		return config, invalidf("DrainTimeout is %s; it must not be negative", config.drainTimeout)
	case config.handlerTimeout < 0:
		return config, invalidf("HandlerTimeout is %s; it must not be negative", config.handlerTimeout)
	case config.maxCrashes != nil && *config.maxCrashes < 1:
		return config, invalidf("MaxCrashes is %d; it must be at least 1", *config.maxCrashes)
	case slices.ContainsFunc(config.onDead, func(f func(context.Context, DeadLetter)) bool { return f == nil }):
		return config, invalidf("OnDead is nil")
	case slices.ContainsFunc(config.onReady, func(f func(bool)) bool { return f == nil }):
		return config, invalidf("OnReady is nil")
	}
	config.concurrency = min(config.concurrency, math.MaxInt32/4) // keeps the window's sums from overflowing
	return config, config.rate.check()
}

// Group sets the consumer group; the default is "default". Consumers of one
// group share the messages, and each group gets them all. A group exists from
// its first Consume or [Client.CreateGroup] until [Client.DeleteGroup], and collects
// messages while none of its consumers runs.
func Group(name string) ConsumeOption {
	return func(c *consumeConfig) { c.group = name }
}

// Concurrency sets how many handlers may run at once; the default is 16.
func Concurrency(n int) ConsumeOption {
	return func(c *consumeConfig) { c.concurrency = n }
}

// MaxAttempts sets after how many failures a message becomes a dead letter.
// The default is 80, which takes about three days with the default backoff.
func MaxAttempts(n int) ConsumeOption {
	return func(c *consumeConfig) { c.maxAttempts = n }
}

// Backoff sets the wait after a failed attempt, given its number from 1; f is
// called concurrently. The default starts at 1 s and triples up to 1 h, less up
// to a tenth at random. It also stands in for a call of f that panics.
func Backoff(f func(attempt int) time.Duration) ConsumeOption {
	return func(c *consumeConfig) { c.backoff = f }
}

// DrainTimeout sets how long running handlers may go on once Consume is ending,
// before their contexts end and their messages are handed back. What they leave of
// it is time for a slow broker to record their outcomes. The default is 15 s.
func DrainTimeout(d time.Duration) ConsumeOption {
	return func(c *consumeConfig) { c.drainTimeout = d }
}

// HandlerTimeout ends a handler's context after d. Any error that the handler then returns counts
// as a failure, and nil still settles the message. A handler that ignores its context keeps its
// message and its place among the [Concurrency], and is logged. The default, 0, is no timeout.
func HandlerTimeout(d time.Duration) ConsumeOption {
	return func(c *consumeConfig) { c.handlerTimeout = d }
}

// MaxCrashes sets after how many deaths of a process, in which it was running alone, a message
// becomes a dead letter. Finding the message takes up to three deaths more. The default is 3.
// From math.MaxInt32 on it means never, as does the default if [MaxAttempts] is that high.
func MaxCrashes(n int) ConsumeOption {
	return func(c *consumeConfig) { c.maxCrashes = &n }
}

// Rate lets the whole group start n handlers per period, evenly spread, retries included.
// Give each of its consumers the same. The rate must be at least one a day. The default is no limit.
func Rate(n int, per time.Duration) ConsumeOption {
	return func(c *consumeConfig) { c.rate = &rate{n, per} }
}

// OnDead calls f for each message that this consumer makes a dead letter, once the broker has it.
// Calls are made one at a time, and their context ends with the drain time. A crash can lose one,
// so [Client.DeadLetters] is the record. Each use of this option adds a function.
func OnDead(f func(context.Context, DeadLetter)) ConsumeOption {
	return func(c *consumeConfig) { c.onDead = append(c.onDead, f) }
}

// OnReady calls f with true once the consumer has joined its group, and with false when it is cut off
// from the broker or stops, and so on in turn. A paused group's consumer is ready. f must not block.
// Each use of this option adds a function.
func OnReady(f func(ready bool)) ConsumeOption {
	return func(c *consumeConfig) { c.onReady = append(c.onReady, f) }
}

func defaultBackoff(attempt int) time.Duration {
	return exponential(time.Second, 3, time.Hour, attempt)
}

// exponential returns first × factor^(attempt-1), at most longest, with jitter.
func exponential(first time.Duration, factor float64, longest time.Duration, attempt int) time.Duration {
	wait := min(float64(first)*math.Pow(factor, float64(attempt-1)), float64(longest))
	return time.Duration(wait * (1 - rand.Float64()/10))
}
