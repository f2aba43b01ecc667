package delayotel

import (
	"context"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/semconv/v1.45.0/messagingconv"
	"go.opentelemetry.io/otel/trace"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/internal/shared/handling"
	"github.com/anydelay/anydelay/internal/shared/safely"
)

// Consumer returns c with a span and metrics for each call of a handler. The
// handler's context has that span, and the baggage that the message carried.
// A handler's errors and panics reach c as they are.
func Consumer(c delay.DelayConsumer, opts ...Option) delay.DelayConsumer {
	cfg := newConfig(opts)
	meter := cfg.meter()
	return &consumer{
		next: c, tracer: cfg.tracer(), propagator: cfg.propagator,
		consumed: instrument(messagingconv.NewClientConsumedMessages(meter)).Inst(),
		handled:  messageCounter(meter, "anydelay.handled.messages", "Number of attempts whose handler succeeded."),
		failed:   messageCounter(meter, "anydelay.failed.messages", "Number of attempts whose handler returned an error or panicked."),
		snoozed:  messageCounter(meter, "anydelay.snoozed.messages", "Number of attempts whose handler snoozed the message."),
		dead:     messageCounter(meter, "anydelay.dead.messages", "Number of messages that became dead letters."),
		crashes: instrument(meter.Int64Counter("anydelay.crashes", metric.WithUnit("{crash}"),
			metric.WithDescription("Number of deaths of a process that were counted against a message."))),
		duration: instrument(messagingconv.NewProcessDuration(meter, secondsBuckets)).Inst(),
		lateness: instrument(meter.Float64Histogram("anydelay.lateness", metric.WithUnit("s"), secondsBuckets,
			metric.WithDescription("Time from when a handler was to start until it did."))),
	}
}

type consumer struct {
	next                      delay.DelayConsumer
	tracer                    trace.Tracer
	propagator                propagation.TextMapPropagator
	consumed, handled, failed metric.Int64Counter
	snoozed, dead, crashes    metric.Int64Counter
	duration, lateness        metric.Float64Histogram
}

func (c *consumer) Consume(consuming context.Context, topic string, h delay.Handler, opts ...delay.ConsumeOption) error {
	if h == nil {
		return c.next.Consume(consuming, topic, nil, opts...) // which refuses it
	}
	observed := handling.Observe(consuming, handling.Observer{Crashed: counting(c.crashes), GaveUp: counting(c.dead)})
	return c.next.Consume(observed, topic, func(ctx context.Context, d delay.Delivery) error {
		return c.process(ctx, consuming, h, d)
	}, opts...)
}

func counting(counter metric.Int64Counter) handling.Event {
	return func(ctx context.Context, topic, group string) {
		_, attrs := processing(topic, group)
		counter.Add(ctx, 1, metric.WithAttributes(attrs...))
	}
}

func processing(topic, group string) (spanName string, attrs []attribute.KeyValue) {
	spanName, attrs = operation("process", topic)
	return spanName, append(attrs, semconv.MessagingOperationTypeProcess, semconv.MessagingConsumerGroupName(group))
}

func (c *consumer) process(ctx, consuming context.Context, h delay.Handler, d delay.Delivery) error {
	start := time.Now()
	name, attrs := processing(d.Topic, d.Group)
	ctx, span := c.start(ctx, name, attrs, d)
	defer span.End()

	set := metric.WithAttributes(attrs...)
	c.consumed.Add(ctx, 1, set)
	if !d.At.IsZero() {
		c.lateness.Record(ctx, start.Sub(d.At).Seconds(), set)
	} else if d.Attempt == 1 { // a DelayConsumer that was written for the first release sets no At
		c.lateness.Record(ctx, start.Sub(d.ID.Due()).Seconds(), set)
	}

	err := errPanic
	defer func() {
		switch {
		case err == nil:
			c.handled.Add(ctx, 1, set)
		case isSnooze(ctx, err):
			span.SetAttributes(snoozedKey.Bool(true))
			c.snoozed.Add(ctx, 1, set)
		case wasInterrupted(ctx, consuming, err):
			span.SetAttributes(handedBackKey.Bool(true))
		default:
			set = metric.WithAttributes(append(attrs, markFailed(span, err))...)
			c.failed.Add(ctx, 1, set)
		}
		c.duration.Record(ctx, time.Since(start).Seconds(), set)
	}()
	err = h(ctx, d)
	return err
}

func (c *consumer) start(ctx context.Context, name string, attrs []attribute.KeyValue, d delay.Delivery) (context.Context, trace.Span) {
	// Clear any span around the Consume call, which would be mistaken for the publisher's.
	ctx = trace.ContextWithSpanContext(ctx, trace.SpanContext{})
	ctx = c.propagator.Extract(ctx, propagation.MapCarrier(d.Headers))
	opts := []trace.SpanStartOption{
		trace.WithNewRoot(), trace.WithSpanKind(trace.SpanKindConsumer),
		trace.WithAttributes(attrs...), trace.WithAttributes(idAttributes(d.ID)...), trace.WithAttributes(attemptKey.Int(d.Attempt)),
	}
	if link := trace.LinkFromContext(ctx); link.SpanContext.IsValid() {
		opts = append(opts, trace.WithLinks(link))
	}
	return c.tracer.Start(ctx, name, opts...)
}

func isSnooze(ctx context.Context, err error) bool {
	_, snoozed := handling.AsSnooze(err)
	return snoozed && !delay.IsPermanent(err) && !handling.TimedOut(ctx)
}

// wasInterrupted reports whether the handler was interrupted, which [delay.Handler] does not count as a failure.
func wasInterrupted(ctx, consuming context.Context, err error) bool {
	if safely.Is(err, errPanic) || handling.TimedOut(ctx) {
		return false
	}
	return ctx.Err() != nil || consuming.Err() != nil && safely.Is(err, consuming.Err())
}
