package handling

import (
	"context"
	"slices"
)

// Event is told of something that no handler sees. It must be quick.
type Event func(ctx context.Context, topic, group string)

// Observer follows one Consume call.
type Observer struct {
	// Crashed is called for each death of a process that was counted against a message, once that will cause no more.
	Crashed Event
	// GaveUp is called for each dead letter, once the broker has it.
	GaveUp Event
}

type observersKey struct{}

// Observe returns a context for Consume that has one more observer.
func Observe(ctx context.Context, o Observer) context.Context {
	return context.WithValue(ctx, observersKey{}, append(slices.Clip(Observers(ctx)), o))
}

// Observers returns those of a context.
func Observers(ctx context.Context) []Observer {
	observers, _ := ctx.Value(observersKey{}).([]Observer)
	return observers
}
