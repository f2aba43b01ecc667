package logengine

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/shared/concur"
	"github.com/anydelay/anydelay/internal/shared/limits"
)

const (
	// lookupsPerSpan is how often a client asks whether its namespace has checks. No check is urgent for a span.
	lookupsPerSpan = 25

	minCheckBackoff, maxCheckBackoff = 250 * time.Millisecond, time.Minute
	// checkTimeout bounds a batch's reading, and then its writing. The next batch resumes a read that was cut off.
	checkTimeout = 5 * time.Minute
	// checkFinishTimeout lets a closing client finish its writes, which the next checker would otherwise repeat.
	checkFinishTimeout = 5 * time.Second
	// postponeFor is how long a check that cannot be finished waits for its next try.
	postponeFor = time.Minute

	maxCheckRecords, maxCheckBytes = 1000, 4 << 20
)

// checker consumes the checks' group, once the namespace has one.
//
// A check is acknowledged when the broker has stored what follows from it, or when nothing does. One that cannot
// be finished is postponed, so that it holds up no other. If even that fails, it is released.
type checker struct{ *timers }

// checkTask is a delivery of the checks' group.
type checkTask struct {
	delivery Delivery
	envelope.Check
	next Write // of what follows from the check; nil to postpone it
}

func (c checker) run(ctx context.Context) {
	for backoff := minCheckBackoff; ; backoff = min(2*backoff, maxCheckBackoff) {
		g, err := c.awaitGroup(ctx)
		if err == nil {
			err = c.serve(ctx, g)
		}
		if c.report(ctx, err); !concur.Sleep(ctx, backoff) {
			return
		}
	}
}

func (c checker) report(ctx context.Context, err error) {
	switch {
	case ctx.Err() != nil:
	case errors.Is(err, driver.ErrRefused):
		c.log.Error("this client may not check long timers, so they wait unless another client does", "topic", CheckTopic, "error", err)
	case c.hasGroup.Load():
		c.log.Warn("could not check long timers; trying again", "topic", CheckTopic, "error", err)
	default: // the client's consumers or relay report an outage
		c.backend.config.Logger.Debug("could not ask whether there are long timers to check", "error", err)
	}
}

