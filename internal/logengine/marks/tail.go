package marks

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/anydelay/anydelay/internal/shared/concur"
)

const (
	// checkInterval is the mean time between a log's checks, however many topics ask. Two may start at once.
	checkInterval = 50 * time.Millisecond
	// maxChecks is how many may overlap, which is enough for the slowest link that works.
	maxChecks    = 16
	checkTimeout = 10 * time.Second
	openTimeout  = 30 * time.Second

	// maxHistory is the most records from the past that a tail reads, to spare its topics a scan each.
	maxHistory = 3000
)

var errClosed = errors.New("the subscription is closed")

// tail follows one log for all of a client's topics in it.
//
// It has no feed until it is first asked. Opening one reads the log's recent past. From then on, a
// caller that needs a later end joins a check that began late enough, or starts one. Checks overlap,
// so nobody waits for two round trips. A feed outlasts failures. It is dropped if the log was
// truncated or the follower is far behind, and replaced, while it still serves the others,
// for a topic that it leaves out. Opening and checks run in goroutines, which close waits for.
type tail struct {
	logs            Logs
	tier, partition int
	topics          func() []string
	sawTimers       func(topic string) // is called for each record of a topic's timers
	hasTimers       atomic.Bool        // set once a Reader needs such records
	ctx             context.Context
	cancel          context.CancelFunc
	tasks           sync.WaitGroup

	mu      sync.Mutex // guards the rest, and the feeds and tasks
	feed    *feed
	opening *task
	reached int64 // the furthest offset of any feed since the last loss
	loss    *loss
}

// feed is a follower and what it has read.
type feed struct {
	follower Follower
	buffer   *buffer
	ctx      context.Context
	cancel   context.CancelFunc
	checks   sync.WaitGroup
	slots    concur.Semaphore

	next    int64
	checked time.Time // the log had nothing beyond next at this time
	latest  *task     // the last check, while it is under way
	paced   time.Time // the next check need not wait from this time on
}

type task struct {
	began time.Time // zero while a check waits for its turn
	done  chan struct{}
	err   error
}

// loss is one truncation of a log.
type loss struct{ err error }

// view is a tail as of a check.
type view struct {
	buffer  *buffer
	next    int64
	checked time.Time
	loss    *loss
}

func newTail(logs Logs, tier, partition int, topics func() []string, sawTimers func(topic string)) *tail {
	t := &tail{logs: logs, tier: tier, partition: partition, topics: topics, sawTimers: sawTimers}
	t.ctx, t.cancel = context.WithCancel(context.Background())
	return t
}

// view returns once the tail has a topic's records, up to where the log ended at asOf or later.
func (t *tail) view(ctx context.Context, topic string, asOf time.Time) (view, error) {
	for {
		t.mu.Lock()
		var pending *task
		switch f := t.feed; {
		case t.ctx.Err() != nil:
			t.mu.Unlock()
			return view{}, errClosed
		case f == nil || !f.follower.Follows(topic):
			pending = t.startOpening(topic)
		case !isFresh(f.checked, asOf):
			pending = t.startCheck(f, asOf)
		default:
			v := view{f.buffer, f.next, f.checked, t.loss}
			t.mu.Unlock()
			return v, nil
		}
		t.mu.Unlock()
		select {
		case <-pending.done:
			if pending.err != nil {
				return view{}, pending.err
			}
			if pending.began.After(asOf) && !isFresh(pending.began, asOf) {
				asOf = pending.began // the wall clock was set back
			}
		case <-ctx.Done():
			return view{}, context.Cause(ctx)
		}
	}
}

// isLive reports whether the tail keeps up with a topic by itself.
func (t *tail) isLive(topic string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.feed != nil && t.feed.follower.Follows(topic) && t.feed.follower.Live()
}

// startCheck returns a check that begins at asOf or later. It needs mu.
func (t *tail) startCheck(f *feed, asOf time.Time) *task {
	if c := f.latest; c != nil && (c.began.IsZero() || isFresh(c.began, asOf)) {
		return c
	}
	c, now := &task{done: make(chan struct{})}, time.Now()
	wait := f.paced.Sub(now)
	f.latest, f.paced = c, later(f.paced, now.Add(-checkInterval)).Add(checkInterval)
	f.checks.Go(func() {
		defer close(c.done)
		if wait > 0 {
			concur.Sleep(f.ctx, wait)
		}
		var next int64
		err := f.slots.Do(f.ctx, func() (err error) {
			t.mu.Lock()
			c.began = time.Now()
			t.mu.Unlock()
			ctx, cancel := context.WithTimeout(f.ctx, checkTimeout)
			defer cancel()
			next, err = f.follower.Check(ctx)
			return err
		})
		t.finishCheck(f, c, next, err)
	})
	return c
}

