package sqlite

import (
	"context"
	"slices"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

// deleteBatchSize bounds one transaction of DeleteGroup. It is several times the size
// of a Put, so that deleting outpaces publishers that share the write lock with it.
const deleteBatchSize = 4000

const (
	insertGroup = "INSERT INTO anydelay_groups (topic, name, cursor) VALUES (?, ?, ?)"
	moveCursor  = "UPDATE anydelay_groups SET cursor = ? WHERE grp = ?"

	selectGroupDeliveries = "SELECT id FROM anydelay_deliveries INDEXED BY anydelay_deliveries_by_time WHERE grp = ?"
	selectIDsBetween      = "SELECT id FROM anydelay_messages WHERE topic = ? AND id > ? AND id <= ? ORDER BY id"
	deleteDelivery        = "DELETE FROM anydelay_deliveries WHERE topic = ? AND id = ? AND grp = ?"

	deleteGroup       = "DELETE FROM anydelay_groups WHERE grp = ?"
	deleteUnusedTopic = `
		DELETE FROM anydelay_topics WHERE topic = ?1
		AND NOT EXISTS (SELECT 1 FROM anydelay_groups WHERE topic = ?1)
		AND NOT EXISTS (SELECT 1 FROM anydelay_messages WHERE topic = ?1)`
)

func (b *backend) Subscribe(ctx context.Context, topicName, groupName string) (driver.Subscription, error) {
	s := &subscription{backend: b, topic: topicName, group: groupName, number: newOwner(), held: map[driver.ID]*receipt{}}
	err := b.db.writeDurably(ctx, func(c *conn) error {
		if err := b.ensureGroup(c, topicName, groupName); err != nil {
			return err
		}
		return s.markSeen(c)
	})
	if err != nil {
		return nil, err
	}
	b.consumers.add(s)
	return s, nil
}

func (b *backend) CreateGroup(ctx context.Context, topicName, groupName string) error {
	return b.db.writeDurably(ctx, func(c *conn) error { return b.ensureGroup(c, topicName, groupName) })
}

func (b *backend) ensureGroup(c *conn, topicName, groupName string) error {
	t, err := b.ensureTopic(c, topicName)
	if err != nil || slices.ContainsFunc(t.groups, func(g group) bool { return g.name == groupName }) {
		return err
	}
	// A first group gets all that was kept, and a later one no history.
	if len(t.groups) > 0 {
		return c.exec(insertGroup, t.key, groupName, lastID(b.now()))
	}
	if err := c.exec(insertGroup, t.key, groupName, make([]byte, len(driver.ID{}))); err != nil {
		return err
	}
	return b.claimExported(c, topicName, groupName)
}

func (b *backend) Groups(ctx context.Context, topicName string) (paused map[string]bool, err error) {
	err = b.db.read(ctx, func(c *conn) error {
		t, err := b.findTopic(c, topicName)
		paused = map[string]bool{}
		for _, g := range t.groups {
			paused[g.name] = g.paused
		}
		return err
	})
	return paused, err
}

// DeleteGroup removes the group's row last, so that after a crash its remaining
// messages still belong to it, and are not kept for the next group.
func (b *backend) DeleteGroup(ctx context.Context, topicName, groupName string) error {
	for gone := false; !gone; {
		err := b.writeGroup(ctx, topicName, groupName, func(c *conn, t topic, g group) (err error) {
			gone, err = t.deleteGroupBatch(c, g, b.now())
			return err
		})
		if err != nil {
			return err
		}
	}
	return b.db.sync()
}

// deleteGroupBatch deletes a batch of the group's messages, and the group itself once none is left.
func (t topic) deleteGroupBatch(c *conn, g group, now time.Time) (gone bool, err error) {
	t.groups = slices.DeleteFunc(slices.Clone(t.groups), func(other group) bool { return other.key == g.key })
	if len(t.groups) == 0 {
		// What was claimed ahead of its time is owed to a future group.
		t.groups = []group{{cursor: lastID(now)}}
	}

	delivered, err := firstColumn(c.query(selectGroupDeliveries, g.key), deleteBatchSize)
	if err != nil {
		return false, err
	}
	for i := range delivered {
		if err := c.exec(deleteDelivery, t.key, delivered[i], g.key); err != nil {
			return false, err
		}
	}
	unclaimed, err := firstColumn(c.query(selectIDsBetween, t.key, g.cursor, lastID(now)), deleteBatchSize-len(delivered))
	if err != nil {
		return false, err
	}
	share := slices.Concat(delivered, unclaimed)
	for i := range share {
		if err := t.cleanUpStored(c, g, share.bytes(i)); err != nil {
			return false, err
		}
	}

	switch {
	case len(share) < deleteBatchSize:
		return true, t.deleteGroupRows(c, g)
	case len(unclaimed) > 0:
		return false, c.exec(moveCursor, unclaimed[len(unclaimed)-1], g.key)
	}
	return false, nil
}

// deleteGroupRows deletes a group that has no messages, and the topic too if it is then unused.
func (t topic) deleteGroupRows(c *conn, g group) error {
	for _, table := range groupStateTables {
		if err := c.exec("DELETE FROM "+table+ofGroup, t.key, g.key); err != nil {
			return err
		}
	}
	if err := c.exec(deleteGroup, g.key); err != nil {
		return err
	}
	if deleted, err := c.change(deleteUnusedTopic, t.key); deleted == 0 {
		return err
	}
	return deleteAddedRows(c, t.key)
}

// deleteAddedRows is for a topic that is deleted. The first release leaves such rows when it deletes a message or a group.
func deleteAddedRows(c *conn, topicKey int64) error {
	for _, table := range addedTables {
		if err := c.exec("DELETE FROM "+table+" WHERE topic = ?", topicKey); err != nil {
			return err
		}
	}
	return nil
}

// firstColumn reads up to limit rows, and closes them.
func firstColumn(found *rows, limit int) (values row, err error) {
	for ; found.row != nil && len(values) < limit; found.next() {
		values = append(values, found.row[0])
	}
	return values, found.close()
}