func (c checker) awaitGroup(ctx context.Context) (Group, error) {
	for {
		g, err := findGroup(ctx, c.backend.transport, CheckTopic, checkGroup)
		if err == nil {
			c.hasGroup.Store(true)
		}
		if !errors.Is(err, driver.ErrNoGroup) {
			return g, err
		}
		c.hasGroup.Store(false)
		select {
		case <-c.groupAdded:
		case <-time.After(c.span / lookupsPerSpan):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// serve outlasts outages, and returns when ctx ends or the broker refuses.
func (c checker) serve(ctx context.Context, g Group) error {
	receiver, err := g.Join(ctx)
	if err != nil {
		return err
	}
	finishing, cancel := concur.WithGrace(ctx, checkFinishTimeout)
	defer cancel()
	for backoff := minCheckBackoff; ctx.Err() == nil && !errors.Is(err, driver.ErrRefused); {
		var deliveries []Delivery
		if deliveries, err = receiver.Receive(ctx, driver.Limit{Records: maxCheckRecords, Bytes: maxCheckBytes}); err == nil {
			err = c.handle(ctx, finishing, receiver, deliveries)
		}
		if err == nil {
			backoff = minCheckBackoff
			continue
		}
		c.report(ctx, err)
		concur.Sleep(ctx, backoff)
		backoff = min(2*backoff, maxCheckBackoff)
	}
	if failure := receiver.Close(finishing); failure != nil {
		c.log.Warn("could not leave the group that checks long timers cleanly; some may come twice", "error", failure)
	}
	return err
}

// handle reads until reading ends, and writes until writing does.
func (c checker) handle(reading, writing context.Context, receiver Receiver, deliveries []Delivery) error {
	if observer, ok := receiver.(FetchObserver); ok {
		defer observer.FetchDone()
	}
	tasks := make([]*checkTask, len(deliveries))
	var letters []*checkTask
	byTopic := map[string][]*checkTask{}
	for i, d := range deliveries {
		check, err := d.Record().Unwrap()
		if err == nil && limits.CheckName("topic", check.Record.Topic) != nil {
			err = envelope.ErrDamaged
		}
		switch tasks[i] = (&checkTask{delivery: d, Check: check}); {
		case errors.Is(err, envelope.ErrNewer):
			c.log.Error("a long timer is left for an upgraded client", "error", err)
		case err != nil:
			tasks[i].next = c.setAside(writing, receiver.Group(), d.Record(), err)
		case check.Letters:
			letters = append(letters, tasks[i])
		default:
			byTopic[check.Record.Topic] = append(byTopic[check.Record.Topic], tasks[i])
		}
	}

	limited, cancel := context.WithTimeout(reading, checkTimeout)
	defer cancel()
	var standing []*checkTask
	for topic, timers := range byTopic {
		standing = append(standing, c.dropWithdrawn(limited, topic, timers)...)
	}
	c.checkLetters(limited, letters)

	writing, cancel = context.WithTimeout(writing, checkTimeout)
	defer cancel()
	if reading.Err() == nil {
		c.sendOn(writing, standing)
	}
	return c.settle(writing, receiver, tasks, reading.Err() == nil)
}

// setAside makes a damaged or foreign record a dead letter of the checks' group, where an operator can see it.
func (c checker) setAside(ctx context.Context, g Group, r *envelope.Record, cause error) Write {
	c.log.Error("a record that is no check of a timer is now a dead letter", "topic", CheckTopic, "group", checkGroup, "error", cause)
	letter := r.Bury(g.Address(), driver.Outcome{At: time.UnixMilli(time.Now().UnixMilli()), Error: cause.Error()})
	return sendEach(ctx, []envelope.Record{letter}, g.Bury)[0]
}

// dropWithdrawn returns the tasks whose records stand. If the marks cannot be read they all do, and their next check goes further back.
func (c checker) dropWithdrawn(ctx context.Context, topic string, tasks []*checkTask) (standing []*checkTask) {
	records := make([]*envelope.Record, len(tasks))
	for i, task := range tasks {
		records[i] = &task.Record
	}
	withdrawn, checked, err := withdrawals{topic, c.readers.borrow(topic), c.backend.pauses}.ofTimers(ctx, records, fetchMarksAge)
	if err != nil {
		if c.ctx.Err() == nil {
			c.log.Warn("long timers go on unchecked; if that lasts for days, replaced or cancelled ones may be delivered", "topic", topic, "error", err)
		}
		return tasks
	}
	for i, task := range tasks {
		if withdrawn[i] {
			task.next = FinishedWrite{}
		} else {
			task.Record, standing = task.Record.CheckedAt(checked), append(standing, task)
		}
	}
	return standing
}

// sendOn starts the records towards their next check, or their groups.
func (c checker) sendOn(ctx context.Context, tasks []*checkTask) {
	type destination struct{ topic, groupID string }
	byDestination, now := map[destination][]*checkTask{}, time.Now()
	for _, task := range tasks {
		if to := (destination{task.Record.Topic, task.GroupID}); task.delivery.State() == Held {
			byDestination[to] = append(byDestination[to], task)
		}
		if at := task.delivery.Record().At; at.After(now) {
			now = at // or a last check that came early would be followed by another
		}
	}
	for to, tasks := range byDestination {
		records := make([]envelope.Record, len(tasks))
		for i, task := range tasks {
			records[i] = task.Record
		}
		direct := func(ctx context.Context, records []envelope.Record) ([]Write, error) {
			return c.sendUnwrapped(ctx, to.topic, to.groupID, records)
		}
		for i, w := range sendEach(ctx, records, func(ctx context.Context, records []envelope.Record) ([]Write, error) {
			return c.sendChecked(ctx, records, to.groupID, now, direct)
		}) {
			tasks[i].next = w
		}
	}
}

func (c checker) sendUnwrapped(ctx context.Context, topic, groupID string, records []envelope.Record) ([]Write, error) {
	if groupID == "" {
		return c.backend.transport.Publish(ctx, topic, records)
	}
	switch _, g, err := findGroupByID(ctx, c.backend.transport, topic, groupID); {
	case err != nil:
		return nil, err
	case g != nil:
		return g.Send(ctx, records)
	}
	c.log.For(groupID).Warn("dropped the retries and snoozes of timers whose group no longer exists", "topic", topic, "group", records[0].Group)
	return slices.Repeat([]Write{FinishedWrite{}}, len(records)), nil
}

// settle acknowledges the tasks that are finished or that it may and can postpone, and releases the others.
func (c checker) settle(ctx context.Context, receiver Receiver, tasks []*checkTask, mayPostpone bool) (err error) {
	var finished, unfinished, released []Delivery
	var postponed []envelope.Record
	for _, task := range tasks {
		if task.next != nil {
			failure := Await(ctx, task.next)
			if failure == nil {
				finished = append(finished, task.delivery)
				continue
			}
			c.log.Error("a long timer could not be sent on; it is kept, and tried again", "topic", task.Record.Topic, "error", failure)
		}
		if !mayPostpone || task.delivery.State() != Held {
			released = append(released, task.delivery)
			continue
		}
		again := *task.delivery.Record()
		again.Group, again.At = "", time.UnixMilli(time.Now().Add(min(postponeFor, c.span)).UnixMilli())
		unfinished, postponed = append(unfinished, task.delivery), append(postponed, again)
	}
	for i, w := range sendEach(ctx, postponed, c.publishChecks) {
		failure := Await(ctx, w)
		if err = cmp.Or(err, failure); failure == nil {
			finished = append(finished, unfinished[i])
		} else {
			released = append(released, unfinished[i])
		}
	}
	receiver.Release(released)
	return cmp.Or(err, receiver.Ack(ctx, finished))
}
