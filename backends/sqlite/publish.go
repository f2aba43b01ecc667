package sqlite

import (
	"bytes"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

// insertSizes are the numbers of rows for which an insert is kept prepared.
var insertSizes = []int{64, 8, 1}

// insertMessages has a statement for each of insertSizes. OR FAIL spares SQLite
// a journal for undoing the statement alone.
var insertMessages = func() (statements []string) {
	for _, size := range insertSizes {
		statements = append(statements, "INSERT OR FAIL INTO anydelay_messages (topic, id, payload) VALUES (?1, ?, ?)"+
			strings.Repeat(", (?1, ?, ?)", size-1)+" ON CONFLICT (topic, id) DO UPDATE SET payload = excluded.payload")
	}
	return statements
}()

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
	// In ID order, messages that come due together share pages. The sort is
	// stable, so that the later of two with one ID wins.
	sorted := withoutReplaced(records)
	slices.SortStableFunc(sorted, func(a, b *driver.Record) int { return bytes.Compare(a.ID[:], b.ID[:]) })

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
		if err := t.store(c, toInsert); err != nil {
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

func (t topic) store(c *conn, records []*driver.Record) error {
	args := make([]any, 0, 1+2*min(len(records), insertSizes[0]))
	for i, size := range insertSizes {
		for ; len(records) >= size; records = records[size:] {
			args = append(args[:0], t.key)
			for _, record := range records[:size] {
				args = append(args, record.ID[:], record.Payload)
			}
			if err := c.exec(insertMessages[i], args...); err != nil {
				return err
			}
		}
	}
	return nil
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
	if t.anyPassed(id) {
		if err := c.exec(deleteDeliveries, t.key, id); err != nil {
			return err
		}
	}
	return t.forgetTimer(c, timer, id)
}
