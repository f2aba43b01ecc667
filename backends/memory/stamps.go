package memory

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

const (
	stampLife   = 5 * time.Minute
	maxSinceAge = 2 * time.Minute
	purgeMargin = 2 * time.Second
)

// history is what a topic remembers of calls while two brokers are in use.
type history struct {
	keys    map[driver.ID]keyStamps // by key, and by the ID of a timer's version
	pruneAt int
}

type keyStamps struct {
	changed, cancelled driver.Stamp // the highest of all changes, and of cancels
	copy               driver.Stamp // of the record with that ID
	updated            time.Time
}

func higher(a, b driver.Stamp) driver.Stamp {
	if a.Compare(b) > 0 {
		return a
	}
	return b
}

func (h *history) update(id driver.ID, change func(*keyStamps)) {
	if len(h.keys) >= h.pruneAt {
		maps.DeleteFunc(h.keys, func(_ driver.ID, k keyStamps) bool { return time.Since(k.updated) > stampLife })
		h.pruneAt = 2*len(h.keys) + 64
	}
	if h.keys == nil {
		h.keys = map[driver.ID]keyStamps{}
	}
	k := h.keys[id]
	change(&k)
	k.updated = time.Now()
	h.keys[id] = k
}

func keyOf(r driver.Record) driver.ID {
	if r.Timer != (driver.ID{}) {
		return r.Timer
	}
	return r.ID
}

// withdrawOlder records a change on a key, and withdraws the copies that it outranks.
func (t *topic) withdrawOlder(key driver.ID, stamp driver.Stamp, cancel bool) {
	t.history.update(key, func(k *keyStamps) {
		if k.changed = higher(k.changed, stamp); cancel {
			k.cancelled = higher(k.cancelled, stamp)
		}
	})
	for _, id := range append(slices.Collect(maps.Keys(t.timers[key])), key) {
		switch {
		case t.history.keys[id].copy.Compare(stamp) >= 0 && (key.Named() || key.IsTimer()):
		case key.IsTimer() && !cancel:
			t.withdraw(id)
		default:
			t.remove(id)
		}
	}
	t.forgetGoneVersions(key)
}

func (b *backend) Apply(_ context.Context, topic string, c driver.Change) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	t := b.topic(topic)
	for _, key := range c.Replace {
		t.withdrawOlder(key, c.Stamp, false)
	}
	for _, key := range c.Cancel {
		t.withdrawOlder(key, c.Stamp, true)
	}
	for _, record := range c.Put {
		t.withdrawOlder(keyOf(record), c.Stamp, false)
		t.store(driver.Item{Pending: driver.Pending{Record: record, At: record.ID.Due()}, Stamp: c.Stamp}, c.Stamp)
	}
	t.notify()
	return nil
}

func (b *backend) Import(_ context.Context, topic string, since time.Time, items []driver.Item) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	t := b.topic(topic)
	switch {
	case time.Since(since) > maxSinceAge:
		return errors.New("the messages were read too long ago")
	case since.Before(b.purged[topic].Add(purgeMargin)):
		return errors.New("the topic has just been purged")
	case slices.ContainsFunc(items, func(item driver.Item) bool { return item.Group != "" && t.groups[item.Group] == nil }):
		return driver.ErrNoGroup
	}
	for _, item := range items {
		t.store(item, driver.Stamp{Clock: since.UnixNano()})
	}
	t.notify()
	return nil
}

// outranked reports whether a change or another copy has precedence over an item. Cancels of an unnamed ID count from since on.
func (h *history) outranked(item driver.Item, since driver.Stamp) bool {
	own, key := h.keys[item.ID], h.keys[keyOf(item.Record)]
	if item.Timer != (driver.ID{}) && !item.FailedAt.IsZero() {
		key.changed = key.cancelled
	}
	if !item.ID.Named() && own.cancelled.Compare(since) > 0 {
		return true
	}
	return key.changed.Compare(item.Stamp) > 0 || item.Group == "" && own.copy.Compare(item.Stamp) > 0
}

// store adds a copy, unless it is outranked.
func (t *topic) store(item driver.Item, since driver.Stamp) {
	if t.history.outranked(item, since) {
		return
	}
	if item.ID.Named() || item.Timer != (driver.ID{}) {
		t.history.update(item.ID, func(k *keyStamps) { k.copy = higher(k.copy, item.Stamp) })
	}
	e := &entry{Record: item.Record, at: item.At, failures: item.Failures, lastError: item.Error, note: item.Note}
	if g := t.groups[item.Group]; g == nil {
		t.withdraw(item.ID)
		t.scheduled.put(e)
	} else if !item.FailedAt.IsZero() {
		g.dead[item.ID] = driver.DeadLetter{Record: item.Record, Failures: item.Failures, Error: item.Error, FailedAt: item.FailedAt}
	} else if g.claimed[item.ID] == nil {
		g.waiting.remove(item.ID)
		g.waiting.put(e)
	}
	t.addVersion(item.Record)
}
