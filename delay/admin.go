package delay

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/anydelay/anydelay/delay/driver"
)

// Stats counts a topic's messages, for operators. Counts are approximate while
// messages move, and on Kafka and RabbitMQ they include cancelled messages.
// Any count, a group's too, is -1 where the broker cannot tell.
type Stats struct {
	Scheduled int64 // not yet due on this topic
	Ladder    int64 // Kafka and RabbitMQ: not yet due in the whole namespace
	Kept      int64 // due, and kept for a first group
	Groups    []GroupStats
}

// GroupStats counts one group's messages.
type GroupStats struct {
	Name      string
	Due, Dead int64 // Due may leave out what consumers hold
	// Retrying counts what waits for a retry or the end of a snooze. Where it is -1, ask [Client.Inspect].
	Retrying int64
}

// Stats counts the topic's messages, with its groups in order of name.
func (c *Client) Stats(ctx context.Context, topic string) (Stats, error) {
	if err := checkTopic(topic); err != nil {
		return Stats{}, err
	}
	var counted driver.Stats
	err := c.call(ctx, func(ctx context.Context) (err error) {
		counted, err = c.backend.Stats(ctx, topic)
		return err
	})
	if err != nil {
		return Stats{}, fmt.Errorf("stats of %s: %w", topic, err)
	}
	stats := Stats{Scheduled: counted.Scheduled, Ladder: counted.Ladder, Kept: counted.Kept}
	_, notLister := driver.As[driver.Lister](c.backend)
	for _, group := range counted.Groups {
		if notLister != nil {
			group.Retrying = -1 // the backend was written before there was such a count
		}
		stats.Groups = append(stats.Groups, GroupStats(group))
	}
	slices.SortFunc(stats.Groups, func(a, b GroupStats) int { return cmp.Compare(a.Name, b.Name) })
	return stats, nil
}

// Ping returns nil once the broker has answered. Unlike other calls, it makes only one try.
func (c *Client) Ping(ctx context.Context) error {
	pinger, err := driver.As[driver.Pinger](c.backend)
	if err == nil {
		err = c.callOnce(ctx, pinger.Ping)
	}
	if err != nil {
		return fmt.Errorf("ping: %w", err)
	}
	return nil
}

// CreateGroup creates a group, unless it exists. From then on the group collects
// what comes due, as it would after its first Consume.
func (c *Client) CreateGroup(ctx context.Context, topic, group string) error {
	return c.groupCall(ctx, "create on", topic, group, func(ctx context.Context) error {
		creator, err := driver.As[driver.GroupCreator](c.backend)
		if err != nil {
			return err
		}
		return creator.CreateGroup(ctx, topic, group)
	})
}

// Pause keeps a group's consumers, present and later, from starting handlers: from 2 s after
// it returns until [Client.Resume]. Running handlers go on, and messages wait in the broker
// with no attempt counted. A group that does not exist is an [ErrNoGroup].
func (c *Client) Pause(ctx context.Context, topic, group string) error {
	return c.setPaused(ctx, "pause", topic, group, true)
}

// Resume ends a group's pause, if it has one.
func (c *Client) Resume(ctx context.Context, topic, group string) error {
	return c.setPaused(ctx, "resume", topic, group, false)
}

func (c *Client) setPaused(ctx context.Context, verb, topic, group string, paused bool) error {
	return c.groupCall(ctx, verb, topic, group, func(ctx context.Context) error {
		pauser, err := driver.As[driver.Pauser](c.backend)
		if err != nil {
			return err
		}
		return pauser.SetPaused(ctx, topic, group, paused)
	})
}

// DeleteGroup removes a group with its due messages and dead letters, so that
// nothing more is kept for it. Stop its consumers first.
func (c *Client) DeleteGroup(ctx context.Context, topic, group string) error {
	return c.groupCall(ctx, "delete from", topic, group, func(ctx context.Context) error {
		return c.backend.DeleteGroup(ctx, topic, group)
	})
}

// groupCall is call for an operation on one group. It validates the names, and puts them and the verb in
// any error.
func (c *Client) groupCall(ctx context.Context, verb, topic, group string, call func(context.Context) error) error {
	if err := checkTopicAndGroup(topic, group); err != nil {
		return err
	}
	if err := c.call(ctx, call); err != nil {
		return fmt.Errorf("%s %s, group %s: %w", verb, topic, group, err)
	}
	return nil
}

// call is callOnce with retries.
func (c *Client) call(ctx context.Context, call func(context.Context) error) error {
	return c.callOnce(ctx, func(bound context.Context) error {
		return c.retryCall(ctx, func() error { return call(bound) })
	})
}

// callOnce runs a backend call, and registers it so that Close can cancel it and wait for it.
func (c *Client) callOnce(ctx context.Context, call func(context.Context) error) error {
	if !c.calls.begin() {
		return ErrClosed
	}
	defer c.calls.end()
	bound, release := c.calls.cancelOnClose(ctx)
	defer release()
	return call(bound)
}
