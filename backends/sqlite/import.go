package sqlite

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

const (
	maxSinceAge = 2 * time.Minute
	purgeMargin = 2 * time.Second

	selectMessage = "SELECT 1 FROM anydelay_messages WHERE topic = ? AND id = ?"
	importCopy    = "INSERT OR REPLACE INTO anydelay_copies (topic, id, grp, timer, redriven, payload) VALUES (?, ?, ?, ?, ? IS NOT NULL, ?)"
)

// Replacing gives a message a new rowid and a delivery no owner, so an Export that has read the earlier copy leaves this one.
var (
	replaceMessages   = newBulk("INSERT OR REPLACE INTO anydelay_messages (topic, id, payload) VALUES ", "(?1, ?, ?)", "")
	replaceDeliveries = newBulk("INSERT OR REPLACE INTO anydelay_deliveries (topic, id, grp, ready_at, retry_at, failed_at, failures, error) VALUES ",
		"(?1, ?, ?, ?, ?, ?, ?, nullif(?, ''))", "")
)

func (b *backend) Import(ctx context.Context, topicName string, since time.Time, items []driver.Item) error {
	return b.storeItems(ctx, topicName, driver.Stamp{Clock: since.UnixNano()}, items, func(_ *conn, t *topic, h *history) error {
		switch {
		case time.Since(since) > maxSinceAge:
			return errors.New("the messages were read too long ago")
		case since.Before(h.purgedAt.Add(purgeMargin)):
			return errors.New("the topic has just been purged")
		}
		for i := range items {
			if name := items[i].Group; name != "" {
				if _, err := t.group(name); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

// storeItems runs prepare, and in the same transaction stores the items that are not outranked.
func (b *backend) storeItems(ctx context.Context, topicName string, since driver.Stamp, items []driver.Item, prepare func(*conn, *topic, *history) error) error {
	records := make([]driver.Record, len(items))
	for i := range items {
		records[i] = items[i].Record
	}
	if err := b.db.checkRoom(ctx, records); err != nil {
		return err
	}
	var t topic
	var shared []*driver.Record
	var owed []*driver.Item
	err := b.db.write(ctx, func(c *conn) (err error) {
		if t, err = b.findTopic(c, topicName); err != nil {
			return err
		}
		h, err := b.findHistory(c, topicName)
		if err != nil {
			return err
		}
		if err := prepare(c, &t, h); err != nil {
			return err
		}
		if err := h.loadItems(c, items); err != nil {
			return err
		}
		if shared, owed = h.admit(items, since); t.key == 0 && len(shared) > 0 {
			if t, err = b.ensureTopic(c, topicName); err != nil {
				return err
			}
		}
		if err := t.storeShared(c, shared, b.now()); err != nil {
			return err
		}
		if err := t.storeOwed(c, h, owed, b.now()); err != nil {
			return err
		}
		return h.save(c)
	})
	if err != nil {
		return err
	}
	if len(owed) > 0 {
		b.notifyIfSoon(t, slices.MinFunc(owed, func(a, b *driver.Item) int { return a.At.Compare(b.At) }).At)
	}
	if len(shared) > 0 {
		b.notifyIfSoon(t, shared[0].ID.Due())
	}
	return b.db.sync()
}

// admit notes the stamps of the items that are not outranked. It returns, in order of ID, those for all groups and those for one.
func (h *history) admit(items []driver.Item, since driver.Stamp) (shared []*driver.Record, owed []*driver.Item) {
	for i := range items {
		item := &items[i]
		if h.outranks(item, since) {
			continue
		}
		if hasStamp(item.Record) {
			h.raise(item.ID, stamps{stored: item.Stamp})
		}
		if item.Group == "" {
			shared = append(shared, &item.Record)
		} else {
			owed = append(owed, item)
		}
	}
	sortRecords(shared)
	slices.SortStableFunc(owed, func(a, b *driver.Item) int { return compareIDs(a.ID, b.ID) })
	return shared, owed
}

// outranks reports whether a change or a stored copy has precedence over an item.
// A cancel of an unnamed ID has that whatever the item's stamp, if it came after since.
func (h *history) outranks(item *driver.Item, since driver.Stamp) bool {
	own, key := h.stamps[item.ID], h.stamps[keyOf(item.Record)]
	if item.Timer != noTimer && !item.FailedAt.IsZero() {
		key.changed = key.cancelled
	}
	if !item.ID.Named() && own.cancelled.Compare(since) > 0 {
		return true
	}
	// A stored stamp may be that of another group's copy, which is no reason to drop this group's.
	return key.changed.Compare(item.Stamp) > 0 || item.Group == "" && own.stored.Compare(item.Stamp) > 0
}

// storeShared stores records for all groups as Put does, but replaces no other version of a timer.
func (t topic) storeShared(c *conn, sorted []*driver.Record, now time.Time) error {
	for _, record := range sorted {
		if record.Timer != noTimer {
			if err := t.addVersion(c, record); err != nil {
				return err
			}
		}
	}
	if err := t.replaceCopies(c, sorted); err != nil {
		return err
	}
	if err := t.store(c, replaceMessages, sorted); err != nil {
		return err
	}
	return t.deliverBehindCursors(c, sorted, now)
}

// storeOwed stores items that are each for one group, as deliveries. The payload is a message if no cursor
// can reach it, since groups then share it and the first release can read it. Otherwise it is a copy.
func (t topic) storeOwed(c *conn, h *history, sorted []*driver.Item, now time.Time) error {
	if len(sorted) == 0 {
		return nil
	}
	if err := t.advanceCursors(c, slices.MinFunc([][]byte{sorted[len(sorted)-1].ID[:], lastID(now)}, bytes.Compare)); err != nil {
		return err
	}
	var messages []*driver.Record
	var deliveries []importedDelivery
	for _, item := range sorted {
		g, _ := t.group(item.Group) // Import has checked
		id, d := item.ID[:], newImportedDelivery(item, g, now)
		newest := h.stamps[item.ID].stored.Compare(item.Stamp) <= 0
		isMessage := newest && item.Timer == noTimer && t.allPassed(id) && !item.ID.Due().After(now)
		if !isMessage {
			stored, err := c.first(selectMessage, t.key, id)
			if isMessage = stored != nil; err != nil {
				return err
			}
		}
		if !isMessage {
			if err := c.exec(importCopy, t.key, id, g.key, item.Timer[:], d.readyAt, item.Payload); err != nil {
				return err
			}
		} else if newest {
			messages = append(messages, &item.Record)
		}
		if !isMessage || g.passed(id) { // or else the group is owed the message already
			deliveries = append(deliveries, d)
		}
	}
	if err := t.store(c, replaceMessages, messages); err != nil {
		return err
	}
	return replaceDeliveries.exec(c, t.key, len(deliveries), func(args []any, i int) []any {
		d := deliveries[i]
		return append(args, d.item.ID[:], d.group, d.readyAt, d.retryAt, d.failedAt, int64(d.item.Failures), d.item.Error)
	})
}

// advanceCursors moves each cursor up to an ID, unless it would pass a message.
func (t topic) advanceCursors(c *conn, to []byte) error {
	for i, g := range t.groups {
		if g.passed(to) {
			continue
		}
		next, err := c.first(selectIDsBetween, t.key, g.cursor, to)
		if next == nil && err == nil {
			t.groups[i].cursor, err = to, c.exec(moveCursor, to, g.key)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// importedDelivery has the columns of an item's delivery, with nil for NULL.
type importedDelivery struct {
	item                       *driver.Item
	group                      int64
	readyAt, retryAt, failedAt any
}

func newImportedDelivery(item *driver.Item, g group, now time.Time) importedDelivery {
	d := importedDelivery{item: item, group: g.key}
	if !item.FailedAt.IsZero() {
		d.failedAt = item.FailedAt.UnixMilli()
		return d
	}
	due := item.ID.Due().UnixMilli()
	at := max(due, item.At.Add(time.Millisecond-1).UnixMilli()) // rounded up, so that it is never early
	if d.readyAt, d.failedAt = at, attemptState(item.Note, false); at > min(due, now.UnixMilli()) {
		d.retryAt = at
	}
	return d
}
