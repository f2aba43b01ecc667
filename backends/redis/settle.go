package redis

import (
	"bytes"
	"context"
	"slices"

	"github.com/anydelay/anydelay/delay/driver"
)

func receiptOf(claim *driver.Claim) *receipt { return claim.Receipt.(*receipt) }

// step is one action for scripts/settle.lua, which documents them.
type step struct {
	action, token string
	ids           []byte
	at            int64
	failure, data string
}

// settleBytes bounds a settle script's data, since each letter has a payload. The step that fills it may overflow it.
const settleBytes = 1 << 20

func (s *subscription) settle(ctx context.Context, steps []step) error {
	for len(steps) > 0 {
		args := scriptArgs(6 * min(len(steps), maxSteps))
		for count, size := 0, 0; len(steps) > 0 && count < maxSteps && size < settleBytes; count++ {
			step := steps[0]
			args = append(args, step.action, step.token, step.ids, step.at, step.failure, step.data)
			steps, size = steps[1:], size+len(step.data)
		}
		if _, err := s.backend.run(ctx, settleScript, s.topic, s.group, args); err != nil {
			return err
		}
	}
	return nil
}

func (s *subscription) Settle(ctx context.Context, outcomes []driver.Outcome) error {
	// Sorted by ID, a lease's claims form a range of the claimed set, which Redis removes in one command.
	outcomes = slices.Clone(outcomes)
	slices.SortFunc(outcomes, func(a, b driver.Outcome) int { return bytes.Compare(a.Claim.ID[:], b.Claim.ID[:]) })
	for _, batch := range batches(s.backend, s.topic, outcomes) {
		if err := s.settle(ctx, settleSteps(batch)); err != nil {
			return err
		}
		for _, outcome := range batch {
			if r := receiptOf(outcome.Claim); !r.settled {
				r.settled = true
				r.lease.unsettled--
			}
		}
	}
	return nil
}

// settleSteps merges outcomes that differ only in their IDs, and ends each lease whose last claim is among
// them. The script cannot decide that itself: a cancelled claim has left the lease, but its handler may
// still be running.
func settleSteps(outcomes []driver.Outcome) []step {
	type kind struct {
		lease  *heldLease
		action driver.Action
	}
	var steps []step
	merged := map[kind]int{}
	settling := map[*heldLease]int{}
	for _, o := range outcomes {
		r := receiptOf(o.Claim)
		if r.settled {
			continue
		}
		settling[r.lease]++
		if o.Action == driver.Retry && o.Letter != nil {
			steps = append(steps, letterStep(o, r.lease.token))
		}
		k := kind{r.lease, o.Action}
		i, ok := merged[k]
		if !ok {
			i, steps = len(steps), append(steps, stepFor(o, r.lease.token))
			if steps[i].failure == "" {
				merged[k] = i
			}
		}
		steps[i].ids = append(steps[i].ids, o.Claim.ID[:]...)
	}
	for l, count := range settling {
		if count == l.unsettled {
			steps = append(steps, step{action: "end", token: l.token})
		}
	}
	return steps
}

func stepFor(o driver.Outcome, token string) step {
	switch o.Action {
	case driver.Done:
		return step{action: "done", token: token}
	case driver.Retry:
		failure := failureInfo{o.Failures, o.At, o.Error}
		return step{action: "queue", token: token, at: o.At.UnixMicro(), failure: failure.String(), data: formatNote([]byte(o.Note))}
	case driver.Bury:
		return step{action: "bury", token: token, failure: failureInfo{o.Failures, o.At, o.Error}.String()}
	default:
		return step{action: "queue", token: token}
	}
}

// letterStep must come before the retry's step, which ends the claim.
func letterStep(o driver.Outcome, token string) step {
	letter := o.Letter
	return step{
		action: "letter", token: token, ids: packIDs([]driver.ID{o.Claim.ID, letter.ID}),
		failure: failureInfo{letter.Failures, letter.FailedAt, letter.Error}.String(), data: string(letter.Payload),
	}
}