// finishCheck leaves the check without an error if its callers are to go on with another feed.
func (t *tail) finishCheck(f *feed, c *task, next int64, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if f.latest == c {
		f.latest = nil
	}
	switch {
	case t.feed != f:
	case errors.Is(err, ErrGone):
		t.loss, t.reached = &loss{err}, 0
		t.setFeed(nil)
	case errors.Is(err, ErrBehind):
		t.setFeed(nil)
	case err != nil:
		c.err = err
	default:
		f.next, f.checked, t.reached = max(f.next, next), later(f.checked, c.began), max(t.reached, next)
	}
}

// setFeed closes the present feed in the background. It needs mu.
func (t *tail) setFeed(f *feed) {
	if old := t.feed; old != nil {
		t.tasks.Go(old.close)
	}
	t.feed = f
}

// startOpening returns the opening that is under way, or starts one that includes the topic. It needs mu.
func (t *tail) startOpening(topic string) *task {
	if t.opening != nil {
		return t.opening
	}
	o, known := &task{began: time.Now(), done: make(chan struct{})}, t.loss
	t.opening = o
	t.tasks.Go(func() {
		defer close(o.done)
		topics := t.topics()
		if !slices.Contains(topics, topic) { // it has just left
			topics = append(topics, topic)
		}
		f, err := t.open(topics)
		t.mu.Lock()
		defer t.mu.Unlock()
		switch t.opening, o.err = nil, err; {
		case err != nil:
		case t.loss != known || t.ctx.Err() != nil:
			t.tasks.Go(f.close)
		default:
			if f.next < t.reached {
				f.checked = time.Time{} // topics have read further, from the feed before
			}
			t.reached = max(t.reached, f.next)
			t.setFeed(f)
		}
	})
	return o
}

// open returns a feed that goes back far enough for any copy that is due now. If the
// log has too much for that, it tries for those that were just published, and then for none.
func (t *tail) open(topics []string) (*feed, error) {
	now := time.Now()
	for _, tier := range []int{t.tier, nearTier}[:min(t.tier, 1)+1] {
		f, err := t.openAt(topics, readStart(now.Add(-maxTimeLeft[tier]-time.Minute), now), true)
		if !errors.Is(err, ErrBehind) {
			return f, err
		}
	}
	return t.openAt(topics, time.Now(), false)
}

func (t *tail) openAt(topics []string, since time.Time, limited bool) (*feed, error) {
	f := &feed{buffer: newBuffer(since), slots: concur.NewSemaphore(maxChecks), checked: time.Now()}
	f.ctx, f.cancel = context.WithCancel(t.ctx)
	var opened atomic.Bool
	records, bytes := 0, 0
	f.follower = t.logs.FollowMarks(Following{
		Tier: t.tier, Partition: t.partition, Topics: topics, Since: since, HasTimers: t.hasTimers.Load,
		Sink: func(topic string, offset int64, record []byte) bool {
			f.buffer.add(topic, offset, record)
			if owner, found := strings.CutSuffix(topic, TimersSuffix); found {
				t.sawTimers(owner)
			}
			records, bytes = records+1, bytes+len(record)
			return !limited || opened.Load() || records <= maxHistory && bytes <= bufferBytes
		},
	})
	ctx, cancel := context.WithTimeout(f.ctx, openTimeout)
	defer cancel()
	var err error
	if f.next, err = f.follower.Check(ctx); err != nil {
		f.close()
		return nil, err
	}
	opened.Store(true)
	f.buffer.begin(f.next)
	return f, nil
}

func (f *feed) close() {
	f.cancel()
	f.checks.Wait()
	f.follower.Close()
}

func (t *tail) close() {
	t.mu.Lock()
	t.cancel()
	t.setFeed(nil)
	t.mu.Unlock()
	t.tasks.Wait()
}
