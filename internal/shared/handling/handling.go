// Package handling is what the core shares with cron, delayotel and the CLI about a handler's call
// or a listing, beyond what the public API shows.
package handling

import (
	"context"
	"errors"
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

// TimedOut reports whether delay.HandlerTimeout has ended a handler's context.
func TimedOut(ctx context.Context) bool { return errors.Is(context.Cause(ctx), ErrTimeout) }
