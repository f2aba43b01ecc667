package sqlite

import (
	"bytes"
	"context"
	"slices"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

// OR FAIL spares SQLite a journal for undoing the statement alone.
var upsertMessages = newBulk("INSERT OR FAIL INTO anydelay_messages (topic, id, payload) VALUES ", "(?1, ?, ?)",
	" ON CONFLICT (topic, id) DO UPDATE SET payload = excluded.payload")

const (
	// Replacing a delivery takes it from its owner, whose outcome then changes nothing.
	insertDelivery = "INSERT OR REPLACE INTO anydelay_deliveries (topic, id, grp, ready_at) VALUES (?, ?, ?, ?)"

	deleteMessage    = "DELETE FROM anydelay_messages WHERE topic = ? AND id = ?"
	deleteDeliveries = "DELETE FROM anydelay_deliveries WHERE topic = ? AND id = ?"
)

func (b *backend) Put(ctx context.Context, topicName string, records []driver.Record) error {
	if len(records) == 0 {
		return nil
	}
	sorted := withoutReplaced(records)
	sortRecords(sorted)

	if err := b.db.checkRoom(ctx, records); err != nil {
		return err
	}
	var t topic
	err := b.db.write(ctx, func(c *conn) (err error) {
		if t, err = b.ensureTopic(c, topicName); err != nil {
			return err
		}
		toInsert, err := t.setTimers(c, sorted)
		if err != nil {
			return err
		}
		if err := t.replaceCopies(c, toInsert); err != nil {
			return err
		}
		if err := t.store(c, upsertMessages, toInsert); err != nil {
			return err
		}
		return t.deliverBehindCursors(c, sorted, b.now())
	})
	if err != nil {
		return err
	}
	b.notifyIfSoon(t, sorted[0].ID.Due())
	if err := b.db.sync(); err != nil {
		// Consumers can see the records already.
		return &driver.PartialError{Err: err, Resume: func(ctx context.Context, _, _ int) error { return b.db.retrySync(ctx) }}
	}
	return nil
}

func compareIDs(a, b driver.ID) int { return bytes.Compare(a[:], b[:]) }

// sortRecords puts messages that come due together on the same pages. It is stable, so that the later of two with one ID wins.
func sortRecords(records []*driver.Record) {
	slices.SortStableFunc(records, func(a, b *driver.Record) int { return bytes.Compare(a.ID[:], b.ID[:]) })
}

func (t topic) store(c *conn, insert bulk, records []*driver.Record) error {
	return insert.exec(c, t.key, len(records), func(args []any, i int) []any { return append(args, records[i].ID[:], records[i].Payload) })
}

// deliverBehindCursors gives each group a delivery for the records behind its cursor.
func (t topic) deliverBehindCursors(c *conn, sorted []*driver.Record, now time.Time) error {
	for _, g := range t.groups {
		for _, record := range sorted {
			if !g.passed(record.ID[:]) {
				break
			}
			readyAt := max(record.ID.Due().UnixMilli(), now.UnixMilli())
			if err := c.exec(insertDelivery, t.key, record.ID[:], g.key, readyAt); err != nil {
				return err
			}
		}
	}
	return nil
}

// notifyIfSoon wakes the topic's consumers for work that is ready at that time,
// unless their polling will find it early enough.
func (b *backend) notifyIfSoon(t topic, readyAt time.Time) {
	if len(t.groups) > 0 && readyAt.Sub(b.now()) < 2*pollInterval {
		b.db.file.notifier.notify(b.namespace, t.name)
	}
}

func (b *backend) Cancel(ctx context.Context, topicName string, ids []driver.ID) error {
	return splitWhenFull(ids, func(ids []driver.ID) error { return b.cancel(ctx, topicName, ids) })
}

func (b *backend) cancel(ctx context.Context, topicName string, ids []driver.ID) error {
	return b.db.writeDurably(ctx, func(c *conn) error {
		t, err := b.findTopic(c, topicName)
		if err != nil || t.key == 0 {
			return err
		}
		for i := 0; err == nil && i < len(ids); i++ {
			if ids[i].IsTimer() {
				err = t.cancelTimer(c, ids[i])
			} else {
				err = t.cancelMessage(c, ids[i][:])
			}
		}
		return err
	})
}

func (t topic) cancelMessage(c *conn, id []byte) error {
	if err := t.deleteCopies(c, copiesOfID, id); err != nil {
		return err
	}
	timer, err := t.timerOf(c, id)
	if err != nil {
		return err
	}
	return t.withdraw(c, id, timer)
}

// withdraw deletes a message, which may be a timer's version, and its deliveries.
func (t topic) withdraw(c *conn, id []byte, timer driver.ID) error {
	if err := c.exec(deleteMessage, t.key, id); err != nil {
		return err
	}
	return t.forgetMessage(c, id, timer)
}

// forgetMessage deletes the deliveries and the timer's row of a message that has been deleted.
func (t topic) forgetMessage(c *conn, id []byte, timer driver.ID) error {
	if t.anyPassed(id) {
		if err := c.exec(deleteDeliveries, t.key, id); err != nil {
			return err
		}
	}
	return t.forgetTimer(c, timer, id)
}
