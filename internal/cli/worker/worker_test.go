package worker

import (
	"context"
	"errors"
	"log/slog"
	"math"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/anydelay/anydelay/backends/memory"
	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/testkit/bubble"
)

func clientWith(t *testing.T, messages int) *delay.Client {
	t.Helper()
	client, err := delay.Open(t.Context(), "memory:", delay.WithLogger(slog.New(slog.DiscardHandler)))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = client.Close() })
	for range messages {
		if err := client.Publish(t.Context(), "t", delay.After(0, nil)); err != nil {
			t.Fatal(err)
		}
	}
	return client
}

// untouched takes what is due within a second, and fails if any of it has failed before.
func untouched(t *testing.T, client *delay.Client) int {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	var count atomic.Int64
	err := client.Consume(ctx, "t", func(_ context.Context, d delay.Delivery) error {
		if count.Add(1); d.Attempt != 1 {
			t.Errorf("a message came back as attempt %d", d.Attempt)
		}
		return nil
	})
	if err != nil {
		t.Error(err)
	}
	return int(count.Load())
}

func consuming(span time.Duration, finished *atomic.Int64) delay.Handler {
	return func(ctx context.Context, _ delay.Delivery) error {
		select {
		case <-time.After(span):
			finished.Add(1)
			return nil
		case <-ctx.Done():
			return errors.New("signal: terminated")
		}
	}
}

func TestCountHandlesExactlyThatMany(t *testing.T) {
	for _, count := range []int{1, 7, 16, 17, 99, 100} {
		bubble.Test(t, func(t *testing.T) {
			client := clientWith(t, 100)
			var finished atomic.Int64
			err := Run(t.Context(), client, Job{Topic: "t", Handler: consuming(0, &finished), Count: count, Abort: t.Context()})
			if left := untouched(t, client); err != nil || int(finished.Load()) != count || left != 100-count {
				t.Errorf("count %d: handled %d, left %d, %v", count, finished.Load(), left, err)
			}
		})
	}
}

func TestLastCountedCallHoldsNothingElseAndIsNotCutShort(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		client := clientWith(t, 20)
		var finished atomic.Int64
		done := make(chan error)
		go func() {
			done <- Run(t.Context(), client, Job{Topic: "t", Handler: consuming(time.Minute, &finished), Count: 2, Drain: time.Second, Abort: t.Context()})
		}()
		synctest.Wait()
		if left := untouched(t, client); left != 18 {
			t.Errorf("meanwhile another consumer got %d, want 18", left)
		}
		if err := <-done; err != nil || finished.Load() != 2 {
			t.Errorf("finished %d, %v", finished.Load(), err)
		}
	})
}

func TestDrainAndAbort(t *testing.T) {
	for name, c := range map[string]struct {
		call, abortAfter, wantEnd time.Duration
		wantLeft                  int
	}{
		"calls finish":        {call: 5 * time.Second, abortAfter: time.Hour, wantEnd: 5 * time.Second},
		"drain time runs out": {call: time.Minute, abortAfter: time.Hour, wantEnd: 11 * time.Second, wantLeft: 3},
		"abort":               {call: time.Minute, abortAfter: 2 * time.Second, wantEnd: 2 * time.Second, wantLeft: 3},
	} {
		for _, count := range []int{0, 3} {
			bubble.Test(t, func(t *testing.T) {
				client, start := clientWith(t, 3), time.Now()
				stop, cancelStop := context.WithTimeout(t.Context(), time.Second)
				defer cancelStop()
				abort, cancelAbort := context.WithTimeout(t.Context(), c.abortAfter)
				defer cancelAbort()
				err := Run(stop, client, Job{Topic: "t", Handler: consuming(c.call, new(atomic.Int64)), Count: count, Drain: 10 * time.Second, Abort: abort})
				if took, left := time.Since(start), untouched(t, client); err != nil || took != c.wantEnd || left != c.wantLeft {
					t.Errorf("%s, count %d: took %s, left %d, %v", name, count, took, left, err)
				}
			})
		}
	}
}

