package sqlite

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/anydelay/anydelay/delay/driver"
)

// topic is a topic's row and groups, as one transaction found them.
type topic struct {
	key    int64 // 0 if it has no row
	name   string
	groups []group

	// Without timers, copies or further versions, the queries on those tables are skipped.
	hasTimers, hasCopies, hasVersions bool
}

type group struct {
	key    int64
	name   string
	cursor []byte
	paused bool
}

const selectTopic = `
	SELECT t.topic, g.grp, g.name, g.cursor,
		EXISTS (SELECT 1 FROM anydelay_pauses WHERE topic = t.topic AND grp = g.grp),
		EXISTS (SELECT 1 FROM anydelay_timers WHERE topic = t.topic),
		EXISTS (SELECT 1 FROM anydelay_copies WHERE topic = t.topic),
		EXISTS (SELECT 1 FROM anydelay_versions WHERE topic = t.topic)
	FROM anydelay_topics t LEFT JOIN anydelay_groups g ON g.topic = t.topic
	WHERE t.namespace = ? AND t.name = ?`

func (b *backend) findTopic(c *conn, name string) (topic, error) {
	t := topic{name: name}
	found := c.query(selectTopic, b.namespace, name)
	for ; found.row != nil; found.next() {
		r := found.row
		t.key, t.hasCopies, t.hasVersions = r.int(0), r.int(6) != 0, r.int(7) != 0
		t.hasTimers = r.int(5) != 0 || t.hasVersions
		if r[1] != nil {
			// A damaged cursor starts over. It must not be nil, since NULL would never match an ID.
			cursor := append([]byte{}, r.bytes(3)...)
			t.groups = append(t.groups, group{key: r.int(1), name: r.text(2), cursor: cursor, paused: r.int(4) != 0})
		}
	}
	return t, found.close()
}

func (b *backend) ensureTopic(c *conn, name string) (topic, error) {
	if t, err := b.findTopic(c, name); t.key != 0 || err != nil {
		return t, err
	}
	if err := c.exec("INSERT INTO anydelay_topics (namespace, name) VALUES (?, ?)", b.namespace, name); err != nil {
		return topic{}, err
	}
	return b.findTopic(c, name)
}

// findGroup fails with driver.ErrNoGroup if there is no such group.
func (b *backend) findGroup(c *conn, topicName, name string) (topic, group, error) {
	t, err := b.findTopic(c, topicName)
	if err != nil {
		return t, group{}, err
	}
	g, err := t.group(name)
	return t, g, err
}

// findActiveGroup is findGroup, but fails with driver.ErrPaused if the group is paused.
func (b *backend) findActiveGroup(c *conn, topicName, name string) (topic, group, error) {
	t, g, err := b.findGroup(c, topicName, name)
	if g.paused {
		err = driver.ErrPaused
	}
	return t, g, err
}

func (t topic) group(name string) (group, error) {
	i := slices.IndexFunc(t.groups, func(g group) bool { return g.name == name })
	if i < 0 {
		return group{}, fmt.Errorf("%w: topic %q has no group %q", driver.ErrNoGroup, t.name, name)
	}
	return t.groups[i], nil
}

func (t topic) groupByKey(key int64) (group, bool) {
	for _, g := range t.groups {
		if g.key == key {
			return g, true
		}
	}
	return group{}, false
}

// passed reports whether the cursor has passed the ID. If so, the group is owed it only through a delivery.
func (g group) passed(id []byte) bool { return bytes.Compare(id, g.cursor) <= 0 }

// anyPassed reports whether a message can have deliveries.
func (t topic) anyPassed(id []byte) bool {
	return slices.ContainsFunc(t.groups, func(g group) bool { return g.passed(id) })
}

// allPassed reports whether a message is owed only through its deliveries.
func (t topic) allPassed(id []byte) bool {
	return !slices.ContainsFunc(t.groups, func(g group) bool { return !g.passed(id) })
}

const deleteUnowed = `
	DELETE FROM anydelay_messages WHERE topic = ?1 AND id = ?2
	AND NOT EXISTS (SELECT 1 FROM anydelay_deliveries WHERE topic = ?1 AND id = ?2)`

// cleanUp is called once g is no longer owed a message. It deletes the group's copy and, if no
// other group is owed the message, the message and its timer's row.
func (t topic) cleanUp(c *conn, g group, id []byte, timer driver.ID) error {
	if t.hasCopies {
		if err := c.exec(deleteCopy, t.key, id, g.key); err != nil {
			return err
		}
	}
	if !t.allPassed(id) {
		return nil
	}
	if deleted, err := c.change(deleteUnowed, t.key, id); deleted == 0 {
		return err
	}
	return t.forgetTimer(c, timer, id)
}

// cleanUpStored is cleanUp for a caller that does not have the payload.
func (t topic) cleanUpStored(c *conn, g group, id []byte) error {
	timer, err := t.timerOf(c, id)
	if err != nil {
		return err
	}
	return t.cleanUp(c, g, id, timer)
}
