package marks

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/shared/concur"
)

const unknownOffset = -1

// tierCache is the part of one tier that a Reader holds: every mark that was stored
// from the time start up to the position next, and is due after dropped.
//
// It is unused while start is zero. The first copy that needs it sets start, and it is
// then incomplete until a read reaches the end of the log and sets checked. A copy that
// needs older marks, or dropped ones, opens a gap. Its caller fills the gap without
// holding the lock, so that a group with a backlog holds up no other. If the log was
// truncated, the cache restarts. A read that is cut off resumes where it stopped.
type tierCache struct {
	tier      int
	ofTimers  bool
	retention time.Duration
	source    tierSource
	now       func() time.Time
	logger    *slog.Logger

	added atomic.Int64 // marks that were read

	filling concur.Semaphore // held while a gap is read; taken before lock
	lock    concur.Semaphore // guards the rest

	marks         set
	start         time.Time // zero while unused
	first         int64     // the offsets from here up to next have been read
	next          Position
	gap           *gap
	checked       time.Time // the log had nothing beyond next at this time
	expiredBefore time.Time // marks written earlier may have expired before they were read

	floor   time.Time // marks that are due earlier are not kept
	dropped time.Time // the latest due time of such a mark

	recent, previous window // what copies needed since the last eviction, and in the interval before
	evicted          time.Time
	timerSet         bool
	decoded          []mark
}

// gap is a part of the log that is still to be read, up to the offset end.
type gap struct {
	next   Position
	end    int64
	wanted time.Time // when a copy last needed it
	// These become the cache's once the gap is filled.
	start, dropped time.Time
	first          int64
}

func newTierCache(tier int, source tierSource, keep time.Duration, now func() time.Time, logger *slog.Logger) *tierCache {
	return &tierCache{
		tier: tier, retention: Retention(tier, keep), source: source, now: now, logger: logger,
		filling: concur.NewSemaphore(1), lock: concur.NewSemaphore(1),
	}
}

// answer reads what a query needs, and fills in its answer.
func (c *tierCache) answer(ctx context.Context, q *query) error {
	// The round trip is made before the lock is taken, so that those of several groups overlap.
	asOf, err := c.source.await(ctx, q.asOf)
	for answered := false; err == nil && !answered; {
		err = c.lock.Do(ctx, func() error {
			defer c.evictIfDue()
			if answered = c.plan(q.window, q.now); !answered {
				return nil
			}
			if err := c.catchUp(ctx, asOf); err != nil {
				return err
			}
			c.lookUp(q)
			return nil
		})
		if err == nil && !answered {
			err = c.filling.Do(ctx, func() error { return c.fillGap(ctx) })
		}
	}
	if err != nil {
		return fmt.Errorf("read cancel marks, tier %d: %w", c.tier, err)
	}
	return nil
}

func (c *tierCache) lookUp(q *query) {
	q.checked, q.expiredBefore = c.checked, c.expiredBefore
	if c.marks.empty() {
		return
	}
	q.withdrawn = make([]bool, len(q.copies))
	for i, each := range q.copies {
		m, ok := c.marks.get(keyOf(each.ID))
		q.withdrawn[i] = ok && q.concerns(each) && m.withdraws(each)
	}
}

// readStart returns the time from which to read, for marks written from that time on. It
// overshoots in proportion to their age, so that a run of ever older copies causes few seeks.
func readStart(written, now time.Time) time.Time {
	from := written.Add(-skewMargin)
	return later(from.Add(-time.Minute-max(0, now.Sub(from))/4), time.Unix(0, 0))
}

// plan extends the cache to a window. It returns false if a gap must be filled first.
func (c *tierCache) plan(w window, now time.Time) bool {
	// A listing's windows lie ahead, in any order. To follow them would be to read the same marks again and again.
	w = window{written: earlier(w.written, now), due: earlier(w.due, now)}
	c.recent.include(w)
	if c.floor.IsZero() || w.due.Before(c.floor) {
		c.floor = w.due.Add(-skewMargin - max(0, now.Sub(w.due))/4)
	}
	start := readStart(w.written, now)
	covers := func(since, dropped time.Time) bool {
		return (!w.written.Add(-skewMargin).Before(since) || start.Equal(since)) && w.due.After(dropped)
	}
	switch wasIdle := !c.checked.IsZero() && start.After(c.checked); {
	case c.start.IsZero() || wasIdle && c.gap == nil:
		c.restart(start)
		return true
	case covers(c.start, c.dropped):
		return true
	case c.first == unknownOffset:
		c.restart(earlier(start, c.start))
		return true
	case c.gap == nil || !covers(c.gap.start, c.gap.dropped):
		c.openGap(earlier(start, c.start), !w.due.After(c.dropped))
		c.expiredBefore = now.Add(-c.retention)
	}
	c.gap.wanted = now
	return false
}

