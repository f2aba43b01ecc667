package conformance

import (
	"fmt"
	"time"

	"github.com/anydelay/anydelay/delay"
)

// topic makes calls on one topic that are expected to succeed.
type topic struct {
	c      *check
	client client
	name   string
	*topicRecord
}

// topicRecord is shared by the views of a topic through several clients.
type topicRecord struct {
	recent    []delay.ID        // published since beforeDue last looked
	excused   map[delay.ID]bool // may come in any version, or not at all
	published map[delay.ID]publication
	probes    int64
}

// newTopic returns a topic that no other case uses.
func (c *check) newTopic() *topic {
	c.Helper()
	return c.topicOn(c.client(0), c.newTopicName())
}

func (c *check) newTopicName() string { return fmt.Sprintf("t%d", c.topics.Add(1)) }

func (c *check) topicOn(client client, name string) *topic {
	return &topic{c, client, name, &topicRecord{excused: map[delay.ID]bool{}, published: map[delay.ID]publication{}}}
}

// via returns the same topic as another client sees it.
func (t *topic) via(client client) *topic { return &topic{t.c, client, t.name, t.topicRecord} }

func (t *topic) publish(msgs ...delay.Message) []delay.Message {
	t.c.Helper()
	ctx, cancel := t.c.call()
	defer cancel()
	began := time.Now()
	t.c.must("Publish", t.client.Publish(ctx, t.name, msgs...))
	t.recordPublish(span{began, time.Now()}, msgs)
	return msgs
}

func (t *topic) recordPublish(during span, msgs []delay.Message) {
	horizon := during.to.Add(maxAwaitedDelay)
	for _, m := range msgs {
		t.published[m.ID] = publication{calls: append(t.published[m.ID].calls, during)}
		t.recent = append(t.recent, m.ID)
		if due := m.ID.Due(); due.After(t.c.lastDue) && due.Before(horizon) {
			t.c.lastDue = due
		}
	}
}

func (t *topic) excuse(ids []delay.ID) {
	for _, id := range ids {
		t.excused[id] = true
	}
}

// cancel returns the time at which Cancel returned.
func (t *topic) cancel(msgs ...delay.Message) time.Time {
	t.c.Helper()
	ctx, cancel := t.c.call()
	defer cancel()
	t.c.must("Cancel", t.client.Cancel(ctx, t.name, idsOf(msgs...)...))
	return time.Now()
}

// cancelTimers cancels by name, and returns the time at which Cancel returned.
func (t *topic) cancelTimers(names ...string) time.Time {
	t.c.Helper()
	msgs := make([]delay.Message, len(names))
	for i, name := range names {
		msgs[i].ID = delay.TimerID(name)
	}
	return t.cancel(msgs...)
}

// awaitStats waits for the counts to be right, since they may lag while messages move.
func (t *topic) awaitStats(problem func(delay.Stats) error) {
	t.c.Helper()
	t.c.eventually(250*time.Millisecond, func() error {
		ctx, cancel := t.c.call()
		defer cancel()
		stats, err := t.client.Stats(ctx, t.name)
		t.c.must("Stats", err)
		if err := problem(stats); err != nil {
			return fmt.Errorf("wrong counts: %+v: %w", stats, err)
		}
		return nil
	})
}

func (g *group) deadLetters() []delay.DeadLetter {
	g.c.Helper()
	ctx, cancel := g.c.call()
	defer cancel()
	var letters []delay.DeadLetter
	for letter, err := range g.topic.client.DeadLetters(ctx, g.topic.name, g.name) {
		g.c.must("DeadLetters", err)
		letters = append(letters, letter)
	}
	return letters
}

// awaitDead waits until the group's dead letters are exactly these messages.
func (g *group) awaitDead(msgs ...delay.Message) map[delay.ID]delay.DeadLetter {
	g.c.Helper()
	var found map[delay.ID]delay.DeadLetter
	g.c.eventually(250*time.Millisecond, func() error {
		var f findings
		found = map[delay.ID]delay.DeadLetter{}
		extra := map[delay.ID]bool{}
		for _, letter := range g.deadLetters() {
			if extra[letter.ID] {
				f.add(duplicated, letter.ID, "is listed twice")
			}
			found[letter.ID], extra[letter.ID] = letter, true
		}
		for _, m := range msgs {
			if letter, ok := found[m.ID]; !ok {
				f.add(lost, m.ID, "%.40q is not listed", m.Body)
			} else if diff := difference(letter.Message, m); diff != "" {
				f.add(altered, m.ID, "%s", diff)
			}
			delete(extra, m.ID)
		}
		for id := range extra {
			f.add(unwanted, id, "%.40q is listed", found[id].Body)
		}
		return f.err("the dead letters of " + g.String())
	})
	return found
}

func (g *group) redrive(ids ...delay.ID) int {
	g.c.Helper()
	ctx, cancel := g.c.call()
	defer cancel()
	n, err := g.topic.client.Redrive(ctx, g.topic.name, g.name, ids...)
	g.c.must("Redrive", err)
	return n
}

func (g *group) discard(ids ...delay.ID) int {
	g.c.Helper()
	ctx, cancel := g.c.call()
	defer cancel()
	n, err := g.topic.client.Discard(ctx, g.topic.name, g.name, ids...)
	g.c.must("Discard", err)
	return n
}

// createEmpty calls CreateGroup, which unlike create needs an optional interface, and sends no probe.
func (g *group) createEmpty() {
	g.c.Helper()
	ctx, cancel := g.c.call()
	defer cancel()
	g.c.must("CreateGroup", g.topic.client.CreateGroup(ctx, g.topic.name, g.name))
}

func (g *group) delete() {
	g.c.Helper()
	ctx, cancel := g.c.call()
	defer cancel()
	g.c.must("DeleteGroup", g.topic.client.DeleteGroup(ctx, g.topic.name, g.name))
}
