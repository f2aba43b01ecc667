package sqlite

import (
	"context"
	"iter"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/tally"
)

// A page of a listing ends at whichever of these it reaches first.
const (
	pageRows  = 500
	pageBytes = 1 << 20
)

const (
	selectDead = `
		SELECT d.id, ` + deliveryPayload + `, d.failures, d.error, d.failed_at
		FROM anydelay_deliveries d INDEXED BY anydelay_deliveries_by_time
		WHERE d.grp = ? AND d.ready_at IS NULL AND d.topic = ? AND d.id > ? ORDER BY d.id`

	deadDelivery = " WHERE topic = ? AND id = ? AND grp = ? AND ready_at IS NULL"
	redriveDead  = "UPDATE anydelay_deliveries SET ready_at = ?1, retry_at = ?1, owner = NULL, failures = NULL, failed_at = NULL, error = NULL" + deadDelivery
	deleteDead   = "DELETE FROM anydelay_deliveries" + deadDelivery
)

func (b *backend) DeadLetters(ctx context.Context, topicName, groupName string) iter.Seq2[driver.DeadLetter, error] {
	return func(yield func(driver.DeadLetter, error) bool) {
		for after := []byte{}; after != nil; {
			var page []driver.DeadLetter
			var err error
			if page, after, err = b.deadPage(ctx, topicName, groupName, after); err != nil {
				yield(driver.DeadLetter{}, err)
				return
			}
			for _, letter := range page {
				if !yield(letter, nil) {
					return
				}
			}
		}
	}
}

// deadPage returns the dead letters after an ID, and the ID to go on from, or nil.
func (b *backend) deadPage(ctx context.Context, topicName, groupName string, after []byte) (page []driver.DeadLetter, last []byte, err error) {
	err = b.db.read(ctx, func(c *conn) error {
		page, last = nil, nil
		t, g, err := b.findGroup(c, topicName, groupName)
		if err != nil {
			return err
		}
		found := c.query(selectDead, g.key, t.key, after)
		for size := 0; found.row != nil && last == nil; found.next() {
			r := found.row
			id, _ := r.id()
			page = append(page, driver.DeadLetter{
				Record:   driver.Record{ID: id, Payload: r.bytes(1)},
				Failures: int(r.int(2)),
				Error:    r.text(3),
				FailedAt: time.UnixMilli(r.int(4)),
			})
			if size += len(r.bytes(1)); size >= pageBytes || len(page) == pageRows {
				last = r.bytes(0)
			}
		}
		return found.close()
	})
	return page, last, err
}

func (b *backend) Redrive(ctx context.Context, topicName, groupName string, ids []driver.ID) (int, error) {
	return b.changeDead(ctx, topicName, groupName, ids, func(c *conn, t topic, g group, id []byte) (int64, error) {
		changed, err := c.change(redriveDead, b.now().UnixMilli(), t.key, id, g.key)
		if changed == 0 || !t.hasCopies {
			return changed, err
		}
		return changed, c.exec(flagCopy, t.key, id, g.key)
	})
}

func (b *backend) Discard(ctx context.Context, topicName, groupName string, ids []driver.ID) (int, error) {
	return b.changeDead(ctx, topicName, groupName, ids, func(c *conn, t topic, g group, id []byte) (int64, error) {
		changed, err := c.change(deleteDead, t.key, id, g.key)
		if changed == 0 {
			return 0, err
		}
		return changed, t.cleanUpStored(c, g, id)
	})
}

// changeDead applies change to each ID, one batch per transaction, and adds up the rows changed.
func (b *backend) changeDead(ctx context.Context, topicName, groupName string, ids []driver.ID,
	change func(c *conn, t topic, g group, id []byte) (int64, error),
) (total int, err error) {
	// The first round runs even with no IDs, to report a missing group.
	for {
		batch, count := ids[:min(len(ids), batchSize)], 0
		err := b.writeGroup(ctx, topicName, groupName, func(c *conn, t topic, g group) (err error) {
			for i := 0; err == nil && i < len(batch); i++ {
				var changed int64
				changed, err = change(c, t, g, batch[i][:])
				count += int(changed)
			}
			return err
		})
		if err != nil {
			return total, err
		}
		tally.Add(ctx, count)
		if count > 0 {
			b.db.file.notifier.notify(b.namespace, topicName)
		}
		if total, ids = total+count, ids[len(batch):]; len(ids) == 0 {
			return total, b.db.sync()
		}
	}
}
