// Package handling is what the core shares with cron and delayotel about a handler's call,
// beyond what the public API shows.
package handling

import (
	"context"
	"fmt"
	"time"

	"github.com/anydelay/anydelay/internal/shared/safely"
)

// SnoozeError is the error of delay.Snooze.
type SnoozeError struct{ Wait time.Duration }

func (e *SnoozeError) Error() string { return fmt.Sprintf("snoozed for %s", e.Wait) }

// AsSnooze finds a snooze in the chain of a handler's error.
func AsSnooze(err error) (*SnoozeError, bool) { return safely.AsType[*SnoozeError](err) }

// ErrTimeout is the cause of a handler's context that delay.HandlerTimeout has ended.
var ErrTimeout = fmt.Errorf("the handler timed out: %w", context.DeadlineExceeded)

type crashObserversKey struct{}

// CrashObserver is told of each death of a process that is counted against a message.
type CrashObserver func(ctx context.Context, topic, group string)

// ObserveCrashes returns a context for Consume, under which f is called after any earlier observer.
func ObserveCrashes(ctx context.Context, f CrashObserver) context.Context {
	return context.WithValue(ctx, crashObserversKey{}, CrashObserver(func(handling context.Context, topic, group string) {
		if earlier, ok := ctx.Value(crashObserversKey{}).(CrashObserver); ok {
			earlier(handling, topic, group)
		}
		f(handling, topic, group)
	}))
}

// ReportCrash calls the context's observers.
func ReportCrash(ctx context.Context, topic, group string) {
	if f, ok := ctx.Value(crashObserversKey{}).(CrashObserver); ok {
		f(ctx, topic, group)
	}
}
