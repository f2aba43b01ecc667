package sqlite

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/lease"
	"github.com/anydelay/anydelay/internal/shared/payload"
)

type subscription struct {
	backend      *backend
	topic, group string
	number       int64 // in anydelay_consumers

	mu   sync.Mutex
	held map[driver.ID]*receipt // the latest claim on each ID, until it is settled; guarded by mu
}

// receipt is what a subscription knows of a claim's lease. Its status starts as Held, and
// changes once, when Renew no longer finds the delivery under this owner: to Withdrawn if
// the lease had not ended, since only a cancel or a replacement explains that, or else to Lost.
type receipt struct {
	claim driver.Claim
	// owner is new with each Fetch, so that a claim on a replaced record differs
	// from the same subscription's claim on its replacement.
	owner int64

	expires time.Time     // wall clock; guarded by the subscription's mu
	status  driver.Status // guarded by the subscription's mu
}

const (
	ownedDelivery = " WHERE topic = ? AND id = ? AND grp = ? AND owner = ?"

	selectOwned  = "SELECT 1 FROM anydelay_deliveries" + ownedDelivery
	extendOwned  = "UPDATE anydelay_deliveries SET ready_at = ?" + ownedDelivery
	deleteOwned  = "DELETE FROM anydelay_deliveries" + ownedDelivery
	releaseOwned = "UPDATE anydelay_deliveries SET owner = NULL, ready_at = ?, failed_at = ?" + ownedDelivery
	retryOwned   = "UPDATE anydelay_deliveries SET owner = NULL, ready_at = ?1, retry_at = ?1, failures = ?, error = nullif(?, ''), failed_at = ?" + ownedDelivery
	buryOwned    = "UPDATE anydelay_deliveries SET owner = NULL, ready_at = NULL, failed_at = ?, failures = ?, error = ?" + ownedDelivery
)

func receiptOf(claim *driver.Claim) *receipt { return claim.Receipt.(*receipt) }

// leaseEnd returns the end of a lease that begins now, as it is stored.
func (s *subscription) leaseEnd(now time.Time) time.Time {
	return time.UnixMilli(now.Add(s.backend.lease).UnixMilli())
}

