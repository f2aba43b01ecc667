package sqlite

import (
	"context"
	"fmt"
	"math"
	"time"
)

// Purge gives the topic and its groups new keys, in one short transaction. Every release finds those by name
// in each transaction, so from then on none sees the old rows. The old key stays in anydelay_topics,
// under a name that no topic can have, until its rows have been deleted a batch at a time.
const (
	isPurged = "name GLOB 'purged *'"

	renamePurged = "UPDATE anydelay_topics SET name = 'purged ' || topic WHERE topic = ?"
	selectPurged = "SELECT topic FROM anydelay_topics WHERE namespace = ? AND " + isPurged
	deleteTopic  = "DELETE FROM anydelay_topics WHERE topic = ?"
	rekeyDamaged = "UPDATE anydelay_damaged SET topic = ? WHERE topic = ?"

	// purgeBytes bounds the payloads that one transaction deletes, since SQLite reads each to free its pages.
	purgeBytes = 8 << 20
)

// purgedTable is a table that can have many rows of one topic, with its key and an expression for a row's size.
type purgedTable struct{ name, key, size string }

var purgedTables = []purgedTable{
	{"anydelay_deliveries", "topic, id, grp", "0"},
	{"anydelay_messages", "rowid", "length(payload)"},
	{"anydelay_copies", "rowid", "length(payload)"},
	{"anydelay_timers", "topic, timer", "0"},
	{"anydelay_versions", "topic, timer, id", "0"},
}

// Purge also finishes the deleting that an interrupted one has left, on any topic of the namespace.
func (b *backend) Purge(ctx context.Context, topicName string) error {
	var purged row
	err := b.db.writeDurably(ctx, func(c *conn) (err error) {
		if err := b.rekeyTopic(c, topicName); err != nil {
			return err
		}
		if purged, err = firstColumn(c.query(selectPurged, b.namespace), math.MaxInt); err != nil {
			return err
		}
		return b.notePurge(c, topicName)
	})
	if err != nil || len(purged) == 0 {
		return err
	}
	for i := range purged {
		if err := b.deletePurged(ctx, topicName, purged.int(i)); err != nil {
			return fmt.Errorf("the messages are cancelled, but some take up space until the next purge: %w", err)
		}
	}
	return b.db.sync()
}

// rekeyTopic leaves a topic with its groups and their state, and nothing else.
func (b *backend) rekeyTopic(c *conn, name string) error {
	old, err := b.findTopic(c, name)
	if old.key == 0 || err != nil {
		return err
	}
	if err := c.exec(renamePurged, old.key); err != nil {
		return err
	}
	t, err := b.ensureTopic(c, name)
	if err != nil {
		return err
	}
	for _, g := range old.groups {
		added, err := c.first(insertGroup+" RETURNING grp", t.key, g.name, g.cursor)
		if err != nil {
			return err
		}
		for _, table := range groupStateTables {
			if err := c.exec("UPDATE "+table+" SET topic = ?, grp = ?"+ofGroup, t.key, added[0], old.key, g.key); err != nil {
				return err
			}
		}
		if err := c.exec(deleteGroup, g.key); err != nil {
			return err
		}
	}
	return c.exec(rekeyDamaged, t.key, old.key)
}

// deletePurged deletes all that has an old key, for the Purge of topicName.
func (b *backend) deletePurged(ctx context.Context, topicName string, key int64) error {
	for most, done := batchSize, false; !done; {
		limit := min(most, b.db.deletionLimit())
		err := b.db.write(ctx, func(c *conn) (err error) {
			if done, err = deletePurgedBatch(c, key, limit); err != nil {
				return err
			}
			return b.notePurge(c, topicName) // Import must refuse until after the call's end
		})
		if isFull(err) && limit > 1 {
			most, done = limit/2, false
		} else if err != nil {
			return err
		}
	}
	return nil
}

// deletePurgedBatch deletes up to limit rows, and the key itself once it has no others.
func deletePurgedBatch(c *conn, key int64, limit int) (done bool, err error) {
	for _, table := range purgedTables {
		count, size := 0, int64(0)
		found := c.query("SELECT "+table.size+" FROM "+table.name+" WHERE topic = ?", key)
		for ; found.row != nil && count < limit && size < purgeBytes; found.next() {
			count, size = count+1, size+found.row.int(0)
		}
		more := found.row != nil
		if err := found.close(); err != nil {
			return false, err
		}
		if count == 0 && !more {
			continue
		}
		err := c.exec(fmt.Sprintf("DELETE FROM %[1]s WHERE (%[2]s) IN (SELECT %[2]s FROM %[1]s WHERE topic = ? LIMIT ?)", table.name, table.key), key, int64(count))
		if limit -= count; more || err != nil {
			return false, err
		}
	}
	if err := deleteAddedRows(c, key); err != nil {
		return false, err
	}
	return true, c.exec(deleteTopic, key)
}

func (b *backend) notePurge(c *conn, topicName string) error {
	return c.exec(upsertPurge, b.namespace, topicName, time.Now().UnixMilli())
}
