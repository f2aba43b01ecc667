package memory

import (
	"context"
	"math"
	"sync"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

const never = time.Duration(math.MaxInt64)

// subscription claims records only once they are due: with no round trip to
// hide, that is as punctual as fetching ahead, and a cancel counts to the last moment.
// Its claims need no lease, since they cannot outlive the process that holds them.
type subscription struct {
	mu    *sync.Mutex // the backend's
	topic *topic
	group *group
}

func (s *subscription) Fetch(ctx context.Context, limit driver.Limit) ([]*driver.Claim, error) {
	for {
		claims, wait, changed, err := s.claimDue(limit)
		if len(claims) > 0 || err != nil {
			return claims, err
		}
		// With nothing scheduled, set no timer, so that synctest can report a test that would wait forever.
		var due <-chan time.Time
		if wait != never {
			due = time.After(wait)
		}
		select {
		case <-due:
		case <-changed:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (s *subscription) claimDue(limit driver.Limit) (claims []*driver.Claim, wait time.Duration, changed <-chan struct{}, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.group.paused {
		return nil, 0, nil, driver.ErrPaused
	}
	now := time.Now()
	s.topic.distributeDue(now)
	for bytes := 0; len(claims) < limit.Records && bytes < limit.Bytes; {
		e := s.group.waiting.popDue(now)
		if e == nil {
			break
		}
		e.holder = s
		e.claim = &driver.Claim{Record: e.Record, NotBefore: e.at, Failures: e.failures, Error: e.lastError, Note: e.note, Checked: now}
		s.group.claimed[e.ID] = e
		claims = append(claims, e.claim)
		bytes += len(e.Payload)
	}
	wait = s.group.waiting.untilFirst(now, s.topic.scheduled.untilFirst(now, never))
	return claims, wait, s.topic.nextChange(), nil
}

// entryOf returns nil if the record was cancelled, replaced or settled. The caller holds mu.
func (s *subscription) entryOf(claim *driver.Claim) *entry {
	if e := s.group.claimed[claim.ID]; e != nil && e.claim == claim {
		return e
	}
	return nil
}

func (s *subscription) Renew(_ context.Context, claims []*driver.Claim) ([]driver.Status, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	statuses := make([]driver.Status, len(claims))
	for i, claim := range claims {
		if s.entryOf(claim) == nil {
			statuses[i] = driver.Withdrawn
		} else if s.group.paused {
			statuses[i] = driver.Paused
		}
	}
	return statuses, nil
}

func (s *subscription) Settle(_ context.Context, outcomes []driver.Outcome) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, outcome := range outcomes {
		e := s.entryOf(outcome.Claim)
		if e == nil {
			continue
		}
		switch outcome.Action {
		case driver.Done:
			delete(s.group.claimed, e.ID)
			s.topic.forgetIfGone(e.Record)
		case driver.Release:
			s.requeue(e)
		case driver.Retry:
			if letter := outcome.Letter; letter != nil {
				s.group.dead[letter.ID] = *letter
				s.topic.addVersion(letter.Record)
			}
			e.at, e.failures, e.lastError, e.note = outcome.At, outcome.Failures, outcome.Error, []byte(outcome.Note)
			s.requeue(e)
		case driver.Bury:
			delete(s.group.claimed, e.ID)
			s.group.dead[e.ID] = driver.DeadLetter{Record: e.Record, Failures: outcome.Failures, Error: outcome.Error, FailedAt: outcome.At}
		}
	}
	return nil
}

// requeue makes a claimed entry wait again. The caller holds mu.
func (s *subscription) requeue(e *entry) {
	delete(s.group.claimed, e.ID)
	s.group.waiting.put(e)
	s.topic.notify()
}

func (s *subscription) Close(context.Context) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.group.consumers--
	for _, e := range s.group.claimed {
		if e.holder == s {
			s.requeue(e)
		}
	}
	return nil
}
