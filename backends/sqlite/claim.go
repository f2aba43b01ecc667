package sqlite

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/lease"
)

// claimHorizon is how far ahead messages are claimed. It exceeds the lookahead, so
// that a steady stream is claimed in batches.
const claimHorizon = lease.Lookahead + 50*time.Millisecond

const (
	selectPastCursor = "SELECT id, payload FROM anydelay_messages WHERE topic = ? AND id > ? AND id <= ? ORDER BY id"

	// A retry is claimed ahead of its time, but another consumer's claim only once its lease has ended.
	selectReady = `
		SELECT d.id, ` + deliveryPayload + `, d.failures, d.retry_at, d.owner, d.error, d.failed_at
		FROM anydelay_deliveries d INDEXED BY anydelay_deliveries_by_time
		WHERE d.grp = ? AND d.topic = ? AND d.ready_at <= ? AND (d.owner IS NULL OR d.ready_at <= ?) ORDER BY d.ready_at`

	claimPastCursor = `
		INSERT OR REPLACE INTO anydelay_deliveries (topic, id, grp, ready_at, owner)
		SELECT topic, id, ?, ?, ? FROM anydelay_messages WHERE topic = ? AND id > ? AND id <= ?`
	claimReady = "UPDATE anydelay_deliveries SET ready_at = ?, owner = ? WHERE topic = ? AND id = ? AND grp = ?"

	copyDamaged = "INSERT INTO anydelay_damaged SELECT topic, id, payload FROM anydelay_messages WHERE topic = ? AND id = ?"
)

// claimBatch is what one transaction claims.
type claimBatch struct {
	owner     int64
	claims    []*driver.Claim
	bytesLeft int // of the limit on payloads

	cursor  []byte     // the last ID taken from past the cursor, if any
	ready   []*receipt // the claims that had a delivery already
	expired []*receipt // this subscription's own claims, whose leases ran out
	damaged row        // stored IDs that are not 16 bytes
}

// newOwner never returns 0 or 1, for which SQLite would plan its queries again.
func newOwner() int64 { return 2 + rand.Int64N(math.MaxInt64-2) }

func (s *subscription) claim(ctx context.Context, limit driver.Limit) ([]*driver.Claim, error) {
	batch := &claimBatch{owner: newOwner(), bytesLeft: limit.Bytes}
	var checked, expires time.Time
	err := s.backend.db.write(ctx, func(c *conn) error {
		checked = time.Now()
		now := s.backend.now()
		expires = s.leaseEnd(now)
		t, g, err := s.backend.findActiveGroup(c, s.topic, s.group)
		if err != nil {
			return err
		}
		unclaimed := c.query(selectPastCursor, t.key, g.cursor, lastID(now.Add(claimHorizon)))
		ready := c.query(selectReady, g.key, t.key, now.Add(claimHorizon).UnixMilli(), now.UnixMilli())
		s.merge(batch, unclaimed, ready, min(limit.Records, batchSize))
		if err := errors.Join(unclaimed.close(), ready.close()); err != nil {
			return err
		}
		return batch.store(c, t, g, expires.UnixMilli())
	})
	if err != nil {
		return nil, err
	}
	s.backend.logDamaged(s.topic, batch.damaged)

	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range batch.expired {
		r.expires = expires
	}
	for _, claim := range batch.claims {
		claim.Checked = checked
		receiptOf(claim).expires = expires
		s.held[claim.ID] = receiptOf(claim)
	}
	return batch.claims, nil
}

// merge takes from both queries in order of time, so that neither retries nor
// first attempts can hold up the other.
func (s *subscription) merge(batch *claimBatch, unclaimed, ready *rows, limit int) {
	for len(batch.claims) < limit && batch.bytesLeft > 0 && len(batch.expired)+len(batch.damaged) < batchSize {
		switch {
		case ready.row != nil && (unclaimed.row == nil || readyFirst(ready.row, unclaimed.row)):
			if own := s.ownClaim(ready.row); own != nil {
				batch.expired = append(batch.expired, own)
			} else if r := batch.add(ready.row); r != nil {
				readDelivery(&r.claim, ready.row)
				batch.ready = append(batch.ready, r)
			}
			ready.next()
		case unclaimed.row != nil:
			batch.add(unclaimed.row)
			batch.cursor = unclaimed.row.bytes(0)
			unclaimed.next()
		default:
			return
		}
	}
}

// readDelivery fills in what a row of selectReady says of earlier attempts.
func readDelivery(claim *driver.Claim, ready row) {
	claim.Failures, claim.Error = int(max(ready.int(2), 0)), ready.text(5)
	if retryAt := ready.int(3); retryAt > 0 {
		claim.NotBefore = time.UnixMilli(retryAt)
	}
	claim.Note, claim.Redelivered = ready.attemptState(6)
	if ready[4] != nil {
		claim.Redelivered = true // its owner's lease ran out
	}
}

func readyFirst(ready, unclaimed row) bool {
	readyID, _ := ready.id()
	unclaimedID, _ := unclaimed.id()
	return max(readyID.Due().UnixMilli(), ready.int(3)) <= unclaimedID.Due().UnixMilli()
}

// ownClaim returns this subscription's claim on a delivery, if it has one. After
// a pause longer than the lease, to claim that again would run it twice.
func (s *subscription) ownClaim(ready row) *receipt {
	id, intact := ready.id()
	s.mu.Lock()
	defer s.mu.Unlock()
	if r := s.held[id]; intact && r != nil && r.owner == ready.int(4) {
		return r
	}
	return nil
}

// add claims a row that begins with an ID and a payload, unless the ID is damaged.
func (batch *claimBatch) add(found row) *receipt {
	id, intact := found.id()
	if !intact {
		batch.damaged = append(batch.damaged, found[0])
		return nil
	}
	r := &receipt{owner: batch.owner}
	r.claim = driver.Claim{Record: driver.Record{ID: id, Payload: found.bytes(1)}, Receipt: r}
	batch.claims = append(batch.claims, &r.claim)
	batch.bytesLeft -= len(r.claim.Payload)
	return r
}

// store writes the batch to the database, and moves damaged rows aside.
func (batch *claimBatch) store(c *conn, t topic, g group, expires int64) error {
	if err := t.setAside(c, batch.damaged); err != nil {
		return err
	}
	for _, r := range slices.Concat(batch.ready, batch.expired) {
		if err := c.exec(claimReady, expires, r.owner, t.key, r.claim.ID[:], g.key); err != nil {
			return err
		}
	}
	if batch.cursor == nil {
		return nil
	}
	return t.claimUpTo(c, g, batch.cursor, batch.owner, expires)
}

// claimUpTo moves a group's cursor to an ID, and claims the messages that it passes.
func (t topic) claimUpTo(c *conn, g group, id []byte, owner, expires int64) error {
	if err := c.exec(claimPastCursor, g.key, expires, owner, t.key, g.cursor, id); err != nil {
		return err
	}
	return c.exec(moveCursor, id, g.key)
}

// setAside moves the messages with these damaged IDs to anydelay_damaged.
func (t topic) setAside(c *conn, damaged row) error {
	for _, id := range damaged {
		for _, step := range []string{copyDamaged, deleteMessage, deleteDeliveries} {
			if err := c.exec(step, t.key, id); err != nil {
				return err
			}
		}
	}
	return nil
}

func (b *backend) logDamaged(topicName string, damaged row) {
	if len(damaged) > 0 {
		b.logger.Error("moved messages with damaged IDs to the table anydelay_damaged",
			"path", b.db.file.path, "topic", topicName, "count", len(damaged))
	}
}
