package delay_test

import (
	"context"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/anydelay/anydelay/backends/memory"
	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/testkit/bubble"
	_ "github.com/anydelay/anydelay/internal/testkit/seeded"
)

const topic = "orders"

// fixture is a client in fake time, on a memory backend whose calls a test can
// replace. A goroutine that outlives the client's Close fails the test.
type fixture struct {
	*testing.T
	*delay.Client
	backend *hookedBackend
	memory  driver.Backend
	logs    syncList[string]
	began   time.Time
}

func inFakeTime(t *testing.T, test func(r *fixture)) {
	t.Helper()
	bubble.Test(t, func(t *testing.T) {
		r := &fixture{T: t, memory: memory.New(), began: time.Now()}
		r.backend = &hookedBackend{Backend: r.memory}
		r.Client = delay.New(r.backend, delay.WithLogger(slog.New(slog.NewTextHandler(logWriter{&r.logs}, nil))))
		defer r.Close()
		test(r)
	})
}

func (r *fixture) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *fixture) elapsed() time.Duration { return time.Since(r.began) }

// advance moves the fake clock on, and waits until every goroutine is blocked again.
func (r *fixture) advance(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func (r *fixture) publish(msgs ...delay.Message) {
	r.Helper()
	r.must(r.Publish(r.Context(), topic, msgs...))
}

// consume runs a consumer until stop, which returns what Consume did.
func (r *fixture) consume(h delay.Handler, opts ...delay.ConsumeOption) (stop func() error) {
	ctx, cancel := context.WithCancel(r.Context())
	result := make(chan error, 1)
	go func() { result <- r.Consume(ctx, topic, h, opts...) }()
	synctest.Wait()
	return sync.OnceValue(func() error {
		cancel()
		return <-result
	})
}

// start is one call of a handler.
type start struct {
	At      time.Duration
	Attempt int
}

// watch runs a consumer whose handler returns what result does, and notes its calls.
func (r *fixture) watch(result func(delay.Delivery) error, opts ...delay.ConsumeOption) *syncList[start] {
	starts := new(syncList[start])
	r.consume(func(_ context.Context, d delay.Delivery) error {
		starts.add(start{r.elapsed(), d.Attempt})
		return result(d)
	}, opts...)
	return starts
}

func succeed(delay.Delivery) error { return nil }

func (r *fixture) wantStarts(got *syncList[start], want ...start) {
	r.Helper()
	if !slices.Equal(got.all(), want) {
		r.Errorf("handlers started at %v, want %v", got.all(), want)
	}
}

func (r *fixture) deadLetters() (letters []delay.DeadLetter) {
	r.Helper()
	for letter, err := range r.DeadLetters(r.Context(), topic, "default") {
		r.must(err)
		letters = append(letters, letter)
	}
	return letters
}

func (r *fixture) logged(text string) int { return strings.Count(strings.Join(r.logs.all(), ""), text) }

func messages(count int, in time.Duration, bodyBytes int) []delay.Message {
	msgs, body := make([]delay.Message, count), make([]byte, bodyBytes)
	for i := range msgs {
		msgs[i] = delay.After(in, body)
	}
	return msgs
}

// syncList is a list that goroutines share.
type syncList[T any] struct {
	mu      sync.Mutex
	entries []T
}

func (j *syncList[T]) add(entries ...T) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.entries = append(j.entries, entries...)
}

func (j *syncList[T]) all() []T {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.entries)
}

type logWriter struct{ lines *syncList[string] }

func (w logWriter) Write(line []byte) (int, error) {
	w.lines.add(string(line))
	return len(line), nil
}

// hookedBackend passes on every call for which it has no hook. Hooks are set before the calls begin.
type hookedBackend struct {
	driver.Backend
	put       func(context.Context, []driver.Record) error
	cancel    func(context.Context, []driver.ID) error
	subscribe func() error
	fetch     func(context.Context, driver.Subscription, driver.Limit) ([]*driver.Claim, error)
	renew     func(context.Context, []*driver.Claim) ([]driver.Status, error)
	settle    func(context.Context, []driver.Outcome) error // the outcomes are passed on if it returns nil
}

func (h *hookedBackend) Unwrap() driver.Backend { return h.Backend }

func (h *hookedBackend) Put(ctx context.Context, topic string, records []driver.Record) error {
	if h.put != nil {
		return h.put(ctx, records)
	}
	return h.Backend.Put(ctx, topic, records)
}

func (h *hookedBackend) Cancel(ctx context.Context, topic string, ids []driver.ID) error {
	if h.cancel != nil {
		return h.cancel(ctx, ids)
	}
	return h.Backend.Cancel(ctx, topic, ids)
}

func (h *hookedBackend) Subscribe(ctx context.Context, topic, group string) (driver.Subscription, error) {
	if h.subscribe != nil {
		if err := h.subscribe(); err != nil {
			return nil, err
		}
	}
	sub, err := h.Backend.Subscribe(ctx, topic, group)
	return hookedSubscription{sub, h}, err
}

type hookedSubscription struct {
	driver.Subscription
	hooks *hookedBackend
}

func (s hookedSubscription) Fetch(ctx context.Context, limit driver.Limit) ([]*driver.Claim, error) {
	if s.hooks.fetch != nil {
		return s.hooks.fetch(ctx, s.Subscription, limit)
	}
	return s.Subscription.Fetch(ctx, limit)
}

func (s hookedSubscription) Renew(ctx context.Context, claims []*driver.Claim) ([]driver.Status, error) {
	if s.hooks.renew != nil {
		return s.hooks.renew(ctx, claims)
	}
	return s.Subscription.Renew(ctx, claims)
}

func (s hookedSubscription) Settle(ctx context.Context, outcomes []driver.Outcome) error {
	if s.hooks.settle != nil {
		if err := s.hooks.settle(ctx, outcomes); err != nil {
			return err
		}
	}
	return s.Subscription.Settle(ctx, outcomes)
}