// Renew only reads, and so waits for no writer, unless a lease needs extending.
func (s *subscription) Renew(ctx context.Context, claims []*driver.Claim) ([]driver.Status, error) {
	statuses := make([]driver.Status, 0, len(claims))
	var paused bool
	renew := func(part []*driver.Claim) (err error) {
		paused, err = s.renew(ctx, part)
		return err
	}
	for batch := range slices.Chunk(claims, batchSize) {
		if err := splitWhenFull(batch, renew); err != nil {
			return nil, err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, claim := range claims {
		status := receiptOf(claim).status
		if paused && status == driver.Held {
			status = driver.Paused
		}
		statuses = append(statuses, status)
	}
	return statuses, nil
}

// renew updates the claims' receipts, and reports whether the group is paused.
func (s *subscription) renew(ctx context.Context, claims []*driver.Claim) (paused bool, err error) {
	extend := s.needExtending(claims)
	transact := s.backend.db.read
	if extend {
		transact = s.backend.db.write
	}
	owned := make([]bool, len(claims))
	var expires time.Time
	err = transact(ctx, func(c *conn) error {
		t, g, err := s.backend.findGroup(c, s.topic, s.group)
		if err != nil {
			return ignoreNoGroup(err)
		}
		expires, paused = s.leaseEnd(s.backend.now()), g.paused
		for i, claim := range claims {
			r := receiptOf(claim)
			if extend {
				changed, err := c.change(extendOwned, expires.UnixMilli(), t.key, r.claim.ID[:], g.key, r.owner)
				if owned[i] = changed > 0; err != nil {
					return err
				}
			} else {
				found, err := c.first(selectOwned, t.key, r.claim.ID[:], g.key, r.owner)
				if owned[i] = found != nil; err != nil {
					return err
				}
			}
		}
		return nil
	})
	if err != nil {
		return false, err
	}

	now := s.backend.now()
	s.mu.Lock()
	defer s.mu.Unlock()
	for i, claim := range claims {
		switch r := receiptOf(claim); {
		case r.status != driver.Held:
		case !owned[i] && now.Before(r.expires):
			r.status = driver.Withdrawn
		case !owned[i]:
			r.status = driver.Lost
		case extend:
			r.expires = expires
		}
	}
	return paused, nil
}

func (s *subscription) needExtending(claims []*driver.Claim) bool {
	now := s.backend.now()
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(claims, func(claim *driver.Claim) bool {
		r := receiptOf(claim)
		return r.status == driver.Held && lease.Extend(s.backend.lease, s.backend.lease-r.expires.Sub(now))
	})
}

// ignoreNoGroup is for calls on claims: deleting a group also deletes its claims, so nothing is left to do.
func ignoreNoGroup(err error) error {
	if errors.Is(err, driver.ErrNoGroup) {
		return nil
	}
	return err
}

func (s *subscription) Settle(ctx context.Context, outcomes []driver.Outcome) error {
	return splitWhenFull(outcomes, func(part []driver.Outcome) error { return s.settle(ctx, part) })
}

func (s *subscription) settle(ctx context.Context, outcomes []driver.Outcome) error {
	var t topic
	err := s.backend.db.write(ctx, func(c *conn) (err error) {
		var g group
		if t, g, err = s.backend.findGroup(c, s.topic, s.group); err != nil {
			return ignoreNoGroup(err)
		}
		for _, outcome := range outcomes {
			if err := t.settle(c, g, outcome); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return err
	}

	var again []time.Time
	s.mu.Lock()
	for _, outcome := range outcomes {
		if r := receiptOf(outcome.Claim); s.held[r.claim.ID] == r {
			delete(s.held, r.claim.ID)
		}
		if outcome.Action == driver.Release || outcome.Action == driver.Retry {
			again = append(again, readyAgain(outcome))
		}
	}
	s.mu.Unlock()
	if len(again) > 0 {
		s.backend.notifyIfSoon(t, slices.MinFunc(again, time.Time.Compare))
	}
	return nil
}

func (t topic) settle(c *conn, g group, outcome driver.Outcome) error {
	r := receiptOf(outcome.Claim)
	id, failures := r.claim.ID[:], int64(outcome.Failures)
	switch outcome.Action {
	case driver.Release:
		return c.exec(releaseOwned, readyAgain(outcome).UnixMilli(), attemptState(r.claim.Note, r.claim.Redelivered), t.key, id, g.key, r.owner)
	case driver.Retry:
		changed, err := c.change(retryOwned, outcome.At.UnixMilli(), failures, outcome.Error, attemptState([]byte(outcome.Note), false),
			t.key, id, g.key, r.owner)
		if changed == 0 || outcome.Letter == nil {
			return err
		}
		return t.addLetter(c, g, outcome)
	case driver.Bury:
		return c.exec(buryOwned, outcome.At.UnixMilli(), failures, outcome.Error, t.key, id, g.key, r.owner)
	default:
		if changed, err := c.change(deleteOwned, t.key, id, g.key, r.owner); changed == 0 {
			return err
		}
		return t.cleanUp(c, g, id, payload.TimerOf(r.claim.Payload))
	}
}

// readyAgain returns when a record that is released or retried may next start.
func readyAgain(outcome driver.Outcome) time.Time {
	if outcome.Action == driver.Retry {
		return outcome.At
	}
	if due := outcome.Claim.ID.Due(); due.After(outcome.Claim.NotBefore) {
		return due
	}
	return outcome.Claim.NotBefore
}

// Close hands back what is unsettled, and syncs so that nothing settled comes again.
func (s *subscription) Close(ctx context.Context) error {
	defer s.leave(ctx)
	s.mu.Lock()
	unsettled := slices.Collect(maps.Values(s.held))
	s.mu.Unlock()
	for batch := range slices.Chunk(unsettled, batchSize) {
		outcomes := make([]driver.Outcome, len(batch))
		for i, r := range batch {
			outcomes[i] = driver.Outcome{Action: driver.Release, Claim: &r.claim}
		}
		if err := s.Settle(ctx, outcomes); err != nil {
			return errors.Join(err, s.backend.db.sync())
		}
	}
	return s.backend.db.sync()
}
