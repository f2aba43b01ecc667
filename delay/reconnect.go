package delay

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

const (
	// defaultRetryTimeout is how long a call keeps retrying if its context has no deadline.
	defaultRetryTimeout = 15 * time.Second
	// requestTimeout bounds one request, in case a backend fails to notice that the broker has stopped answering.
	requestTimeout = 30 * time.Second
	// outageLogInterval is how often an outage that goes on is logged again.
	outageLogInterval = 30 * time.Second
)

// isFatal reports whether err is one that retrying cannot fix.
func isFatal(err error) bool {
	return errors.Is(err, driver.ErrRefused) || errors.Is(err, ErrInvalid) || errors.Is(err, ErrNoGroup) || errors.Is(err, errors.ErrUnsupported)
}

func reconnectBackoff(failures int) time.Duration {
	return exponential(20*time.Millisecond, 2, time.Second, failures)
}

// retryCall repeats a call until it succeeds, fails with a fatal error, or runs out of time. If ctx ends or
// the client closes, the error wraps both that reason and the broker's last error.
func (c *Client) retryCall(ctx context.Context, call func() error) error {
	began := time.Now()
	var last error
	for failures := 1; ; failures++ {
		if ended := c.abortReason(ctx); ended != nil {
			if last == nil {
				return ended
			}
			return fmt.Errorf("%w: %w", ended, last)
		}
		err := call()
		if err == nil || isFatal(err) {
			return err
		}
		// Keep the earlier failure if this call was only interrupted, since that one names the real cause.
		if ended := c.abortReason(ctx); ended == nil || last == nil && !errors.Is(ended, err) {
			last = err
		}
		if _, hasDeadline := ctx.Deadline(); !hasDeadline && time.Since(began) >= defaultRetryTimeout && c.abortReason(ctx) == nil {
			return err
		}
		select {
		case <-time.After(reconnectBackoff(failures)):
		case <-ctx.Done():
		case <-c.calls.closed.Done():
		}
	}
}

// abortReason returns ErrClosed or ctx's error if a call must stop, and otherwise nil.
func (c *Client) abortReason(ctx context.Context) error {
	if c.calls.closed.Err() != nil {
		return ErrClosed
	}
	return ctx.Err()
}

// loopRetrier backs off and logs outages for one of a consumer's loops. The loop itself does the repeating.
type loopRetrier struct {
	logger   *slog.Logger
	activity string
	onOutage func()

	failures int
	loggedAt time.Time
}

func (r *runner) newRetrier(activity string) loopRetrier {
	return loopRetrier{logger: r.logger, activity: activity, onOutage: r.readiness.failed}
}

// attempt makes one call. After a retryable error, it sleeps for the backoff before it returns.
func (r *loopRetrier) attempt(ctx context.Context, call func() error) error {
	began := time.Now()
	err := call()
	switch {
	case err == nil && r.failures > 0:
		r.failures = 0
		r.logger.Info("the broker is back", "activity", r.activity)
	case err != nil && ctx.Err() == nil && !isFatal(err):
		// A Fetch that blocked this long must have reconnected first, so its failure starts a new outage.
		if time.Since(began) > time.Second {
			r.failures = 0
		}
		r.failures++
		r.onOutage()
		if r.failures == 1 || time.Since(r.loggedAt) > outageLogInterval {
			r.loggedAt = time.Now()
			r.logger.Warn("the broker is unavailable; trying again", "activity", r.activity, "error", err)
		}
		select {
		case <-time.After(reconnectBackoff(r.failures)):
		case <-ctx.Done():
		}
	}
	return err
}

// attemptWithTimeout is attempt with requestTimeout applied. It is for every call but Fetch, which may
// block for ever.
func (r *loopRetrier) attemptWithTimeout(ctx context.Context, call func(context.Context) error) error {
	return r.attempt(ctx, func() error {
		bounded, cancel := context.WithTimeout(ctx, requestTimeout)
		defer cancel()
		return call(bounded)
	})
}
