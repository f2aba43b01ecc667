package delayotel

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/internal/shared/limits"
	"github.com/anydelay/anydelay/internal/shared/safely"
)

const (
	dueKey        = attribute.Key("messaging.anydelay.message.due")
	attemptKey    = attribute.Key("messaging.anydelay.message.attempt")
	handedBackKey = attribute.Key("messaging.anydelay.handed_back")
	snoozedKey    = attribute.Key("messaging.anydelay.snoozed")
)

// operation returns a span's name, and the attributes that it shares with metrics.
func operation(name, topic string) (string, []attribute.KeyValue) {
	attrs := []attribute.KeyValue{semconv.MessagingSystemNameKey.String("anydelay"), semconv.MessagingOperationName(name)}
	if limits.CheckName("topic", topic) != nil {
		// An invalid topic could hold any bytes, and exporters drop a whole batch if it has invalid UTF-8.
		return name, attrs
	}
	return name + " " + topic, append(attrs, semconv.MessagingDestinationName(topic))
}

func idAttributes(id delay.ID) []attribute.KeyValue {
	attrs := []attribute.KeyValue{semconv.MessagingMessageID(id.String())}
	if due := id.Due(); !due.IsZero() { // a TimerID has none
		attrs = append(attrs, dueKey.String(due.UTC().Format(time.RFC3339Nano)))
	}
	return attrs
}

// errPanic stands for a panic in spans and metrics. The panic is not recovered, so it keeps its value and stack.
var errPanic = errors.New("panic")

// markFailed records err on the span, and returns its error.type.
func markFailed(span trace.Span, err error) attribute.KeyValue {
	kind := errorType(err)
	span.SetAttributes(kind)
	span.SetStatus(codes.Error, safely.Text(err))
	return kind
}

// errorType never uses an error's text, which would make a time series for each message.
func errorType(err error) attribute.KeyValue {
	switch {
	case safely.Is(err, errPanic):
		return semconv.ErrorTypeKey.String("panic")
	case safely.Is(err, delay.ErrInvalid):
		return semconv.ErrorTypeKey.String("invalid")
	case safely.Is(err, delay.ErrClosed):
		return semconv.ErrorTypeKey.String("closed")
	case safely.Is(err, context.DeadlineExceeded):
		return semconv.ErrorTypeKey.String("timeout")
	case safely.Is(err, context.Canceled):
		return semconv.ErrorTypeKey.String("cancelled")
	}
	kind := semconv.ErrorTypeKey.String(fmt.Sprintf("%T", err)) // in case err's methods fail, or it wraps itself
	_ = safely.Call(func() {
		if cause := rootCause(err); cause != nil {
			kind = semconv.ErrorType(cause)
		}
	})
	return kind
}

// rootCause skips wrappers, such as those of Permanent and RetryAfter, which say nothing
// of the cause. It returns nil if the chain is circular.
func rootCause(err error) error {
	const maxWrappers = 100
	for range maxWrappers {
		cause := errors.Unwrap(err)
		if _, hasErrorType := err.(interface{ ErrorType() string }); hasErrorType || cause == nil {
			return err
		}
		err = cause
	}
	return nil
}
