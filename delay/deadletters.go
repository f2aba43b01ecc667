package delay

import (
	"context"
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

// DeadLetter is a message that a group gave up on. If the stored record could
// not be decoded, Body is the record's raw bytes.
type DeadLetter struct {
	Message
	Attempts int
	Error    string // the last attempt's, cut to 4 KiB
	FailedAt time.Time
}

// DeadLetters lists a group's dead letters, and leaves them in place. An error,
// such as [ErrNoGroup], is the last element.
func (c *Client) DeadLetters(ctx context.Context, topic, group string) iter.Seq2[DeadLetter, error] {
	return func(yield func(DeadLetter, error) bool) {
		if err := c.listDeadLetters(ctx, topic, group, yield); err != nil {
			yield(DeadLetter{}, err)
		}
	}
}

func (c *Client) listDeadLetters(ctx context.Context, topic, group string, yield func(DeadLetter, error) bool) error {
	if err := checkTopicAndGroup(topic, group); err != nil {
		return err
	}
	list := func(ctx context.Context) iter.Seq2[driver.DeadLetter, error] {
		return c.backend.DeadLetters(ctx, topic, group)
	}
	if err := scan(ctx, c, list, func(dead driver.DeadLetter) bool { return yield(deadLetterOf(dead), nil) }); err != nil {
		return fmt.Errorf("list dead letters of %s, group %s: %w", topic, group, err)
	}
	return nil
}

func deadLetterOf(dead driver.DeadLetter) DeadLetter {
	return DeadLetter{Message: storedMessage(dead.Record), Attempts: dead.Failures, Error: dead.Error, FailedAt: dead.FailedAt}
}

// Redrive delivers dead letters to their group again, now and from attempt 1.
// It returns how many of the IDs were dead letters. No IDs, no effect.
func (c *Client) Redrive(ctx context.Context, topic, group string, ids ...ID) (int, error) {
	return c.redriveOrDiscard(ctx, "redrive", topic, group, ids, c.backend.Redrive)
}

// Discard deletes dead letters for good. It returns how many of the IDs were dead letters.
func (c *Client) Discard(ctx context.Context, topic, group string, ids ...ID) (int, error) {
	return c.redriveOrDiscard(ctx, "discard", topic, group, ids, c.backend.Discard)
}

func (c *Client) redriveOrDiscard(ctx context.Context, verb, topic, group string, ids []ID,
	apply func(context.Context, string, string, []driver.ID) (int, error),
) (total int, err error) {
	distinct := make([]driver.ID, len(ids))
	for i, id := range ids {
		distinct[i] = driver.ID(id)
	}
	slices.SortFunc(distinct, func(a, b driver.ID) int { return slices.Compare(a[:], b[:]) })
	distinct = slices.Compact(distinct)
	err = c.groupCall(ctx, verb+" dead letters of", topic, group, func(ctx context.Context) error {
		count, err := apply(ctx, topic, group, distinct)
		total += count
		return err
	})
	return total, err
}
