package handling

import (
	"context"
	"time"
)

// The headers of a schedule. A dead occurrence has ScheduleIDHeader in place of SpecHeader.
const (
	SpecHeader       = "anydelay-cron-spec"
	ZoneHeader       = "anydelay-cron-zone"
	ScheduleIDHeader = "anydelay-cron-id"
)

// Recurrence is how cron.Repeat and the core keep track of a timer's occurrences.
type Recurrence struct {
	// Occurrence is the one that the delivery is for, or zero if the broker has none on record.
	Occurrence time.Time
	// Begin says which occurrence is about to run. However that ends, as handled or
	// as a dead letter, the core then snoozes the timer to the next, from attempt 1.
	Begin func(occurrence, next time.Time)
}

type recurrenceKey struct{}

// WithRecurrence returns the context for a timer's handler.
func WithRecurrence(ctx context.Context, r Recurrence) context.Context {
	return context.WithValue(ctx, recurrenceKey{}, r)
}

// RecurrenceOf reports false if the handler was not called by the core, or not for a timer.
func RecurrenceOf(ctx context.Context) (Recurrence, bool) {
	r, ok := ctx.Value(recurrenceKey{}).(Recurrence)
	return r, ok
}
