package delayotel_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/baggage"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"

	"github.com/anydelay/anydelay/delay"
)

func TestSpansLinkAcrossTheDelay(t *testing.T) {
	inFakeTime(t, func(t *testing.T, r *fixture) {
		tenant, err := baggage.Parse("tenant=acme")
		require.NoError(t, err)
		ctx, request := r.tracer.Start(baggage.ContextWithBaggage(t.Context(), tenant), "request")
		msg := delay.After(30*time.Minute, nil)
		require.NoError(t, r.Publish(ctx, topic, msg))

		var handlerCtx context.Context
		ctx, _ = r.tracer.Start(t.Context(), "around Consume")
		r.consumeFor(ctx, time.Hour, func(ctx context.Context, _ delay.Delivery) error {
			handlerCtx = ctx
			return nil
		}, delay.Group("stock"))

		publish, process := r.only("publish orders"), r.only("process orders")
		assert.Equal(t, request.SpanContext(), publish.Parent())
		assert.Equal(t, trace.SpanKindProducer, publish.SpanKind())
		assert.Equal(t, trace.SpanKindConsumer, process.SpanKind())
		assert.False(t, process.Parent().IsValid(), "an attempt is a trace of its own")
		require.Len(t, process.Links(), 1)
		assert.Equal(t, publish.SpanContext().WithRemote(true), process.Links()[0].SpanContext)
		assert.Equal(t, process.SpanContext(), trace.SpanContextFromContext(handlerCtx))
		assert.Equal(t, "acme", baggage.FromContext(handlerCtx).Member("tenant").Value())
		assert.Equal(t, map[string]string{
			"messaging.system.name":              "anydelay",
			"messaging.operation.name":           "process",
			"messaging.operation.type":           "process",
			"messaging.destination.name":         topic,
			"messaging.consumer.group.name":      "stock",
			"messaging.message.id":               msg.ID.String(),
			"messaging.anydelay.message.due":     "2000-01-01T00:30:00Z",
			"messaging.anydelay.message.attempt": "1",
		}, asMap(process.Attributes()))
	})
}

func TestMessageWithoutUsableContextHasNoLink(t *testing.T) {
	inFakeTime(t, func(t *testing.T, r *fixture) {
		garbled := delay.After(0, nil)
		garbled.Headers = map[string]string{"traceparent": "\xff-nonsense"}
		require.NoError(t, r.client.Publish(t.Context(), topic, delay.After(0, nil), garbled))
		ctx, _ := r.tracer.Start(t.Context(), "around Consume")
		r.consumeFor(ctx, time.Second, succeed)

		require.Len(t, r.named("process orders"), 2)
		for _, span := range r.named("process orders") {
			assert.Empty(t, span.Links())
		}
	})
}

func TestSnoozesTimeoutsAndDeadLettersAreCountedApart(t *testing.T) {
	inFakeTime(t, func(t *testing.T, r *fixture) {
		require.NoError(t, r.Publish(t.Context(), topic, delay.After(0, nil)))
		calls, told := 0, 0
		r.consumeFor(t.Context(), time.Hour, func(ctx context.Context, _ delay.Delivery) error {
			if calls++; calls <= 3 {
				return fmt.Errorf("not yet: %w", delay.Snooze(time.Minute))
			}
			<-ctx.Done()
			return ctx.Err()
		}, delay.HandlerTimeout(time.Second), delay.MaxAttempts(2), delay.OnDead(func(context.Context, delay.DeadLetter) { told++ }))

		assert.Equal(t, map[string]int64{"": 3}, r.counts("anydelay.snoozed.messages"))
		assert.Equal(t, map[string]int64{"timeout": 2}, r.counts("anydelay.failed.messages"))
		assert.Equal(t, map[string]int64{"": 1}, r.counts("anydelay.dead.messages"))
		assert.Empty(t, r.counts("anydelay.crashes"))
		assert.Equal(t, 1, told, "the program's own OnDead is called too")
		assert.Zero(t, r.histogram("anydelay.lateness")[0].Sum)
	})
}