// openGap plans to read from a time up to what the cache has or, to regain dropped marks, through it.
// The gap includes any that it replaces.
func (c *tierCache) openGap(start time.Time, regain bool) {
	if old := c.gap; old != nil {
		start, regain = earlier(start, old.start), regain || old.end > c.first
	}
	c.gap = &gap{next: Position{Time: start}, end: c.first, start: start, dropped: c.dropped, first: c.first}
	if regain {
		c.gap.end, c.gap.dropped = max(c.first, c.next.Offset), time.Time{}
	}
}

// fillGap reads the gap, unless it is replaced or given up meanwhile.
func (c *tierCache) fillGap(ctx context.Context) error {
	var g *gap
	if err := c.lock.Do(ctx, func() error { g = c.gap; return nil }); err != nil || g == nil {
		return err
	}
	_, _, err := c.read(ctx, &g.next, time.Time{}, func(offset int64, record []byte) (more bool, err error) {
		if err := c.lock.Acquire(ctx); err != nil {
			return false, err
		}
		defer c.lock.Release()
		if c.gap != g || offset >= g.end {
			return false, nil
		}
		g.first, g.wanted = min(g.first, offset), c.now() // or eviction would give up a long read
		return true, c.addRecord(record)
	})
	if err != nil && !errors.Is(err, ErrGone) {
		return err
	}
	return c.lock.Do(ctx, func() error {
		switch {
		case err != nil:
			c.restartAfterLoss(err)
		case c.gap == g:
			c.start, c.first, c.dropped, c.gap = g.start, g.first, g.dropped, nil
		}
		return nil
	})
}

// restart forgets what was read. The marks stay, since they are still valid.
func (c *tierCache) restart(start time.Time) {
	c.start, c.first, c.next, c.gap = start, unknownOffset, Position{Time: start}, nil
	c.checked, c.dropped = time.Time{}, time.Time{}
}

func (c *tierCache) restartAfterLoss(cause error) {
	c.logger.Error("cancel marks were deleted before this consumer had read them, so cancelled or replaced messages may be delivered; "+
		"check the retention of the marks, and raise keep", "tier", c.tier, "error", cause)
	c.restart(c.start)
}

// catchUp returns once the cache has all that the log had at that time.
func (c *tierCache) catchUp(ctx context.Context, asOf time.Time) error {
	if isFresh(c.checked, asOf) {
		return nil
	}
	err := c.readToEnd(ctx, asOf)
	if errors.Is(err, ErrGone) {
		c.restartAfterLoss(err)
		err = c.readToEnd(ctx, asOf)
	}
	return err
}

func (c *tierCache) readToEnd(ctx context.Context, asOf time.Time) error {
	if expired := c.now().Add(-c.retention); c.checked.Before(expired) {
		c.expiredBefore = expired
	}
	from := c.next
	end, checked, err := c.read(ctx, &c.next, asOf, func(offset int64, record []byte) (bool, error) {
		err := c.addRecord(record)
		if c.first == unknownOffset && !errors.Is(err, envelope.ErrNewer) {
			c.first = offset
		}
		return true, err
	})
	if err != nil {
		return err
	}
	if end < from.Offset {
		return fmt.Errorf("%w: it now ends at %d, before %d", ErrGone, end, from.Offset)
	}
	if c.first == unknownOffset {
		c.first = end
	}
	c.next, c.checked = Position{Offset: end}, checked
	return nil
}

// read passes records to add until that wants no more, and moves the position past each. It logs and skips damaged ones.
func (c *tierCache) read(ctx context.Context, at *Position, asOf time.Time, add func(int64, []byte) (more bool, err error)) (end int64, checked time.Time, err error) {
	var failure error
	damaged := 0
	from := *at
	end, checked, err = c.source.read(ctx, from, asOf, func(offset int64, record []byte) bool {
		if from.Time.IsZero() && offset < from.Offset {
			return true
		}
		switch more, err := add(offset, record); {
		case errors.Is(err, envelope.ErrDamaged):
			if damaged++; damaged == 1 {
				c.logger.Error("skipped a record among the cancel marks; if it held any, cancelled or replaced messages may be delivered",
					"tier", c.tier, "offset", offset, "error", err)
			}
		case err != nil:
			failure = fmt.Errorf("offset %d: %w", offset, err)
			return false
		case !more:
			return false
		}
		*at = Position{Offset: offset + 1}
		return true
	})
	if damaged > 1 {
		c.logger.Error("skipped further damaged or foreign records among the cancel marks", "tier", c.tier, "records", damaged-1)
	}
	if failure != nil {
		return 0, time.Time{}, failure
	}
	return end, checked, err
}

func (c *tierCache) addRecord(record []byte) error {
	marks, err := decode(c.decoded[:0], record)
	if err != nil {
		return err
	}
	c.decoded = marks
	c.added.Add(int64(len(marks)))
	for _, m := range marks {
		if !c.dropIfBelowFloor(m) {
			c.marks.add(m)
		}
	}
	return nil
}
