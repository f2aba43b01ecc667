package sqlite

import (
	"context"
	"encoding/binary"
	"slices"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

// A topic's history is its last purge and the stamps of its two-broker calls. It is found by the topic's
// name, since it must outlive the topic's row and must not create one. Plain calls never look at it.
const (
	stampLifetime = 5 * time.Minute

	selectHistory = "SELECT history, purged_at FROM anydelay_histories WHERE namespace = ? AND topic_name = ?"
	insertHistory = "INSERT INTO anydelay_histories (namespace, topic_name) VALUES (?, ?) RETURNING history"
	upsertPurge   = `
		INSERT INTO anydelay_histories (namespace, topic_name, purged_at) VALUES (?, ?, ?)
		ON CONFLICT DO UPDATE SET purged_at = excluded.purged_at`
	deleteUnusedHistories = `
		DELETE FROM anydelay_histories AS h WHERE purged_at < ? AND NOT EXISTS (SELECT 1 FROM anydelay_stamps WHERE history = h.history)`

	selectExpiredStamps = "SELECT history, id FROM anydelay_stamps INDEXED BY anydelay_stamps_by_time WHERE saved_at < ?"
	deleteStamps        = "DELETE FROM anydelay_stamps WHERE history = ? AND id = ?"
)

var (
	selectStamps = newBulk("SELECT id, changed, cancelled, stored FROM anydelay_stamps WHERE history = ?1 AND id IN (", "?", ")")
	upsertStamps = newBulk("INSERT OR REPLACE INTO anydelay_stamps VALUES ", "(?1, ?, ?, ?, ?, ?)", "")
)

// stamps is what is remembered of one ID.
type stamps struct {
	changed, cancelled driver.Stamp // the highest of all changes on it as a key, and of the cancels
	stored             driver.Stamp // of the record with that ID
}

// history is a topic's history within one transaction. Stamps must be loaded before they are used.
type history struct {
	backend  *backend
	topic    string
	key      int64 // 0 if it has no row
	purgedAt time.Time

	stamps  map[driver.ID]stamps
	unsaved []driver.ID
}

func (b *backend) findHistory(c *conn, topicName string) (*history, error) {
	h := &history{backend: b, topic: topicName, stamps: map[driver.ID]stamps{}}
	found, err := c.first(selectHistory, b.namespace, topicName)
	if found != nil {
		h.key, h.purgedAt = found.int(0), time.UnixMilli(found.int(1))
	}
	return h, err
}

// load reads the stamps of those IDs that it does not have yet.
func (h *history) load(c *conn, ids []driver.ID) error {
	if h.key == 0 {
		return nil
	}
	return selectStamps.each(h.key, len(ids), func(args []any, i int) []any { return append(args, ids[i][:]) }, func(query string, args ...any) error {
		found := c.query(query, args...)
		for ; found.row != nil; found.next() {
			id, _ := found.row.id()
			if _, loaded := h.stamps[id]; !loaded {
				h.stamps[id] = stamps{changed: found.row.stamp(1), cancelled: found.row.stamp(2), stored: found.row.stamp(3)}
			}
		}
		return found.close()
	})
}

// loadItems loads the stamps of the items' IDs and timers.
func (h *history) loadItems(c *conn, items []driver.Item) error {
	ids := make([]driver.ID, 0, len(items))
	for i := range items {
		ids = appendStamped(ids, items[i].Record)
	}
	return h.load(c, ids)
}

// appendStamped adds the IDs whose stamps bear on a record.
func appendStamped(ids []driver.ID, r driver.Record) []driver.ID {
	if r.Timer != noTimer {
		ids = append(ids, r.Timer)
	}
	return append(ids, r.ID)
}

// raise keeps the higher of each of an ID's stamps and those given.
func (h *history) raise(id driver.ID, to stamps) {
	s := h.stamps[id]
	h.stamps[id] = stamps{changed: higher(s.changed, to.changed), cancelled: higher(s.cancelled, to.cancelled), stored: higher(s.stored, to.stored)}
	h.unsaved = append(h.unsaved, id)
}

// save writes what was raised. It deletes as many expired stamps, so that they cannot pile up while no consumer runs.
func (h *history) save(c *conn) error {
	if len(h.unsaved) == 0 {
		return nil
	}
	if h.key == 0 {
		added, err := c.first(insertHistory, h.backend.namespace, h.topic)
		if err != nil {
			return err
		}
		h.key = added.int(0)
	}
	slices.SortFunc(h.unsaved, compareIDs)
	ids, now := slices.Compact(h.unsaved), time.Now().UnixMilli()
	err := upsertStamps.exec(c, h.key, len(ids), func(args []any, i int) []any {
		s := h.stamps[ids[i]]
		return append(args, ids[i][:], encodeStamp(s.changed), encodeStamp(s.cancelled), encodeStamp(s.stored), now)
	})
	if err == nil {
		_, err = expireStamps(c, len(ids))
	}
	return err
}

// expireStamps deletes up to limit rows, in any namespace, and reports whether more have expired.
func expireStamps(c *conn, limit int) (more bool, err error) {
	var expired []row
	found := c.query(selectExpiredStamps, time.Now().Add(-stampLifetime).UnixMilli())
	for ; found.row != nil && len(expired) < limit; found.next() {
		expired = append(expired, slices.Clone(found.row))
	}
	more, err = found.row != nil, found.close()
	for i := 0; err == nil && i < len(expired); i++ {
		err = c.exec(deleteStamps, expired[i][0], expired[i][1])
	}
	return more, err
}

// expireHistories deletes the file's expired stamps and purges, a batch at a time, until none is left or the time is up.
func (b *backend) expireHistories(ctx context.Context, until time.Time) (err error) {
	for more := true; more && err == nil && time.Now().Before(until); {
		err = b.db.write(ctx, func(c *conn) (err error) {
			if more, err = expireStamps(c, batchSize); more || err != nil {
				return err
			}
			return c.exec(deleteUnusedHistories, time.Now().Add(-stampLifetime).UnixMilli())
		})
	}
	return err
}

// keyOf returns the ID under which a record's changes are remembered.
func keyOf(r driver.Record) driver.ID {
	if r.Timer != noTimer {
		return r.Timer
	}
	return r.ID
}

// hasStamp reports whether a record can be replaced, and so needs a stamp of its own.
func hasStamp(r driver.Record) bool { return r.Timer != noTimer || r.ID.Named() }

// stampOf returns the stamp that a stored record is exported with.
func (h *history) stampOf(r driver.Record) driver.Stamp {
	return higher(h.stamps[r.ID].stored, h.stamps[keyOf(r)].changed)
}

func higher(a, b driver.Stamp) driver.Stamp {
	if a.Compare(b) > 0 {
		return a
	}
	return b
}

const stampSize = 12

func encodeStamp(s driver.Stamp) any {
	if s == (driver.Stamp{}) {
		return nil
	}
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(make([]byte, 0, stampSize), uint64(s.Clock)), s.Origin)
}

func (r row) stamp(column int) driver.Stamp {
	blob := r.bytes(column)
	if len(blob) != stampSize {
		return driver.Stamp{}
	}
	return driver.Stamp{Clock: int64(binary.BigEndian.Uint64(blob)), Origin: binary.BigEndian.Uint32(blob[8:])}
}
