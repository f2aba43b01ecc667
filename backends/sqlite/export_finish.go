package sqlite

import "bytes"

// What was taken is removed unless it has been stored again since it was read: a delivery if it still
// has the batch's owner, and a message for all groups if its rowid, payload and stamp are the same.
const (
	inRange       = " WHERE topic = ?1 AND id >= ?2 AND id <= ?3"
	deleteClaimed = "DELETE FROM anydelay_deliveries" + inRange + " AND owner = ?4"

	deleteUnusedCopiesInRange = "DELETE FROM anydelay_copies AS c" + inRange + " AND " + copyIsUnused
	deleteUnowedInRange       = "DELETE FROM anydelay_messages AS m" + inRange +
		" AND NOT EXISTS (SELECT 1 FROM anydelay_deliveries WHERE topic = m.topic AND id = m.id)"

	// deleteExported does not compare a payload that is no blob, since that was not read as it is.
	deleteExported = `
		DELETE FROM anydelay_messages WHERE rowid = ? AND topic = ? AND id = ?
		AND (payload = ? OR typeof(payload) != 'blob' OR payload = x'')`

	restoreOwned = "UPDATE anydelay_deliveries SET ready_at = ?, owner = ?" + ownedDelivery
)

// remove deletes a part of a batch that was taken.
func (x *export) remove(c *conn, t topic, owner int64, part []source) error {
	if part[0].group != 0 {
		return t.removeClaimed(c, owner, part)
	}
	h, err := x.backend.historyOf(c, x.topic, part)
	for i := 0; err == nil && i < len(part); i++ {
		if item := part[i].item; h.stampOf(item.Record).Compare(item.Stamp) <= 0 {
			err = t.removeShared(c, part[i])
		}
	}
	return err
}

func (t topic) removeShared(c *conn, from source) error {
	id := from.item.ID[:]
	if deleted, err := c.change(deleteExported, from.rowid, t.key, id, from.item.Payload); deleted == 0 {
		return err
	}
	return t.forgetMessage(c, id, from.item.Timer)
}

// removeClaimed does what settling each as done would, but for the whole range of their IDs at once.
func (t topic) removeClaimed(c *conn, owner int64, sorted []source) error {
	first, last := sorted[0].item.ID[:], sorted[len(sorted)-1].item.ID[:]
	if deleted, err := c.change(deleteClaimed, t.key, first, last, owner); deleted == 0 {
		return err
	}
	if err := c.exec(deleteUnusedCopiesInRange, t.key, first, last); err != nil {
		return err
	}
	for _, g := range t.groups {
		if bytes.Compare(g.cursor, last) < 0 {
			last = g.cursor // the group is owed all after that
		}
	}
	if deleted, err := c.change(deleteUnowedInRange, t.key, first, last); deleted == 0 {
		return err
	}
	for _, from := range sorted {
		if item := from.item; item.Timer != noTimer {
			stored, err := c.first(selectMessage, t.key, item.ID[:])
			if stored == nil && err == nil {
				err = t.forgetTimer(c, item.Timer, item.ID[:])
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// release gives back the claims on a part of a batch that was not taken.
func (t topic) release(c *conn, owner int64, part []source) error {
	for _, from := range part {
		if from.group != 0 {
			if err := c.exec(restoreOwned, from.readyAt, from.owner, t.key, from.item.ID[:], from.group, owner); err != nil {
				return err
			}
		}
	}
	return nil
}
