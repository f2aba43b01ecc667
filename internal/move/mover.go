package move

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/concur"
	"github.com/anydelay/anydelay/internal/shared/limits"
	"github.com/anydelay/anydelay/internal/shared/payload"
	"github.com/anydelay/anydelay/internal/shared/ratelog"
)

const (
	// changeWindow is how long a program's change may be on one broker and not yet on the other.
	changeWindow = 10 * time.Second
	// importTimeout is the time that Export allows for a batch.
	importTimeout = 10 * time.Second
	passPause     = time.Second
	// DefaultPatience outlasts a dead consumer's claims, and the wait for what is nearly due.
	DefaultPatience = 2 * time.Minute

	maxBatch = 1000
)

var (
	// ErrUnfinished means that the old broker still holds messages.
	ErrUnfinished = errors.New("the move is not finished")

	errTooSoon = errors.New("the mover has only just started")
)

// Counts is how many copies have gone to the new broker, by their state. A message that several groups are owed may count for each.
type Counts struct {
	Waiting, Retrying, Due, Dead int64
}

// Total adds them up.
func (c Counts) Total() int64 { return c.Waiting + c.Retrying + c.Due + c.Dead }

func (c *Counts) add(item driver.Item, now time.Time) {
	switch {
	case !item.FailedAt.IsZero():
		c.Dead++
	case !item.At.After(now):
		c.Due++
	case item.Group != "":
		c.Retrying++
	default:
		c.Waiting++
	}
}

// Result is the state of a move, by topic.
type Result struct {
	Moved map[string]Counts
	// Left is what the old broker held after the last whole pass, or -1 where it could not tell.
	// It is nil before the first. The topic "" stands for those that the broker cannot name.
	Left map[string]int64
}

// Options configure [Pair.Move].
type Options struct {
	// Topics are those to move. None is the whole namespace.
	Topics []string
	// Patience is how long to go on while nothing moves and no less is left. 0 is [DefaultPatience].
	Patience time.Duration
	// Progress, unless nil, is called after each batch and pass, one call at a time. It must not keep the maps.
	Progress func(Result)
}

type mover struct {
	pair *Pair
	Options
	log   *ratelog.Logger
	began time.Time

	mu         sync.Mutex // guards the rest
	result     Result
	advancedAt time.Time
}

// Move takes messages from the old broker to the new one, until none is left there. Every program must by then
// be on "NEW from OLD". It outlasts outages within its patience. After an error, calling it again finishes the move.
func (p *Pair) Move(ctx context.Context, opts Options) (Result, error) {
	now := time.Now()
	m := &mover{pair: p, Options: opts, log: ratelog.New(p.logger, 30*time.Second), began: now, advancedAt: now, result: Result{Moved: map[string]Counts{}}}
	if m.Patience == 0 {
		m.Patience = DefaultPatience
	}
	for _, topic := range m.Topics {
		if err := limits.CheckName("topic", topic); err != nil {
			return m.result, fmt.Errorf("%w: %w", driver.ErrInvalid, err)
		}
	}
	err := m.run(ctx)
	return m.result, err
}

func (m *mover) run(ctx context.Context) error {
	// A count is not one snapshot, and a message that changes its state meanwhile could slip through one.
	for emptyPasses := 0; ; {
		empty, err := m.pass(ctx)
		if emptyPasses++; !empty {
			emptyPasses = 0
		}
		pause := passPause
		switch {
		case emptyPasses == 2:
			return nil
		case ctx.Err() != nil:
			return fmt.Errorf("%w: %w", ErrUnfinished, context.Cause(ctx))
		case empty:
			pause = 0 // or a short retry could come round again between the two
		case errors.Is(err, errTooSoon):
			pause = time.Until(m.began.Add(changeWindow))
		case errors.Is(err, driver.ErrRefused), errors.Is(err, driver.ErrInvalid):
			return fmt.Errorf("%w: %w", ErrUnfinished, err)
		case !empty && time.Since(m.advancedAt) > m.Patience:
			if err == nil {
				err = errors.New("a handler is still running, or a program still publishes to the old broker")
			}
			return fmt.Errorf("%w, and has not advanced for %s: %w", ErrUnfinished, m.Patience, err)
		case err != nil:
			m.log.Warn("the move was interrupted; trying again", "error", err)
		}
		concur.Sleep(ctx, pause)
	}
}

// pass reports whether nothing is left.
func (m *mover) pass(ctx context.Context) (empty bool, err error) {
	from, topics := m.pair.from, m.Topics
	if len(topics) == 0 {
		if topics, err = from.Topics(ctx); err != nil {
			return false, from.explain(err)
		}
	}
	topics = slices.Compact(slices.Sorted(slices.Values(topics)))
	for _, topic := range topics {
		if err := m.pair.syncGroups(ctx, topic); err != nil {
			return false, err
		}
	}
	var takeErr sync.Map // so that the new broker's errors are not put down to the old one
	left, err := from.Export(ctx, topics, len(m.Topics) == 0, func(ctx context.Context, batch driver.Batch) error {
		err := m.take(ctx, batch)
		if err != nil {
			takeErr.LoadOrStore(0, err)
		}
		return err
	})
	if first, failed := takeErr.Load(0); failed {
		return false, first.(error)
	}
	if err != nil {
		return false, from.explain(err)
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	if total(left) < total(m.result.Left) {
		m.advancedAt = time.Now()
	}
	m.result.Left = map[string]int64{}
	for _, topic := range topics {
		m.result.Left[topic] = 0
	}
	maps.Copy(m.result.Left, left)
	m.report()
	return total(left) == 0, nil
}

// total counts an unknown number as one.
func total(left map[string]int64) (sum int64) {
	for _, count := range left {
		sum += max(count, -count)
	}
	return sum
}

// take stores a batch on the new broker.
//
// Each copy gets a stamp above its own, which sets it apart from any that the new broker once exported. And it gets at least
// since: a change from before then has reached the old broker too, so a copy that is still there is newer than that change.
// It also puts the copy above the calls of programs that used one broker alone, once since is after the mover's start.
func (m *mover) take(ctx context.Context, batch driver.Batch) error {
	ctx, cancel := context.WithTimeout(ctx, importTimeout)
	defer cancel()
	since, items := batch.Checked.Add(-changeWindow), slices.Clone(batch.Items)
	for i := range items {
		item := &items[i]
		item.Timer = payload.TimerOf(item.Payload)
		if _, replaces := keyOf(item.Record); replaces && since.Before(m.began) {
			return errTooSoon
		}
		item.Stamp = driver.Stamp{Clock: max(item.Stamp.Clock, since.UnixNano()), Origin: item.Stamp.Origin + 1}
	}
	if err := m.pair.syncOnce(ctx, batch.Topic); err != nil { // the old broker may not have been able to name the topic
		return err
	}
	if err := m.pair.to.Import(ctx, batch.Topic, since, items); err != nil {
		return m.pair.to.explain(err)
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	m.advancedAt = time.Now()
	counts := m.result.Moved[batch.Topic]
	for _, item := range items {
		counts.add(item, m.advancedAt)
	}
	m.result.Moved[batch.Topic] = counts
	m.report()
	return nil
}

// report needs mu.
func (m *mover) report() {
	if m.Progress != nil {
		m.Progress(m.result)
	}
}
