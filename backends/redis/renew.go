package redis

import (
	"context"
	"slices"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/lease"
)

func (s *subscription) Renew(ctx context.Context, claims []*driver.Claim) ([]driver.Status, error) {
	statuses := make([]driver.Status, len(claims))
	for from := 0; from < len(claims); from += maxBatch {
		to := min(from+maxBatch, len(claims))
		if err := s.renew(ctx, claims[from:to], statuses[from:to]); err != nil {
			return nil, err
		}
	}
	return statuses, nil
}

// renewal is the part of a Renew that concerns one lease.
type renewal struct {
	lease     *heldLease
	extend    bool
	ids       []byte
	positions []int // of the IDs among the call's claims
}

func (s *subscription) renew(ctx context.Context, claims []*driver.Claim, statuses []driver.Status) error {
	b, sent := s.backend, time.Now()
	var renewals []*renewal
	byLease := map[*heldLease]*renewal{}
	for i, claim := range claims {
		l := receiptOf(claim).lease
		r := byLease[l]
		if r == nil {
			r = &renewal{lease: l, extend: lease.Extend(b.lease, sent.Sub(l.extended))}
			byLease[l], renewals = r, append(renewals, r)
		}
		r.ids, r.positions = append(r.ids, claim.ID[:]...), append(r.positions, i)
	}
	for renewals := range slices.Chunk(renewals, maxSteps) {
		if err := s.runRenewals(ctx, renewals, sent, statuses); err != nil {
			return err
		}
	}
	return nil
}

func (s *subscription) runRenewals(ctx context.Context, renewals []*renewal, sent time.Time, statuses []driver.Status) error {
	b := s.backend
	args := scriptArgs(3 * len(renewals))
	for _, r := range renewals {
		var length any = ""
		if r.extend {
			length = b.lease.Microseconds()
		}
		args = append(args, r.lease.token, length, r.ids)
	}

	reply, err := b.run(ctx, renewScript, s.topic, s.group, args)
	if err != nil {
		return err
	}
	results, _ := reply.([]any)
	if len(results) != len(renewals)+1 {
		return errBadReply
	}
	paused := numberAt(results, len(renewals)) == 1
	for i, r := range renewals {
		withdrawn, stillHeld := results[i].([]any)
		status := driver.Held
		switch {
		case !stillHeld:
			status = driver.Lost
		case paused:
			status = driver.Paused
		}
		for _, position := range r.positions {
			statuses[position] = status
		}
		if stillHeld && r.extend {
			r.lease.extended = sent
		}
		for j := range withdrawn {
			statuses[r.positions[numberAt(withdrawn, j)]] = driver.Withdrawn
		}
	}
	return nil
}