// failingSettle is a backend whose Settle fails until recovered is set.
type failingSettle struct {
	driver.Backend
	recovered *atomic.Bool
}

func (b failingSettle) Subscribe(ctx context.Context, topic, group string) (driver.Subscription, error) {
	sub, err := b.Backend.Subscribe(ctx, topic, group)
	return failingSettleSubscription{sub, b.recovered}, err
}

type failingSettleSubscription struct {
	driver.Subscription
	recovered *atomic.Bool
}

func (s failingSettleSubscription) Settle(ctx context.Context, outcomes []driver.Outcome) error {
	if !s.recovered.Load() {
		return errors.New("the disk is full")
	}
	return s.Subscription.Settle(ctx, outcomes)
}

func TestRunEndsWithinTheDrainTimeWhileSettlingFails(t *testing.T) {
	const span, drain = 6 * time.Second, 10 * time.Second
	for name, c := range map[string]struct {
		count         int
		call, wantEnd time.Duration
	}{
		"no count":          {0, time.Second, span + drain},
		"count not reached": {5, time.Second, span + drain},
		"count reached":     {1, time.Second, time.Second + drain},
		"call ends late":    {1, span + drain - time.Second, span + drain - time.Second + stopGrace},
		"call interrupted":  {1, time.Hour, span + drain + stopGrace},
	} {
		bubble.Test(t, func(t *testing.T) {
			var recovered atomic.Bool
			client := delay.New(failingSettle{memory.New(), &recovered}, delay.WithLogger(slog.New(slog.DiscardHandler)))
			defer client.Close()
			defer recovered.Store(true)
			if err := client.Publish(t.Context(), "t", delay.After(0, nil)); err != nil {
				t.Fatal(err)
			}
			ctx, cancel := context.WithTimeout(t.Context(), span)
			defer cancel()
			var log strings.Builder
			start := time.Now()
			err := Run(ctx, client, Job{
				Topic: "t", Handler: consuming(c.call, new(atomic.Int64)), Count: c.count, Drain: drain, Abort: t.Context(),
				Close: client.Close, Logger: slog.New(slog.NewTextHandler(&log, nil)),
			})
			if took := time.Since(start); err != nil || took != c.wantEnd || !strings.Contains(log.String(), "may come again") {
				t.Errorf("%s: took %s, want %s; %v; logged %q", name, took, c.wantEnd, err, &log)
			}
		})
	}
}

type brokenWriter struct{ err error }

func (w brokenWriter) Write([]byte) (int, error) { return 0, w.err }

func TestFailedWriteHandsEverythingBack(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		client, full := clientWith(t, 50), errors.New("disk full")
		err := Run(t.Context(), client, Job{Topic: "t", Handler: Print(brokenWriter{full}, 0), Abort: t.Context()})
		if left := untouched(t, client); !errors.Is(err, full) || left != 50 {
			t.Errorf("left %d, %v", left, err)
		}
	})
}

func TestInsistNeverGivesUp(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		const failures = 200
		client, start := clientWith(t, 1), time.Now()
		handler := AlwaysRetry(func(_ context.Context, d delay.Delivery) error {
			if d.Attempt <= failures {
				return delay.Permanent(errors.New("refused"))
			}
			return nil
		})
		ctx, cancel := context.WithTimeout(t.Context(), failures*maxRetryWait)
		defer cancel()
		job := Job{Topic: "t", Handler: handler, Count: failures + 1, Abort: t.Context(), Options: []delay.ConsumeOption{delay.MaxAttempts(math.MaxInt)}}
		if err := Run(ctx, client, job); err != nil || ctx.Err() != nil {
			t.Errorf("not through after %s: %v", time.Since(start), err)
		}
	})
}
