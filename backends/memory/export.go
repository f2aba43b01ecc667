package memory

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

const (
	// exportHorizon is longer than a batch may take, so nothing that is exported comes due meanwhile.
	exportHorizon                = 15 * time.Second
	maxBatchItems, maxBatchBytes = 1000, 1 << 20
)

func (b *backend) Identity(context.Context) (string, error) { return b.identity, nil }

func (b *backend) Groups(_ context.Context, topic string) (map[string]bool, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	paused := map[string]bool{}
	for name, g := range b.peek(topic).groups {
		paused[name] = g.paused
	}
	return paused, nil
}

func (b *backend) Export(ctx context.Context, topics []string, everything bool, take func(context.Context, driver.Batch) error) (map[string]int64, error) {
	if everything {
		topics, _ = b.Topics(ctx)
	}
	left := map[string]int64{}
	for _, name := range slices.Sorted(slices.Values(topics)) {
		for {
			batch, finish := b.nextBatch(name)
			if len(batch.Items) == 0 {
				break
			}
			err := take(ctx, batch)
			if finish(err == nil); err != nil {
				return nil, err
			}
		}
		left[name] = b.countCopies(name)
	}
	return left, nil
}

// export is a batch that is being filled, with what ends each item's wait for the outcome.
type export struct {
	driver.Batch
	topic *topic
	bytes int
	ends  []func(taken bool)
}

// add reports false if the batch has no room for the item.
func (x *export) add(item driver.Item, end func(taken bool)) bool {
	if len(x.Items) == maxBatchItems || x.bytes+len(item.Payload) > maxBatchBytes {
		return false
	}
	keys := x.topic.history.keys
	item.Stamp = higher(keys[item.ID].copy, keys[keyOf(item.Record)].changed)
	x.Items, x.bytes, x.ends = append(x.Items, item), x.bytes+len(item.Payload), append(x.ends, end)
	return true
}

// addShared adds the entries for all groups that nobody will fetch meanwhile. They stay where they are until they are taken.
func (x *export) addShared(q *dueQueue, from time.Time) {
	for _, e := range q.entries {
		if !e.at.Before(from) && !x.add(driver.Item{Pending: e.pending("")}, func(taken bool) {
			if taken && q.byID[e.ID] == e {
				q.remove(e.ID)
			}
		}) {
			return
		}
	}
}

// addGroup adds a group's dead letters, and claims its waiting entries.
func (x *export) addGroup(name string, g *group) {
	for _, l := range g.deadLetters() {
		item := driver.Item{Pending: driver.Pending{Record: l.Record, At: l.FailedAt, Group: name, Failures: l.Failures, Error: l.Error}, FailedAt: l.FailedAt}
		if !x.add(item, func(taken bool) {
			if taken && g.dead[l.ID].FailedAt.Equal(l.FailedAt) {
				delete(g.dead, l.ID)
			}
		}) {
			return
		}
	}
	for g.waiting.Len() > 0 {
		e := g.waiting.entries[0]
		if !x.add(driver.Item{Pending: e.pending(name)}, func(taken bool) {
			if g.claimed[e.ID] == e {
				if delete(g.claimed, e.ID); !taken {
					g.waiting.put(e)
				}
			}
		}) {
			return
		}
		g.waiting.remove(e.ID)
		g.claimed[e.ID], e.holder, e.claim = e, nil, nil
	}
}

func (b *backend) nextBatch(name string) (_ driver.Batch, finish func(taken bool)) {
	b.mu.Lock()
	defer b.mu.Unlock()
	t, now := b.peek(name), time.Now()
	x := &export{Batch: driver.Batch{Topic: name, Checked: now}, topic: t}
	x.addShared(t.scheduled, now.Add(exportHorizon))
	x.addShared(t.kept, time.Time{})
	for _, group := range slices.Sorted(maps.Keys(t.groups)) {
		x.addGroup(group, t.groups[group])
	}
	return x.Batch, func(taken bool) {
		b.mu.Lock()
		defer b.mu.Unlock()
		for i, end := range x.ends {
			end(taken)
			t.forgetIfGone(x.Items[i].Record)
		}
		t.notify()
	}
}

func (b *backend) countCopies(name string) int64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	t := b.peek(name)
	count := t.scheduled.Len() + t.kept.Len()
	for _, g := range t.groups {
		count += g.waiting.Len() + len(g.claimed) + len(g.dead)
	}
	return int64(count)
}
