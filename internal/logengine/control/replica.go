package control

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"sync"
	"time"

	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/logengine/marks"
	"github.com/anydelay/anydelay/internal/shared/ratelog"
)

const (
	catchUpTimeout = 10 * time.Second
	openTimeout    = time.Minute
	// idleTimeout is how long a log with a window is followed after its last use.
	idleTimeout = 2 * time.Minute
)

var errClosed = errors.New("the backend is closed")

// replica is a client's copy of one log, as a state S for each group.
//
// It has no feed until it is asked. A caller that needs a later state waits for the check that is under
// way, or starts one. A check runs in a goroutine, and catches the feed up. If that fails, or there is no
// feed, it opens another, which replays the log's window from nothing. So no outage, truncation or
// deletion leaves one client with a state that a later one would not reach.
type replica[S any] struct {
	logs   Logs
	log    Log
	apply  func(state *S, record []byte) error // called under mu; it changes nothing if it fails
	logger *ratelog.Logger
	ctx    context.Context
	cancel context.CancelFunc
	tasks  sync.WaitGroup

	mu       sync.Mutex // guards the rest, and each feed's groups and times
	feed     *feed[S]
	checking *check[S]
	idle     *time.Timer
	outdated time.Time // no earlier check will do
}

// feed is a follower, and the states that its records have made.
type feed[S any] struct {
	follower Follower
	groups   map[string]*row[S]
	checked  time.Time // it has all that was stored by then
	swept    time.Time
}

type row[S any] struct {
	state   S
	newer   error // set if the group's last record is of a newer version
	changed time.Time
}

type check[S any] struct {
	began time.Time
	done  chan struct{}
	feed  *feed[S]
	err   error
}

func newReplica[S any](logs Logs, log Log, logger *slog.Logger, apply func(*S, []byte) error) *replica[S] {
	r := &replica[S]{logs: logs, log: log, apply: apply, logger: ratelog.New(logger.With("log", log.Name), time.Minute)}
	r.ctx, r.cancel = context.WithCancel(context.Background())
	return r
}

// read passes visit a group's state, with all that was stored before asOf, and the time up to which that is so.
func (r *replica[S]) read(ctx context.Context, group string, asOf time.Time, visit func(state S, checked time.Time)) error {
	f, err := r.await(ctx, asOf)
	if err != nil {
		return fmt.Errorf("read the log %q: %w", r.log.Name, err)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	var found row[S]
	if stored := f.groups[group]; stored != nil {
		found = *stored
	}
	if found.newer != nil {
		return fmt.Errorf("the group's last record in the log %q: %w", r.log.Name, found.newer)
	}
	visit(found.state, f.checked)
	return nil
}

// await returns a feed that has all that was stored before asOf. For a zero time, any will do.
func (r *replica[S]) await(ctx context.Context, asOf time.Time) (*feed[S], error) {
	for called := time.Now(); ; {
		f, c := r.refresh(asOf)
		if c == nil {
			return f, nil
		}
		select {
		case <-c.done:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
		if c.err != nil || !c.began.Before(called) {
			return c.feed, c.err
		}
	}
}

// refresh returns the feed if it has all that was stored before asOf, and otherwise a check that is under way.
func (r *replica[S]) refresh(asOf time.Time) (*feed[S], *check[S]) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.ctx.Err() != nil {
		c := &check[S]{done: make(chan struct{}), err: errClosed}
		close(c.done)
		return nil, c
	}
	if r.idle != nil {
		r.idle.Reset(idleTimeout)
	} else if r.log.window > 0 {
		r.idle = time.AfterFunc(idleTimeout, r.dropIdleFeed)
	}
	// The wall clock counts too, since the monotonic one stops while a machine is suspended.
	if f := r.feed; f != nil && f.checked.After(asOf) && f.checked.Round(0).After(asOf.Round(0)) && f.checked.After(r.outdated) {
		return f, nil
	}
	if r.checking == nil {
		c, f := &check[S]{began: time.Now(), done: make(chan struct{})}, r.feed
		r.checking = c
		r.tasks.Go(func() { r.runCheck(c, f) })
	}
	return nil, r.checking
}

// invalidate makes the next read ask the broker.
func (r *replica[S]) invalidate() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.outdated = time.Now()
}

func (r *replica[S]) runCheck(c *check[S], f *feed[S]) {
	defer close(c.done)
	if f != nil {
		// Compaction looks like a truncation too, so the loss of a pause is left to its consumers to report.
		if c.err = r.catchUp(f, catchUpTimeout); errors.Is(c.err, marks.ErrGone) && r.log.window > 0 {
			r.logger.Warn("a control log was deleted or truncated; a group may pass its rate once, or count a message's crashes anew", "error", c.err)
		}
	}
	if f == nil || c.err != nil {
		f = r.newFeed()
		c.err = r.catchUp(f, openTimeout)
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	if c.err == nil {
		c.feed, f.checked = f, c.began
	}
	r.feed, r.checking = c.feed, nil
}

// catchUp closes the feed if it fails.
func (r *replica[S]) catchUp(f *feed[S], timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(r.ctx, timeout)
	defer cancel()
	err := f.follower.CatchUp(ctx)
	if err != nil {
		f.follower.Close()
	}
	return err
}

func (r *replica[S]) newFeed() *feed[S] {
	f, since := &feed[S]{groups: map[string]*row[S]{}, swept: time.Now()}, time.Unix(0, 0)
	if r.log.window > 0 {
		since = time.Now().Add(-r.log.window)
	}
	f.follower = r.logs.FollowControl(r.log, since, func(group string, record []byte) {
		if err := r.replay(f, group, record); err != nil {
			r.logger.Error("skipped a damaged or foreign record in a control log", "key", group, "error", err)
		}
	})
	return f
}

// replay returns an error only for a damaged record.
func (r *replica[S]) replay(f *feed[S], group string, record []byte) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := time.Now()
	if window := r.log.window; window > 0 && now.Sub(f.swept) > window {
		f.swept = now
		maps.DeleteFunc(f.groups, func(_ string, old *row[S]) bool { return now.Sub(old.changed) > window })
	}
	if record == nil {
		delete(f.groups, group)
		return nil
	}
	target := f.groups[group]
	if target == nil {
		target = &row[S]{}
	}
	err := r.apply(&target.state, record)
	if err != nil && !errors.Is(err, envelope.ErrNewer) {
		return err
	}
	target.newer, target.changed, f.groups[group] = err, now, target
	return nil
}

// pushes reports whether records now arrive without a check.
func (r *replica[S]) pushes() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.feed != nil && r.feed.follower.Pushes()
}

func (r *replica[S]) dropIdleFeed() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if f := r.feed; f != nil && r.checking == nil && r.ctx.Err() == nil {
		r.feed = nil
		r.tasks.Go(f.follower.Close)
	}
}

func (r *replica[S]) close() {
	r.mu.Lock()
	r.cancel()
	if r.idle != nil {
		r.idle.Stop()
	}
	r.mu.Unlock()
	r.tasks.Wait()
	r.mu.Lock()
	f := r.feed
	r.feed = nil
	r.mu.Unlock()
	if f != nil {
		f.follower.Close()
	}
}
