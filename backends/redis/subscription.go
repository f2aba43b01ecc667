package redis

import (
	"context"
	"errors"
	"fmt"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/concur"
)

// subscription is one consumer of a group. Fetch loops over four steps: wait for the timer, make sure that
// the notifier is listening, release the pending lease if there is one, and claim. Listening comes before
// claiming, so that every message is either seen by the claim or announced by a wake-up. If the server has
// no room for a pub/sub connection, Fetch polls instead, and tries to listen again each time.
//
// Fetch, Renew and Settle may run concurrently, but each only once at a time. So they need no lock: the
// timer has its own, and every other field that changes, here and in heldLease and receipt, belongs to one
// of them.
type subscription struct {
	backend      *backend
	topic, group string
	timer        pollTimer
	heartbeat    *heartbeat

	// Only Fetch and Close use these.
	listener   *listener
	roundTrips roundTrips
	// pendingToken is the token of a claim that is in progress or has failed, or "". The server may have
	// granted that lease even if its reply never came.
	pendingToken string
	// polling is set once the lack of a listener has been logged.
	polling bool
}

// heldLease is the lease that one run of the claim script created. All its claims expire together.
type heldLease struct {
	token     string
	extended  time.Time // when it was granted or last extended; only Renew changes it
	unsettled int       // its claims that are not yet settled; only Settle changes it
}

// receipt is a claim's Receipt.
type receipt struct {
	lease   *heldLease
	settled bool // only Settle uses it
}

func (b *backend) Subscribe(ctx context.Context, topic, group string) (driver.Subscription, error) {
	if err := b.createGroup(ctx, topic, group); err != nil {
		return nil, err
	}
	s := &subscription{backend: b, topic: topic, group: group, timer: pollTimer{rescheduled: concur.NewSignal()}}
	s.timer.setWakeLead(nearLead.wake)
	_ = s.listen(ctx) // Fetch tries again, and reports the error
	s.heartbeat = b.startHeartbeat(ctx, topic, group)
	return s, nil
}

func (s *subscription) Fetch(ctx context.Context, limit driver.Limit) ([]*driver.Claim, error) {
	for {
		if err := s.timer.wait(ctx); err != nil {
			return nil, err
		}
		claims, err := s.fetchNow(ctx, limit)
		if err != nil {
			s.timer.fireWithin(0)
		}
		if err != nil || len(claims) > 0 {
			return claims, err
		}
	}
}

func (s *subscription) fetchNow(ctx context.Context, limit driver.Limit) ([]*driver.Claim, error) {
	listenErr := s.awaitListener(ctx)
	switch {
	case listenErr == nil:
		s.polling = false
	case errors.Is(listenErr, errCannotListen):
		s.timer.fireWithin(fallbackPollInterval)
	default:
		return nil, listenErr
	}
	if err := s.releasePending(ctx); err != nil {
		return nil, err
	}
	claims, err := s.claim(ctx, limit)
	if err == nil && listenErr != nil && !s.polling {
		s.polling = true
		s.backend.logger.Warn("Redis gives no wake-ups, so new messages may be a second late", "topic", s.topic, "error", listenErr)
	}
	if errors.Is(err, driver.ErrNoGroup) {
		s.backend.logger.Warn("the group is gone from Redis and is created again: it was deleted while in use, or Redis lost data",
			"topic", s.topic, "group", s.group)
		s.timer.fireWithin(0)
		return nil, s.backend.createGroup(ctx, s.topic, s.group)
	}
	return claims, err
}

// errCannotListen means that the server refuses a pub/sub connection but may still serve claims. It does so
// at its maxclients, and Redis 8 also at its maxmemory, where consumers must go on in order to free memory.
var errCannotListen = errors.New("cannot listen for wake-ups")

func (s *subscription) listen(ctx context.Context) (err error) {
	if s.listener == nil {
		s.listener, err = s.backend.notifier.listen(ctx, s.topic, s.group, &s.timer)
	}
	return err
}

// awaitListener makes sure that whatever is published after the next claim causes a wake-up.
func (s *subscription) awaitListener(ctx context.Context) error {
	if err := s.listen(ctx); err != nil {
		return err
	}
	l := s.listener
	select {
	case <-l.ready:
	case <-l.failed:
	case <-ctx.Done():
		return ctx.Err()
	}
	if !isClosed(l.failed) {
		return nil
	}
	s.listener = nil
	switch {
	case isClosed(l.ready):
	case goredis.IsOOMError(l.err), errors.Is(l.err, errMaxClients):
		return fmt.Errorf("%w: %w", errCannotListen, l.err)
	case isClosedByServer(l.err):
		return fmt.Errorf("%w: the server hung up, as it does at its maxclients: %w", errCannotListen, l.err)
	}
	return fmt.Errorf("listening for wake-ups: %w", l.err)
}

// releasePending ends the lease that a failed claim may have created, so that its messages need not wait
// for it to expire.
func (s *subscription) releasePending(ctx context.Context) error {
	if s.pendingToken == "" {
		return nil
	}
	if err := s.settle(ctx, []step{{action: "end", token: s.pendingToken}}); err != nil {
		return err
	}
	s.pendingToken = ""
	return nil
}

func (s *subscription) Close(ctx context.Context) error {
	if s.listener != nil {
		s.backend.notifier.remove(s.listener)
	}
	// If this fails, the claims come back when their lease expires.
	ctx, cancel := context.WithTimeout(ctx, claimGrace)
	defer cancel()
	_ = s.releasePending(ctx)
	if s.heartbeat != nil {
		s.heartbeat.leave(ctx)
	}
	return nil
}
