package sqlite

import (
	"bytes"
	"math"
	"slices"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/payload"
)

// A timer's current version is an ordinary message, to which its row in anydelay_timers points.
// The row is deleted with the message, whose payload has the timer's name: an index by ID would cost
// each replacement two more pages. Any other version exists only as a group's copy: a dead letter,
// one that was redriven, or one that was imported for that group.
//
// The exception is a further version for all groups, which Import must store beside the current one.
// That is a message too, and has a row in anydelay_versions.
const (
	selectVersion    = "SELECT id FROM anydelay_timers WHERE topic = ? AND timer = ?"
	upsertTimer      = "INSERT OR FAIL INTO anydelay_timers VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET id = excluded.id"
	deleteTimer      = "DELETE FROM anydelay_timers WHERE topic = ? AND timer = ? AND id = ?"
	selectPayload    = "SELECT payload FROM anydelay_messages WHERE topic = ? AND id = ?"
	replaceMessage   = "UPDATE OR REPLACE anydelay_messages SET id = ?, payload = ? WHERE topic = ? AND id = ?"
	deleteUnlessDead = "DELETE FROM anydelay_deliveries WHERE topic = ? AND id = ? AND ready_at IS NOT NULL"

	insertTimer   = "INSERT OR IGNORE INTO anydelay_timers VALUES (?, ?, ?)"
	insertFurther = "INSERT OR IGNORE INTO anydelay_versions VALUES (?, ?, ?)"
	selectFurther = "SELECT id FROM anydelay_versions WHERE topic = ? AND timer = ?"
	deleteFurther = "DELETE FROM anydelay_versions WHERE topic = ? AND timer = ? AND id = ?"
)

var noTimer driver.ID

func (*backend) KeepsTimers() {}

// withoutReplaced leaves out each version that a later one in the batch replaces.
func withoutReplaced(records []driver.Record) []*driver.Record {
	kept, seen := make([]*driver.Record, 0, len(records)), map[driver.ID]bool{}
	for i := range slices.Backward(records) {
		if timer := records[i].Timer; timer != noTimer {
			if seen[timer] {
				continue
			}
			seen[timer] = true
		}
		kept = append(kept, &records[i])
	}
	slices.Reverse(kept)
	return kept
}

// setTimers makes each version its timer's current one. It returns the records that are still to be inserted.
func (t topic) setTimers(c *conn, records []*driver.Record) ([]*driver.Record, error) {
	rest := make([]*driver.Record, 0, len(records))
	for _, record := range records {
		if record.Timer != noTimer {
			stored, err := t.setTimer(c, record)
			if err != nil {
				return nil, err
			}
			if stored {
				continue
			}
		}
		rest = append(rest, record)
	}
	return rest, nil
}

// setTimer withdraws a timer's other versions. If there was a current one, the record takes over its row.
func (t topic) setTimer(c *conn, record *driver.Record) (stored bool, err error) {
	id, timer := record.ID[:], record.Timer[:]
	further, err := t.furtherVersions(c, record.Timer)
	if err != nil {
		return false, err
	}
	for i := range further {
		if err := t.retire(c, further.bytes(i), record.Timer); err != nil {
			return false, err
		}
		t.hasCopies = true
	}
	old, err := t.currentVersion(c, timer)
	if err != nil {
		return false, err
	}
	if err := c.exec(upsertTimer, t.key, timer, id); err != nil {
		return false, err
	}
	if err := t.withdrawCopies(c, timer, id); err != nil || old == nil || bytes.Equal(old, id) {
		return false, err
	}
	if t.anyPassed(old) {
		// The dead letters stay, and so need the payload.
		if err := c.exec(deleteUnlessDead, t.key, old); err != nil {
			return false, err
		}
		if err := c.exec(copyForDeliveries, t.key, old, timer); err != nil {
			return false, err
		}
	}
	changed, err := c.change(replaceMessage, id, record.Payload, t.key, old)
	return changed > 0, err
}

// currentVersion returns the ID of a timer's current version, or nil.
func (t topic) currentVersion(c *conn, timer []byte) ([]byte, error) {
	found, err := c.first(selectVersion, t.key, timer)
	if found == nil {
		return nil, err
	}
	return found.bytes(0), err
}

func (t topic) furtherVersions(c *conn, timer driver.ID) (row, error) {
	if !t.hasVersions {
		return nil, nil
	}
	return firstColumn(c.query(selectFurther, t.key, timer[:]), math.MaxInt)
}

// versions returns the IDs of a timer's messages, and of those of its copies that a query finds.
func (t topic) versions(c *conn, timer driver.ID, copies string) ([]driver.ID, error) {
	var ids []driver.ID
	needed := [...]bool{t.hasTimers, t.hasVersions, t.hasCopies}
	for i, query := range [...]string{selectVersion, selectFurther, copies} {
		if !needed[i] {
			continue
		}
		found := c.query(query, t.key, timer[:])
		for ; found.row != nil; found.next() {
			id, _ := found.row.id()
			ids = append(ids, id)
		}
		if err := found.close(); err != nil {
			return nil, err
		}
	}
	slices.SortFunc(ids, compareIDs)
	return slices.Compact(ids), nil
}

// addVersion lists a message under its timer, and replaces no other version.
func (t topic) addVersion(c *conn, record *driver.Record) error {
	id, timer := record.ID[:], record.Timer[:]
	if added, err := c.change(insertTimer, t.key, timer, id); added > 0 || err != nil {
		return err
	}
	if current, err := t.currentVersion(c, timer); bytes.Equal(current, id) || err != nil {
		return err
	}
	return c.exec(insertFurther, t.key, timer, id)
}

// retire withdraws one version of a timer, but leaves its dead letters.
func (t topic) retire(c *conn, id []byte, timer driver.ID) error {
	if t.hasCopies || t.anyPassed(id) {
		for _, step := range []string{deleteUnlessDead, deleteUnusedCopies} {
			if err := c.exec(step, t.key, id); err != nil {
				return err
			}
		}
		if err := c.exec(copyForDeliveries, t.key, id, timer[:]); err != nil {
			return err
		}
	}
	if err := c.exec(deleteMessage, t.key, id); err != nil {
		return err
	}
	return t.forgetTimer(c, timer, id)
}

// cancelTimer deletes every version of a timer.
func (t topic) cancelTimer(c *conn, timer driver.ID) error {
	if err := t.deleteCopies(c, copiesOfTimer, timer[:]); err != nil {
		return err
	}
	further, err := t.furtherVersions(c, timer)
	if err != nil {
		return err
	}
	for i := range further {
		if err := t.withdraw(c, further.bytes(i), timer); err != nil {
			return err
		}
	}
	id, err := t.currentVersion(c, timer[:])
	if id == nil || err != nil {
		return err
	}
	return t.withdraw(c, id, timer)
}

// timerOf returns the timer that a stored message is a version of, or noTimer.
func (t topic) timerOf(c *conn, id []byte) (driver.ID, error) {
	if !t.hasTimers {
		return noTimer, nil
	}
	found, err := c.first(selectPayload, t.key, id)
	if found == nil {
		return noTimer, err
	}
	return payload.TimerOf(found.bytes(0)), err
}

// forgetTimer deletes a timer's row if it points to that message, which has been deleted.
func (t topic) forgetTimer(c *conn, timer driver.ID, id []byte) error {
	if timer == noTimer {
		return nil
	}
	if t.hasVersions {
		if err := c.exec(deleteFurther, t.key, timer[:], id); err != nil {
			return err
		}
	}
	return c.exec(deleteTimer, t.key, timer[:], id)
}
