package sqlite

import (
	"cmp"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/payload"
)

// A copy is the payload of a message that only one group may see, and is deleted with that group's
// delivery. It cannot be in anydelay_messages, where every group whose cursor is behind would take it.
//
// A copy begins as a dead letter, or as an item of Import. It is flagged as redriven whenever it may be
// alive, so that replacing a timer looks only at the flagged ones, however many dead letters the timer has.
const (
	// deliveryPayload is the payload of the delivery d.
	deliveryPayload = `coalesce(
		(SELECT payload FROM anydelay_messages WHERE topic = d.topic AND id = d.id),
		(SELECT payload FROM anydelay_copies WHERE topic = d.topic AND id = d.id AND grp = d.grp))`

	insertCopy   = "INSERT OR REPLACE INTO anydelay_copies (topic, id, grp, timer, payload) VALUES (?, ?, ?, ?, ?)"
	insertLetter = "INSERT OR REPLACE INTO anydelay_deliveries (topic, id, grp, failed_at, failures, error) VALUES (?, ?, ?, ?, ?, ?)"
	deleteCopy   = "DELETE FROM anydelay_copies WHERE topic = ? AND id = ? AND grp = ?"
	flagCopy     = "UPDATE anydelay_copies SET redriven = 1 WHERE topic = ? AND id = ? AND grp = ?"

	copyForDeliveries = `
		INSERT OR REPLACE INTO anydelay_copies (topic, id, grp, timer, payload)
		SELECT topic, id, grp, ?3, ` + deliveryPayload + ` FROM anydelay_deliveries d WHERE topic = ?1 AND id = ?2`

	copyIsUnused       = "NOT EXISTS (SELECT 1 FROM anydelay_deliveries WHERE topic = c.topic AND id = c.id AND grp = c.grp)"
	deleteUnusedCopies = "DELETE FROM anydelay_copies AS c WHERE topic = ? AND id = ? AND " + copyIsUnused

	copiesBetween  = "SELECT 1 FROM anydelay_copies WHERE topic = ? AND id >= ? AND id <= ?"
	copiesOfID     = "SELECT id, grp FROM anydelay_copies WHERE topic = ? AND id = ?"
	copiesOfTimer  = "SELECT id, grp FROM anydelay_copies WHERE topic = ? AND timer = ?"
	redrivenCopies = copiesOfTimer + " AND redriven = 1"

	// unflagDeadCopies is for those that were redriven and have died again.
	unflagDeadCopies = `
		UPDATE anydelay_copies AS c SET redriven = 0 WHERE topic = ? AND timer = ? AND redriven = 1
		AND EXISTS (SELECT 1 FROM anydelay_deliveries WHERE topic = c.topic AND id = c.id AND grp = c.grp AND ready_at IS NULL)`
)

// addLetter stores an outcome's Letter for one group.
func (t topic) addLetter(c *conn, g group, outcome driver.Outcome) error {
	letter := outcome.Letter
	timer := cmp.Or(letter.Timer, payload.TimerOf(outcome.Claim.Payload))
	if err := c.exec(insertCopy, t.key, letter.ID[:], g.key, timer[:], letter.Payload); err != nil {
		return err
	}
	return c.exec(insertLetter, t.key, letter.ID[:], g.key, letter.FailedAt.UnixMilli(), int64(letter.Failures), letter.Error)
}

// withdrawCopies deletes the copies that a timer's new version replaces: its own, and others unless they are dead.
func (t topic) withdrawCopies(c *conn, timer, id []byte) error {
	if !t.hasCopies {
		return nil
	}
	if err := t.deleteCopies(c, copiesOfID, id); err != nil {
		return err
	}
	if err := c.exec(unflagDeadCopies, t.key, timer); err != nil {
		return err
	}
	return t.deleteCopies(c, redrivenCopies, timer)
}

// replaceCopies deletes the copies with the IDs of records that are stored for all groups.
// That is usually one query, since a copy's ID is due and a new record's is not.
func (t topic) replaceCopies(c *conn, sorted []*driver.Record) error {
	if !t.hasCopies || len(sorted) == 0 {
		return nil
	}
	found, err := c.first(copiesBetween, t.key, sorted[0].ID[:], sorted[len(sorted)-1].ID[:])
	for i := 0; found != nil && err == nil && i < len(sorted); i++ {
		err = t.deleteCopies(c, copiesOfID, sorted[i].ID[:])
	}
	return err
}

// deleteCopies deletes the copies that a query finds for a key, and their deliveries.
func (t topic) deleteCopies(c *conn, query string, key []byte) error {
	for t.hasCopies {
		found, err := c.first(query, t.key, key)
		if found == nil || err != nil {
			return err
		}
		for _, step := range []string{deleteDelivery, deleteCopy} {
			if err := c.exec(step, t.key, found[0], found[1]); err != nil {
				return err
			}
		}
	}
	return nil
}
