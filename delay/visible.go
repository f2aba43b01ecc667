package delay

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/handling"
	"github.com/anydelay/anydelay/internal/shared/limits"
	"github.com/anydelay/anydelay/internal/shared/payload"
)

// Filter narrows [Client.Waiting]. The zero Filter lists all, in no order.
type Filter struct {
	Key     string // only messages with this key
	Soonest int    // only this many, soonest first; 0 is all
}

// Pending is a message that waits for its due time or, in one group, for a retry or the end of
// a snooze. If the stored record could not be decoded, Body is the record's raw bytes.
type Pending struct {
	Message
	At       time.Time // when it is to start
	Group    string    // empty before the first attempt
	Attempts int       // that have failed
	Error    string    // the last failure, cut to 4 KiB
}

// Topics returns the namespace's topics, in order of name. On RabbitMQ, one that only
// the first release has used is missing until its next use, unless it has a group.
func (c *Client) Topics(ctx context.Context) (topics []string, err error) {
	lister, err := driver.As[driver.Lister](c.backend)
	if err == nil {
		err = c.call(ctx, func(ctx context.Context) (err error) {
			topics, err = lister.Topics(ctx)
			return err
		})
	}
	if err != nil {
		return nil, fmt.Errorf("list topics: %w", err)
	}
	slices.Sort(topics)
	return slices.Compact(topics), nil
}

// Waiting lists the messages whose time is still ahead, and changes nothing. One that is not yet due is listed
// once, and one that waits for a retry or a snooze once for each such group. An error is the last element.
// On Kafka and RabbitMQ, and with a Key, it reads all that waits, though it keeps only what it returns.
func (c *Client) Waiting(ctx context.Context, topic string, f Filter) iter.Seq2[Pending, error] {
	return func(yield func(Pending, error) bool) {
		if err := c.listWaiting(ctx, topic, f, yield); err != nil {
			yield(Pending{}, err)
		}
	}
}

func (c *Client) listWaiting(ctx context.Context, topic string, f Filter, yield func(Pending, error) bool) error {
	switch {
	case f.Soonest < 0:
		return invalidf("Soonest is %d; it must not be negative", f.Soonest)
	case len(f.Key) > limits.KeyBytes:
		return invalidf("the key has %d bytes; the limit is %d KiB", len(f.Key), limits.KeyBytes>>10)
	}
	var q driver.Query
	if f.Key == "" {
		q.Soonest = f.Soonest
	}
	best, stored := soonest{limit: f.Soonest}, handling.Stored(ctx)
	err := c.scanWaiting(ctx, topic, q, func(found driver.Pending) bool {
		if !best.wants(found.At) {
			return true
		}
		switch p := listedOf(found); {
		case f.Key != "" && p.Key != f.Key:
		case f.Soonest == 0:
			return yield(p.handOver(stored), nil)
		default:
			best.add(p)
		}
		return true
	})
	if err != nil {
		return err
	}
	for _, p := range best.sorted() {
		if !yield(p.handOver(stored), nil) {
			break
		}
	}
	return nil
}

// Lookup returns the waiting message with that ID or [TimerID], or the soonest if several groups are to
// retry it. It returns [ErrNotWaiting] for one that is due, cancelled or unknown. On Kafka and RabbitMQ it scans.
func (c *Client) Lookup(ctx context.Context, topic string, id ID) (Pending, error) {
	if err := checkCancel(id, time.Now()); err != nil {
		return Pending{}, invalidf("%w", err)
	}
	best := soonest{limit: 1}
	err := c.scanWaiting(ctx, topic, driver.Query{ID: driver.ID(id)}, func(found driver.Pending) bool {
		if ID(found.ID) == id || ID(payload.TimerOf(found.Payload)) == id {
			best.add(listedOf(found))
		}
		return true
	})
	if err != nil {
		return Pending{}, err
	}
	if found := best.sorted(); len(found) > 0 {
		return found[0].handOver(handling.Stored(ctx)), nil
	}
	return Pending{}, fmt.Errorf("%s on %s: %w", id, topic, ErrNotWaiting)
}

func (c *Client) scanWaiting(ctx context.Context, topic string, q driver.Query, visit func(driver.Pending) bool) error {
	if err := checkTopic(topic); err != nil {
		return err
	}
	lister, err := driver.As[driver.Lister](c.backend)
	if err == nil {
		err = scan(ctx, c, func(ctx context.Context) iter.Seq2[driver.Pending, error] { return lister.Waiting(ctx, topic, q) }, visit)
	}
	if err != nil {
		return fmt.Errorf("list what waits on %s: %w", topic, err)
	}
	return nil
}

// listed is a waiting message, both decoded and as the backend has it.
type listed struct {
	Pending
	found driver.Pending
}

func listedOf(found driver.Pending) listed {
	return listed{Pending{Message: storedMessage(found.Record), At: found.At, Group: found.Group, Attempts: found.Failures, Error: found.Error}, found}
}

// handOver serves [handling.WithStored].
func (l listed) handOver(stored *driver.Pending) Pending {
	if stored != nil {
		*stored = l.found
	}
	return l.Pending
}

// soonest keeps the first few of many messages, in memory for twice that many. With no limit it is not added to.
type soonest struct {
	limit  int
	kept   []listed
	cutoff time.Time // of the last that is sure to be among them; zero until there have been enough
}

func (s *soonest) wants(at time.Time) bool { return s.cutoff.IsZero() || !at.After(s.cutoff) }

func (s *soonest) add(p listed) {
	if s.kept = append(s.kept, p); len(s.kept)/2 >= s.limit {
		s.cutoff = s.sorted()[s.limit-1].At
	}
}

func (s *soonest) sorted() []listed {
	slices.SortFunc(s.kept, func(a, b listed) int {
		return cmp.Or(a.At.Compare(b.At), slices.Compare(a.ID[:], b.ID[:]), cmp.Compare(a.Group, b.Group))
	})
	s.kept = slices.Delete(s.kept, min(s.limit, len(s.kept)), len(s.kept))
	return s.kept
}

// Purge cancels all that was published to a topic before the call began, whether it is waiting, due, retrying or
// dead, and spares all that is published after it returns. Groups and their pauses stay. It may take 2 s.
func (c *Client) Purge(ctx context.Context, topic string) error {
	if err := checkTopic(topic); err != nil {
		return err
	}
	purger, err := driver.As[driver.Purger](c.backend)
	if err == nil {
		err = c.call(ctx, func(ctx context.Context) error { return purger.Purge(ctx, topic) })
	}
	if err != nil {
		return fmt.Errorf("purge %s: %w", topic, err)
	}
	return nil
}
