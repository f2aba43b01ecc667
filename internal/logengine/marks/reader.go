package marks

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/google/uuid"

	"github.com/anydelay/anydelay/internal/logengine/envelope"
)

const (
	// A mark in tiers 1 to 3 is stored at least half a minute before it is due. So for
	// copies that are due within dueSoon, it is enough to read those tiers at this interval.
	upperTierInterval = 15 * time.Second
	dueSoon           = 10 * time.Second

	warningInterval = time.Minute
)

// Reader tells a topic's consumers which of its copies are withdrawn. It reads only
// while it is asked, is safe for concurrent use, and needs no closing.
type Reader struct {
	keep   time.Duration
	logger *slog.Logger
	now    func() time.Time
	caches [Tiers]*tierCache

	timers, timerCancels *tierCache
	foundTimers          func() // is called when the Reader is asked about a timer

	mu     sync.Mutex // guards warned
	warned time.Time
}

// NewReader returns a Reader that shares nothing with others, for logs that have the [Retention] of keep.
func NewReader(logs Labelled, topic string, keep time.Duration, logger *slog.Logger) *Reader {
	r := &Reader{keep: keep, logger: logger, now: time.Now, foundTimers: func() {}}
	clock := func() time.Time { return r.now() }
	newCache := func(source Source, tier int) *tierCache {
		return newTierCache(tier, directSource{source, tier, clock}, keep, clock, logger)
	}
	source := logs.Marks(topic)
	for tier := range r.caches {
		r.caches[tier] = newCache(source, tier)
	}
	r.timers, r.timerCancels = newCache(logs.Marks(topic+TimersSuffix), TimerTier), newCache(logs.Marks(topic+TimerCancelsSuffix), TimerTier)
	r.timers.ofTimers, r.timerCancels.ofTimers = true, true
	return r
}

// query asks one cache about the copies whose marks it can hold.
type query struct {
	cache   *tierCache
	copies  []envelope.Copy
	indexes []int // of each copy in the caller's list; nil if they are that list
	now     time.Time
	window  window
	asOf    time.Time
	// decisive is false if no mark that was stored after asOf can concern the copies.
	decisive bool

	// The answer:
	withdrawn     []bool
	checked       time.Time
	expiredBefore time.Time
}

func (q *query) concerns(c envelope.Copy) bool {
	if q.cache.ofTimers {
		return true
	}
	first, last := tiersOf(c, q.now)
	return first <= q.cache.tier && q.cache.tier <= last
}

func (q *query) windowOf(c envelope.Copy) window {
	if q.cache.ofTimers {
		return window{written: c.Since, due: c.ID.Due()} // a timer's ID reads as due in thousands of years
	}
	return windowOf(c, q.cache.tier)
}

func (q *query) indexOf(i int) int {
	if q.indexes == nil {
		return i
	}
	return q.indexes[i]
}

// report adds the answer to the caller's list.
func (q *query) report(withdrawn []bool) {
	for i, yes := range q.withdrawn {
		if yes {
			withdrawn[q.indexOf(i)] = true
		}
	}
}

// Withdrawn reports for each copy whether it was cancelled or replaced. The answer
// reflects every Cancel and Put that returned before checked, which is at most maxAge
// before this call began. After an error, the next call resumes where reading stopped.
//
// A copy whose marks may have expired is logged as an error, and is not withdrawn.
// A mark of a newer version is an error that wraps [envelope.ErrNewer].
func (r *Reader) Withdrawn(ctx context.Context, copies []envelope.Copy, maxAge time.Duration) (withdrawn []bool, checked time.Time, err error) {
	now := r.now()
	return r.ask(ctx, len(copies), now, r.queriesFor(copies, now.Add(-maxAge), now))
}

// ask answers the queries, which are about a list of that many copies.
func (r *Reader) ask(ctx context.Context, count int, now time.Time, queries []*query) (withdrawn []bool, checked time.Time, err error) {
	if count == 0 {
		return nil, now, nil
	}
	if err := forEachConcurrently(queries, func(q *query) error { return q.cache.answer(ctx, q) }); err != nil {
		return nil, time.Time{}, err
	}
	withdrawn, checked = make([]bool, count), now
	for _, q := range queries {
		if q.report(withdrawn); q.decisive {
			checked = earlier(checked, q.checked)
		}
	}
	for _, q := range queries {
		r.warnIfExpired(q, withdrawn)
	}
	return withdrawn, checked, nil
}

func (r *Reader) queriesFor(copies []envelope.Copy, asOf, now time.Time) (queries []*query) {
	var windows [Tiers]window
	for _, c := range copies {
		first, last := tiersOf(c, now)
		for tier := first; tier <= last; tier++ {
			windows[tier].include(windowOf(c, tier))
		}
	}
	soon := now.Add(dueSoon)
	allSoon := !slices.ContainsFunc(copies, func(c envelope.Copy) bool { return !c.ID.Due().Before(soon) })
	for tier, w := range windows {
		if w.empty() {
			continue
		}
		q := &query{cache: r.caches[tier], copies: copies, now: now, window: w, asOf: asOf, decisive: true}
		if allSoon && nearTier < tier && tier <= farTier {
			q.asOf, q.decisive = now.Add(-upperTierInterval), false
		}
		queries = append(queries, q)
	}
	return queries
}

func (r *Reader) warnIfExpired(q *query, withdrawn []bool) {
	if !q.window.written.Before(q.expiredBefore) {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for i, c := range q.copies {
		if !withdrawn[q.indexOf(i)] && q.concerns(c) && q.windowOf(c).written.Before(q.expiredBefore) && q.now.Sub(r.warned) >= warningInterval {
			r.warned = q.now
			r.logger.Error("messages have waited so long that their cancel marks may have expired; they are delivered even if they were cancelled or replaced; "+
				"raise keep, or consume sooner", "id", uuid.UUID(c.ID).String(), "since", q.windowOf(c).written, "keep", r.keep)
		}
	}
}
