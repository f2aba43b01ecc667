package sqlite

import (
	"context"

	"github.com/anydelay/anydelay/delay/driver"
)

func (b *backend) Apply(ctx context.Context, topicName string, change driver.Change) error {
	if len(change.Put) > 0 {
		return b.applyPut(ctx, topicName, change)
	}
	keys, cancel := change.Replace, len(change.Cancel) > 0
	if cancel {
		keys = change.Cancel
	}
	return splitWhenFull(keys, func(keys []driver.ID) error {
		return b.db.writeDurably(ctx, func(c *conn) error {
			t, err := b.findTopic(c, topicName)
			if err != nil {
				return err
			}
			h, err := b.findHistory(c, topicName)
			if err != nil {
				return err
			}
			if err := t.withdrawOlder(c, h, keys, change.Stamp, cancel); err != nil {
				return err
			}
			return h.save(c)
		})
	})
}

func (b *backend) applyPut(ctx context.Context, topicName string, change driver.Change) error {
	keys, items := make([]driver.ID, len(change.Put)), make([]driver.Item, len(change.Put))
	for i, record := range change.Put {
		keys[i], items[i] = keyOf(record), driver.Item{Pending: driver.Pending{Record: record}, Stamp: change.Stamp}
	}
	return b.storeItems(ctx, topicName, change.Stamp, items, func(c *conn, t *topic, h *history) (err error) {
		if err := t.withdrawOlder(c, h, keys, change.Stamp, false); err != nil {
			return err
		}
		*t, err = b.findTopic(c, topicName) // it may have gained copies
		return err
	})
}

// withdrawOlder records a change on each key, and withdraws the copies that it outranks.
func (t topic) withdrawOlder(c *conn, h *history, keys []driver.ID, stamp driver.Stamp, cancel bool) error {
	if err := h.load(c, keys); err != nil {
		return err
	}
	change := stamps{changed: stamp}
	if cancel {
		change.cancelled = stamp
	}
	for _, key := range keys {
		h.raise(key, change)
		var err error
		switch {
		case t.key == 0:
		case key.IsTimer():
			err = t.withdrawOlderVersions(c, h, key, stamp, cancel)
		case !key.Named() || h.stamps[key].stored.Compare(stamp) < 0:
			err = t.cancelMessage(c, key[:])
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (t topic) withdrawOlderVersions(c *conn, h *history, timer driver.ID, stamp driver.Stamp, cancel bool) error {
	copies := redrivenCopies
	if cancel {
		copies = copiesOfTimer
	}
	ids, err := t.versions(c, timer, copies)
	if err == nil {
		err = h.load(c, ids)
	}
	for _, id := range ids {
		switch {
		case err != nil, h.stamps[id].stored.Compare(stamp) >= 0:
		case cancel:
			if err = t.deleteCopies(c, copiesOfID, id[:]); err == nil {
				err = t.withdraw(c, id[:], timer)
			}
		default:
			err = t.retire(c, id[:], timer)
		}
	}
	return err
}
