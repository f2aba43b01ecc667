package logengine

import (
	"cmp"
	"context"
	"math/rand/v2"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine/control"
	"github.com/anydelay/anydelay/internal/shared/counts"
)

const (
	// maxConcurrentTopics bounds the topics whose groups a pass visits at once. Most of a visit is waiting.
	maxConcurrentTopics = 8
	// keepingUp is the lateness up to which a group's consumers are left to finish its backlog themselves.
	keepingUp = 10 * time.Second
	// backlogWait is the wait for records that were due a moment ago, and quietWait that for any more.
	backlogWait, quietWait = 3 * time.Second, 300 * time.Millisecond
	// maxOverstay is for a recurring record that a consumer holds already, whose next turn the mover must wait for.
	// After any fixed stay, the turns of some period would always fall between two passes.
	maxOverstay = 5 * time.Second
)

// exportGroups follows the ladder's part of a pass, and has the topic to itself.
func (t *topicExport) exportGroups(ctx context.Context) error {
	b, topic := t.export.backend, t.view.topic
	kept, err := t.backlog(ctx, nil)
	if err != nil {
		return err
	}
	t.left = counts.Add(t.left, kept.Unfinished)
	groups, err := b.transport.Groups(ctx, topic)
	if err != nil {
		return err
	}
	for name, g := range groups {
		left, err := t.exportBacklog(ctx, name, g)
		if err != nil {
			return err
		}
		t.left = counts.Add(t.left, left)
		if err := t.exportLetters(ctx, name, g); err != nil {
			return err
		}
	}
	return nil
}

func (t *topicExport) backlog(ctx context.Context, g Group) (Backlog, error) {
	return t.export.backend.transport.Backlog(ctx, t.view.topic, g, t.view.backlogFilter(time.Now()))
}

// exportBacklog joins a group only if its consumers will not empty it soon, since that disturbs them.
func (t *topicExport) exportBacklog(ctx context.Context, name string, g Group) (left int64, err error) {
	backlog, err := t.backlog(ctx, g)
	if err != nil {
		return 0, err
	}
	state, _, err := t.view.pauses.Get(ctx, g.ID(), t.export.began)
	if err != nil {
		return 0, err
	}
	served := state != control.Paused && backlog.Consumers > 0
	behind := backlog.Due != 0 && (backlog.Late < 0 || backlog.Late > keepingUp)
	until, recurs := t.recurring[name]
	if !recurs && !behind && (served || backlog.Unfinished == 0) {
		return backlog.Unfinished, nil
	}

	if recurs {
		until = time.Now().Add(max(0, time.Until(until)) + rand.N(maxOverstay))
	}
	receiver, err := t.export.backend.transport.JoinFirst(ctx, g)
	if err != nil {
		return 0, err
	}
	err = t.drain(ctx, name, receiver, backlog.Due, until)
	closing, cancel := finishContext(ctx)
	defer cancel()
	if err := cmp.Or(err, receiver.Close(closing)); err != nil {
		return 0, err
	}
	backlog, err = t.backlog(ctx, g)
	return backlog.Unfinished, err
}

// drain takes what a receiver gets, until it has had the records that were due and has stayed until that time.
func (t *topicExport) drain(ctx context.Context, name string, receiver Receiver, due int64, until time.Time) (err error) {
	tasks, ctx := errgroup.WithContext(ctx)
	tasks.SetLimit(maxConcurrentTakes)
	joined := time.Now()
	for received, lastAt, caughtUp := int64(0), joined, false; !caughtUp; {
		wait := quietWait
		if received < due || received == 0 && due < 0 {
			wait = backlogWait
		}
		deadline := lastAt.Add(max(wait, until.Add(quietWait).Sub(lastAt)))
		limited, cancel := context.WithDeadline(ctx, deadline)
		deliveries, failure := receiver.Receive(limited, driver.Limit{Records: maxBatchItems, Bytes: maxBatchBytes})
		cancel()
		if observer, ok := receiver.(FetchObserver); ok && failure == nil {
			observer.FetchDone()
		}
		if len(deliveries) == 0 {
			if expired := !time.Now().Before(deadline); expired {
				break
			} else if err = failure; err != nil {
				break
			}
			continue
		}
		// A group whose messages keep coming due is left to the next pass.
		received += int64(len(deliveries))
		caughtUp = received >= due && deliveries[0].Record().At.After(joined) && time.Now().After(until)
		tasks.Go(func() error { return t.takeDeliveries(ctx, name, receiver, deliveries) })
		lastAt = time.Now()
	}
	return cmp.Or(tasks.Wait(), err)
}

// takeDeliveries acknowledges those that are taken or withdrawn, and releases the others.
func (t *topicExport) takeDeliveries(ctx context.Context, name string, receiver Receiver, deliveries []Delivery) error {
	for _, d := range deliveries {
		d.Record().FindTimer()
	}
	withdrawn, checked, err := t.view.ofRecords(ctx, recordsOf(deliveries), fetchMarksAge)
	var finished, standing, released []Delivery
	var items []driver.Item
	for i, d := range deliveries {
		switch {
		case err != nil || d.State() != Held:
			released = append(released, d)
		case withdrawn[i]:
			finished = append(finished, d)
		default:
			standing, items = append(standing, d), append(items, d.Record().Item(name))
		}
	}
	taken := 0
	err = cmp.Or(err, t.export.takeItems(ctx, t.view.topic, checked, items, func(_, to int) error {
		taken = to
		return nil
	}))
	receiver.Release(append(released, standing[taken:]...))
	finishing, cancel := finishContext(ctx)
	defer cancel()
	return cmp.Or(err, receiver.Ack(finishing, append(finished, standing[:taken]...)))
}

func (t *topicExport) exportLetters(ctx context.Context, name string, g Group) error {
	x, topic, began := t.export, t.view.topic, time.Now()
	return x.backend.browse(ctx, topic, name, g, Selection{Contents: true}, tryToPrune, func(ctx context.Context, page []Letter, remove func([]Letter) error) (bool, error) {
		items := make([]driver.Item, len(page))
		for i, l := range page {
			items[i] = l.DeadItem(name)
		}
		return true, x.takeItems(ctx, topic, began, items, func(from, to int) error { return remove(page[from:to]) })
	})
}
