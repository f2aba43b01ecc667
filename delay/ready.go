package delay

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/anydelay/anydelay/internal/shared/concur"
	"github.com/anydelay/anydelay/internal/shared/safely"
)

const (
	probeInterval = time.Second
	probeTimeout  = 5 * time.Second
	// recoveryTime is longer than a loop's backoff, so a loop that still fails has said so again by then.
	recoveryTime = 1500 * time.Millisecond
)

// readiness tells the OnReady functions of one Consume call about changes.
//
// A consumer is ready from joining its group to leaving it, except after a call to the broker has failed.
// A Fetch that has reconnected may block for ever, and so may one on a silent connection. So a probe
// pings the broker meanwhile: its failure counts too, and its success ends an outage that no loop still reports.
type readiness struct {
	callbacks []func(bool)
	logger    *slog.Logger

	mu            sync.Mutex // guards the rest, and keeps the callbacks in order
	joined, ready bool
	failedAt      time.Time
}

func (r *readiness) setJoined(joined bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.joined = joined
	r.report(joined)
}

func (r *readiness) failed() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.failedAt = time.Now()
	r.report(false)
}

func (r *readiness) answered() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.joined && time.Since(r.failedAt) >= recoveryTime {
		r.report(true)
	}
}

// report needs mu.
func (r *readiness) report(ready bool) {
	if ready == r.ready {
		return
	}
	r.ready = ready
	for _, f := range r.callbacks {
		if err := safely.Call(func() { f(ready) }); err != nil {
			r.logger.Error("OnReady failed", "error", err)
		}
	}
}

func (r *readiness) probeLoop(ctx context.Context, ping func(context.Context) error) {
	for concur.Sleep(ctx, probeInterval) {
		switch err := ping(ctx); {
		case ctx.Err() != nil:
		case err == nil, errors.Is(err, errors.ErrUnsupported):
			r.answered()
		default:
			r.failed()
		}
	}
}

// sharedProbe makes one ping serve all of a client's consumers.
type sharedProbe struct {
	client *Client
	turn   concur.Semaphore // guards the rest
	at     time.Time
	err    error
}

func (p *sharedProbe) ping(ctx context.Context) error {
	return p.turn.Do(ctx, func() error {
		if time.Since(p.at) < probeInterval {
			return p.err
		}
		bounded, cancel := context.WithTimeout(ctx, probeTimeout)
		defer cancel()
		err := p.client.Ping(bounded)
		if ctx.Err() == nil {
			p.at, p.err = time.Now(), err
		}
		return err
	})
}
