package sqlite

import (
	"bytes"
	"math"
	"slices"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/payload"
)

// A batch has either deliveries, which it claims, dead or not, or messages for all groups, which it only reads.
const (
	selectShared = "SELECT id, payload, rowid FROM anydelay_messages WHERE topic = ? AND id > ? AND id <= ? ORDER BY id"

	// selectDeliveries starts at a number, since a damaged ID that is none sorts before all blobs.
	selectDeliveries = `
		SELECT d.id, ` + deliveryPayload + `, d.grp, d.ready_at, d.owner, d.retry_at, d.failures, d.error, d.failed_at,
			d.id > ?4 AND EXISTS (SELECT 1 FROM anydelay_messages WHERE topic = d.topic AND id = d.id)
		FROM anydelay_deliveries d WHERE d.topic = ?1 AND (d.id, d.grp) > (?2, ?3) ORDER BY d.id, d.grp`

	// setOwner claims a dead letter or a distant retry. A lease would bring that forward if the mover died.
	setOwner = "UPDATE anydelay_deliveries SET owner = ? WHERE topic = ? AND id = ? AND grp = ?"
)

// afterAllIDs is higher than any ID.
var afterAllIDs = bytes.Repeat([]byte{0xff}, len(driver.ID{})+1)

// exportBatch is what one transaction of Export has read.
type exportBatch struct {
	driver.Batch
	sources []source // of each item
	damaged row      // stored IDs that are not 16 bytes
	owner   int64    // of its claims, and of no other batch's
	now     time.Time

	rowsLeft, bytes int
	last            row  // the last that was read
	full            bool // so there may be more
}

// source is where an item is stored: in a message, or in a group's delivery.
type source struct {
	item  *driver.Item
	rowid int64 // of the message

	group          int64 // 0 for a message
	readyAt, owner any   // what releasing the delivery restores
}

// read visits the rows of a query, which begin with an ID and a payload, until the batch is full. It closes them.
func (batch *exportBatch) read(found *rows, visit func(row, driver.Record)) error {
	for ; found.row != nil; found.next() {
		id, intact := found.row.id()
		data := found.row.bytes(1)
		if batch.full = batch.rowsLeft == 0 || batch.bytes > 0 && batch.bytes+len(data) > pageBytes; batch.full {
			break
		}
		batch.rowsLeft, batch.bytes, batch.last = batch.rowsLeft-1, batch.bytes+len(data), append(batch.last[:0], found.row...)
		if intact {
			visit(found.row, driver.Record{ID: id, Payload: data, Timer: payload.TimerOf(data)})
		} else {
			batch.damaged = append(batch.damaged, found.row[0])
		}
	}
	return found.close()
}

func (batch *exportBatch) add(item driver.Item, from source) {
	if batch.Items == nil { // never grown, so that the sources can point into it
		batch.Items, batch.sources = make([]driver.Item, 0, batch.rowsLeft+1), make([]source, 0, batch.rowsLeft+1)
	}
	batch.Items = append(batch.Items, item)
	from.item = &batch.Items[len(batch.Items)-1]
	batch.sources = append(batch.sources, from)
}

func (batch *exportBatch) leaseEnd() int64 { return batch.now.Add(exportHorizon).UnixMilli() }

// addScheduled adds the messages that no consumer will fetch while take has them.
func (batch *exportBatch) addScheduled(c *conn, t topic, after row) error {
	return batch.addShared(c, t, after, lastID(batch.now.Add(exportHorizon)), afterAllIDs)
}

// addShared adds, for all groups, the messages after both a row and an ID, up to another ID.
func (batch *exportBatch) addShared(c *conn, t topic, after row, from, to []byte) error {
	if after != nil {
		from = slices.MaxFunc([][]byte{from, after.bytes(0)}, bytes.Compare)
	}
	return batch.read(c.query(selectShared, t.key, from, to), func(r row, record driver.Record) {
		batch.add(driver.Item{Pending: driver.Pending{Record: record, At: record.ID.Due()}}, source{rowid: r.int(2)})
	})
}

// addBacklog claims a group's messages from its cursor up to an ID that is due.
func (batch *exportBatch) addBacklog(c *conn, t topic, groupName string, to []byte) error {
	g, err := t.group(groupName)
	if err != nil {
		return ignoreNoGroup(err)
	}
	err = batch.read(c.query(selectPastCursor, t.key, g.cursor, to), func(_ row, record driver.Record) {
		due := record.ID.Due()
		batch.add(driver.Item{Pending: driver.Pending{Record: record, At: due, Group: g.name}}, source{group: g.key, readyAt: due.UnixMilli()})
	})
	if batch.last == nil || err != nil {
		return err
	}
	return t.claimUpTo(c, g, batch.last.bytes(0), batch.owner, batch.leaseEnd())
}

// addDeliveries claims the deliveries of all groups that no consumer holds.
func (batch *exportBatch) addDeliveries(c *conn, t topic, after row) error {
	if after == nil {
		after = row{int64(math.MinInt64), nil, int64(0)}
	}
	err := batch.read(c.query(selectDeliveries, t.key, after[0], after[2], lastID(batch.now)), func(r row, record driver.Record) {
		g, exists := t.groupByKey(r.int(2))
		dead, retryAt, notYetDue := r[3] == nil, r.int(5), r.int(9) != 0
		// Only a mover that has died can own a dead letter or a distant retry.
		held := r[4] != nil && !dead && r.int(3) > batch.now.UnixMilli() && retryAt <= batch.leaseEnd()
		if !exists || held || notYetDue {
			return
		}
		item := driver.Item{Pending: driver.Pending{Record: record, Group: g.name, Failures: int(max(r.int(6), 0)), Error: r.text(7)}}
		if dead {
			item.FailedAt = time.UnixMilli(max(r.int(8), 0))
			item.At = item.FailedAt
		} else {
			item.At = time.UnixMilli(max(record.ID.Due().UnixMilli(), retryAt))
			item.Note, _ = r.attemptState(8)
		}
		batch.add(item, source{group: g.key, readyAt: r[3], owner: r[4]})
	})
	for i := 0; err == nil && i < len(batch.sources); i++ {
		from := batch.sources[i]
		if readyAt, _ := from.readyAt.(int64); from.readyAt == nil || readyAt >= batch.leaseEnd() {
			err = c.exec(setOwner, batch.owner, t.key, from.item.ID[:], from.group)
		} else {
			err = c.exec(claimReady, batch.leaseEnd(), batch.owner, t.key, from.item.ID[:], from.group)
		}
	}
	return err
}

func (batch *exportBatch) addStamps(c *conn, b *backend) error {
	h, err := b.historyOf(c, batch.Topic, batch.sources)
	if err != nil {
		return err
	}
	for i := range batch.Items {
		batch.Items[i].Stamp = h.stampOf(batch.Items[i].Record)
	}
	return nil
}

// historyOf returns a topic's history, with the stamps of those items that have one.
func (b *backend) historyOf(c *conn, topicName string, sources []source) (*history, error) {
	h, err := b.findHistory(c, topicName)
	if h.key == 0 || err != nil {
		return h, err
	}
	var ids []driver.ID
	for _, from := range sources {
		if hasStamp(from.item.Record) {
			ids = appendStamped(ids, from.item.Record)
		}
	}
	return h, h.load(c, ids)
}
