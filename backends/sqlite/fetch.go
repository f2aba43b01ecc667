package sqlite

import (
	"context"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/lease"
)

// pollInterval is how often a waiting consumer queries the database if nothing notifies it.
const pollInterval = time.Second

const (
	selectNextID = "SELECT id FROM anydelay_messages WHERE topic = ? AND id > ? ORDER BY id LIMIT 1"

	selectReadyTimes = `
		SELECT ready_at, owner FROM anydelay_deliveries INDEXED BY anydelay_deliveries_by_time
		WHERE grp = ? AND topic = ? AND ready_at <= ? ORDER BY ready_at`
)

func (s *subscription) Fetch(ctx context.Context, limit driver.Limit) ([]*driver.Claim, error) {
	for {
		// Register before querying, so that no notification is missed.
		woken := s.backend.db.file.notifier.next(s.backend.namespace, s.topic, s.backend.logger)
		wait, err := s.untilClaimable(ctx)
		if err != nil {
			return nil, err
		}
		if wait <= 0 {
			claims, err := s.claim(ctx, limit)
			for smaller := limit; isFull(err) && smaller.Records > 0; smaller.Records /= 2 {
				claims, err = s.claim(ctx, smaller)
			}
			if len(claims) > 0 || err != nil {
				return claims, err
			}
			continue
		}
		select {
		case <-time.After(wait):
		case <-woken:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// untilClaimable returns the time until there is something to claim, at most pollInterval.
// It only reads, so an idle consumer blocks no writer.
func (s *subscription) untilClaimable(ctx context.Context) (time.Duration, error) {
	var next time.Time
	consider := func(at time.Time) {
		if at.Before(next) {
			next = at
		}
	}
	err := s.backend.db.read(ctx, func(c *conn) error {
		next = s.backend.now().Add(pollInterval)
		t, g, err := s.backend.findActiveGroup(c, s.topic, s.group)
		if err != nil {
			return err
		}
		unclaimed, err := c.first(selectNextID, t.key, g.cursor)
		if err != nil {
			return err
		}
		if unclaimed != nil {
			id, _ := unclaimed.id()
			consider(id.Due().Add(-lease.Lookahead))
		}

		// A waiting delivery is claimable a lookahead early, so it can precede leases that are listed before it.
		ready := c.query(selectReadyTimes, g.key, t.key, next.Add(lease.Lookahead).UnixMilli())
		for ; ready.row != nil; ready.next() {
			at := time.UnixMilli(ready.row.int(0))
			if ready.row[1] == nil {
				consider(at.Add(-lease.Lookahead))
				break
			}
			if consider(at); at.Sub(next) > lease.Lookahead || !s.backend.now().Before(next) {
				break
			}
		}
		return ready.close()
	})
	return next.Sub(s.backend.now()), err
}