func TestLatenessAndHandlerTime(t *testing.T) {
	inFakeTime(t, func(t *testing.T, r *fixture) {
		require.NoError(t, r.Publish(t.Context(), topic, delay.After(time.Minute, nil)))
		time.Sleep(time.Minute + 3*time.Second)
		r.consumeFor(t.Context(), time.Hour, func(_ context.Context, d delay.Delivery) error {
			if d.Attempt == 1 {
				return delay.RetryAfter(time.Minute, nil)
			}
			time.Sleep(250 * time.Millisecond)
			return nil
		})

		lateness := r.histogram("anydelay.lateness")
		require.Len(t, lateness, 1)
		assert.EqualValues(t, 2, lateness[0].Count)
		assert.InDelta(t, 3, lateness[0].Sum, 1e-9, "the retry is not late")
		assert.InDelta(t, 0.001, lateness[0].Bounds[0], 0)

		seconds := map[string]float64{}
		for _, point := range r.histogram("messaging.process.duration") {
			seconds[asMap(point.Attributes.ToSlice())["error.type"]] = point.Sum
		}
		assert.Equal(t, map[string]float64{"": 0.25, "*errors.errorString": 0}, seconds)
		assert.Equal(t, map[string]int64{"": 2}, r.counts("messaging.client.consumed.messages"))
		assert.Equal(t, map[string]int64{"": 1}, r.counts("anydelay.handled.messages"))
		assert.Equal(t, map[string]int64{"*errors.errorString": 1}, r.counts("anydelay.failed.messages"))
	})
}

type declinedError struct{ error }

func (declinedError) ErrorType() string { return "declined" }
func (e declinedError) Unwrap() error   { return e.error }

func TestFailuresAreRecordedAndPassedOn(t *testing.T) {
	tests := []struct {
		errorType string
		fail      func() error
		attempts  int
		buriedFor string
	}{
		{"panic", func() error { panic("out of range") }, 2, "panic: out of range"},
		{"*fs.PathError", func() error { return (*fs.PathError)(nil) }, 2, "<nil>"},
		{"*errors.errorString", func() error { return errors.New(strings.Repeat("x", 4<<20)) }, 2, strings.Repeat("x", 4<<10)},
		{"timeout", func() error { return fmt.Errorf("call: %w", context.DeadlineExceeded) }, 2, "call: context deadline exceeded"},
		{"declined", func() error { return delay.Permanent(declinedError{fs.ErrPermission}) }, 1, "permission denied"},
		{"*errors.errorString", func() error { return delay.Permanent(errors.New("a\xffb")) }, 1, "a\uFFFDb"},
	}
	for _, test := range tests {
		t.Run(test.errorType, func(t *testing.T) {
			inFakeTime(t, func(t *testing.T, r *fixture) {
				require.NoError(t, r.Publish(t.Context(), topic, delay.After(0, nil)))
				r.consumeFor(t.Context(), time.Minute, func(context.Context, delay.Delivery) error { return test.fail() }, delay.MaxAttempts(2))

				assert.Equal(t, map[string]int64{test.errorType: int64(test.attempts)}, r.counts("anydelay.failed.messages"))
				assert.Empty(t, r.counts("anydelay.handled.messages"))
				require.Len(t, r.named("process orders"), test.attempts)
				for _, span := range r.named("process orders") {
					assert.Equal(t, codes.Error, span.Status().Code)
					assert.Contains(t, test.buriedFor, span.Status().Description)
					assert.Equal(t, test.errorType, asMap(span.Attributes())["error.type"])
					assert.Len(t, span.Links(), 1)
				}
				var buriedFor []string
				for letter, err := range r.client.DeadLetters(t.Context(), topic, "default") {
					require.NoError(t, err)
					buriedFor = append(buriedFor, letter.Error)
				}
				assert.Equal(t, []string{test.buriedFor}, buriedFor)
			})
		})
	}
}

func TestHandBackIsNoFailure(t *testing.T) {
	for name, h := range map[string]func(consuming, handling context.Context) error{
		"by the handler": func(consuming, _ context.Context) error { <-consuming.Done(); return consuming.Err() },
		"by the drain":   func(_, handling context.Context) error { <-handling.Done(); return errors.New("interrupted") },
	} {
		t.Run(name, func(t *testing.T) {
			inFakeTime(t, func(t *testing.T, r *fixture) {
				require.NoError(t, r.Publish(t.Context(), topic, delay.After(0, nil)))
				consuming, stop := context.WithTimeout(t.Context(), time.Second)
				defer stop()
				require.NoError(t, r.Consume(consuming, topic, func(ctx context.Context, _ delay.Delivery) error { return h(consuming, ctx) }))

				assert.Empty(t, r.counts("anydelay.failed.messages"))
				assert.Empty(t, r.counts("anydelay.handled.messages"))
				span := r.only("process orders")
				assert.Equal(t, codes.Unset, span.Status().Code)
				assert.Equal(t, "true", asMap(span.Attributes())["messaging.anydelay.handed_back"])

				r.consumeFor(t.Context(), time.Second, succeed)
				assert.Equal(t, "1", asMap(r.named("process orders")[1].Attributes())["messaging.anydelay.message.attempt"])
			})
		})
	}
}

func TestNilHandlerIsStillRefused(t *testing.T) {
	inFakeTime(t, func(t *testing.T, r *fixture) {
		require.ErrorIs(t, r.Consume(t.Context(), topic, nil), delay.ErrInvalid)
	})
}
