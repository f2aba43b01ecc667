package sqlite

import (
	"context"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

// startsLifetime is how long a consumer's entry of starts is kept after it was saved.
const startsLifetime = 24 * time.Hour

const (
	ofGroup = " WHERE topic = ? AND grp = ?"

	insertPause = "INSERT OR IGNORE INTO anydelay_pauses VALUES (?, ?)"
	deletePause = "DELETE FROM anydelay_pauses" + ofGroup

	selectReservation = "SELECT reserved_until FROM anydelay_rates" + ofGroup
	upsertReservation = "INSERT OR REPLACE INTO anydelay_rates VALUES (?, ?, ?)"

	selectStarts = "SELECT consumer, entry FROM anydelay_starts" + ofGroup + " AND saved_at >= ?"
	deleteStarts = "DELETE FROM anydelay_starts" + ofGroup + " AND (consumer = ? OR saved_at < ?)"
	insertStarts = "INSERT INTO anydelay_starts VALUES (?, ?, ?, ?, ?)"
)

func (b *backend) SetPaused(ctx context.Context, topicName, groupName string, paused bool) error {
	change := deletePause
	if paused {
		change = insertPause
	}
	err := b.writeGroup(ctx, topicName, groupName, func(c *conn, t topic, g group) error { return c.exec(change, t.key, g.key) })
	if err != nil {
		return err
	}
	return b.db.sync()
}

// Reserve does not sync: after a power cut, the reservation's holder is gone too.
func (b *backend) Reserve(ctx context.Context, topicName, groupName string, r driver.Reservation) (start time.Time, err error) {
	err = b.writeGroup(ctx, topicName, groupName, func(c *conn, t topic, g group) error {
		last, err := c.first(selectReservation, t.key, g.key)
		if start = r.From; last != nil {
			if end := time.UnixMicro(last.int(0)); end.After(start) && (r.StaleAfter.IsZero() || !end.After(r.StaleAfter)) {
				start = end
			}
		}
		if err != nil || start.After(r.Latest) {
			return err
		}
		return c.exec(upsertReservation, t.key, g.key, start.Add(r.Span).UnixMicro())
	})
	return start, err
}

// SaveStarts does not sync, since an entry need only outlive its process.
func (b *backend) SaveStarts(ctx context.Context, topicName, groupName, consumer string, entry []byte) error {
	return b.writeGroup(ctx, topicName, groupName, func(c *conn, t topic, g group) error {
		now := b.now()
		if err := c.exec(deleteStarts, t.key, g.key, consumer, now.Add(-startsLifetime).UnixMilli()); err != nil || len(entry) == 0 {
			return err
		}
		return c.exec(insertStarts, t.key, g.key, consumer, now.UnixMilli(), entry)
	})
}

func (b *backend) LoadStarts(ctx context.Context, topicName, groupName string) (entries map[string][]byte, err error) {
	err = b.db.read(ctx, func(c *conn) error {
		t, g, err := b.findGroup(c, topicName, groupName)
		if err != nil {
			return err
		}
		entries = map[string][]byte{}
		found := c.query(selectStarts, t.key, g.key, b.now().Add(-startsLifetime).UnixMilli())
		for ; found.row != nil; found.next() {
			entries[found.row.text(0)] = found.row.bytes(1)
		}
		return found.close()
	})
	return entries, err
}

// writeGroup runs change in a write transaction, if the group exists.
func (b *backend) writeGroup(ctx context.Context, topicName, groupName string, change func(*conn, topic, group) error) error {
	return b.db.write(ctx, func(c *conn) error {
		t, g, err := b.findGroup(c, topicName, groupName)
		if err != nil {
			return err
		}
		return change(c, t, g)
	})
}
