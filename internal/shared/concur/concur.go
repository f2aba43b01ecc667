// Package concur has the ways of waiting that the core and the backends share.
package concur

import (
	"context"
	"time"
)

// Signal wakes one waiter. Raising it again before that has no further effect.
type Signal chan struct{}

// NewSignal returns a Signal that is not raised.
func NewSignal() Signal { return make(Signal, 1) }

// Raise never blocks.
func (s Signal) Raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Semaphore admits a number of holders at once. Unlike with a mutex, a context can end the wait.
type Semaphore chan struct{}

// NewSemaphore returns a semaphore for that many holders.
func NewSemaphore(holders int) Semaphore { return make(Semaphore, holders) }

// Acquire waits for a place. Unless it fails, the caller must Release it.
func (s Semaphore) Acquire(ctx context.Context) error {
	select {
	case s <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// TryAcquire takes a place if one is free. After true, the caller must Release it.
func (s Semaphore) TryAcquire() bool {
	select {
	case s <- struct{}{}:
		return true
	default:
		return false
	}
}

// Release frees a place.
func (s Semaphore) Release() { <-s }

// Do holds a place while it calls do.
func (s Semaphore) Do(ctx context.Context, do func() error) error {
	if err := s.Acquire(ctx); err != nil {
		return err
	}
	defer s.Release()
	return do()
}

// Sleep reports whether the time passed before the context ended.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// WithGrace returns a context that ends some time after its parent.
func WithGrace(parent context.Context, grace time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(parent))
	stop := context.AfterFunc(parent, func() {
		select {
		case <-time.After(grace):
			cancel()
		case <-ctx.Done():
		}
	})
	return ctx, func() {
		stop()
		cancel()
	}
}
