package move

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/concur"
)

const (
	// offerTime is how long claims wait for the core's next Fetch. Nobody renews them meanwhile, and another consumer may be idle.
	offerTime = 250 * time.Millisecond
	// turnTime is how long a Fetch waits for a broker whose last claims were not taken, before it asks the other too.
	turnTime = 500 * time.Millisecond
	// leaveTimeout bounds handing claims back. They would otherwise expire.
	leaveTimeout = 5 * time.Second
)

// subscription is a consumer's membership of one group on both brokers.
//
// Each side is idle, fetching, or offering what it has fetched. A Fetch starts the idle ones, and returns the first
// offer. The other side goes on, since interrupting it each time could keep it from ever claiming. An offer that
// no Fetch takes in time is released, and that side then goes first, so a backlog on one cannot starve the other.
type subscription struct {
	pair  *Pair
	sides [2]*side

	open     context.Context // ends with Close
	close    context.CancelFunc
	fetchers sync.WaitGroup
}

type side struct {
	broker *broker
	sub    driver.Subscription
	offers chan offer // unbuffered; only its one fetcher sends

	// Only Fetch uses these.
	done chan bool // nil while idle; gets whether the offer was taken
	// settling keeps the fetcher's release apart from the core's Settle.
	settling concur.Semaphore
}

type offer struct {
	claims []*driver.Claim
	err    error
}

// receipt is a claim as its broker made it.
type receipt struct {
	side  *side
	claim *driver.Claim
}

// Subscribe implements [driver.Backend].
func (p *Pair) Subscribe(ctx context.Context, topic, group string) (driver.Subscription, error) {
	if err := p.syncOnce(ctx, topic); err != nil {
		return nil, err
	}
	s := &subscription{pair: p}
	s.open, s.close = context.WithCancel(context.WithoutCancel(ctx))
	if err := p.onBoth(func(i int, b *broker) error {
		sub, err := b.Subscribe(ctx, topic, group)
		if err == nil {
			s.sides[i] = &side{broker: b, sub: sub, offers: make(chan offer), settling: concur.NewSemaphore(1)}
		}
		return err
	}); err != nil {
		leaving, cancel := context.WithTimeout(context.WithoutCancel(ctx), leaveTimeout)
		defer cancel()
		return nil, errors.Join(err, s.Close(leaving))
	}
	return s, nil
}

func (s *subscription) Fetch(ctx context.Context, limit driver.Limit) ([]*driver.Claim, error) {
	for _, each := range s.sides {
		select {
		case taken := <-each.done:
			if each.done = nil; taken {
				continue
			}
			s.start(each, limit)
			select {
			case o := <-each.offers:
				return each.take(o)
			case <-time.After(turnTime):
			case <-ctx.Done():
				return nil, ctx.Err()
			}
		default:
		}
	}
	to, from := s.sides[0], s.sides[1]
	for {
		s.start(to, limit)
		s.start(from, limit)
		select {
		case o := <-to.offers:
			return to.take(o)
		case o := <-from.offers:
			return from.take(o)
		case <-to.done:
			to.done = nil
		case <-from.done:
			from.done = nil
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// start has a side fetch, unless it is not idle.
func (s *subscription) start(each *side, limit driver.Limit) {
	if each.done != nil {
		return
	}
	done := make(chan bool, 1)
	each.done = done
	s.fetchers.Go(func() {
		claims, err := each.sub.Fetch(s.open, limit)
		select {
		case each.offers <- offer{claims, err}:
			done <- true
			return
		case <-time.After(offerTime):
		case <-s.open.Done():
		}
		s.release(each, claims)
		done <- len(claims) == 0 // an error that lasts comes again
	})
}

func (each *side) take(o offer) ([]*driver.Claim, error) {
	claims := make([]*driver.Claim, len(o.claims))
	for i, claim := range o.claims {
		wrapped := *claim
		wrapped.Receipt, claims[i] = receipt{each, claim}, &wrapped
	}
	return claims, each.broker.explain(o.err)
}

// release hands back claims that the core never saw. A log's would be stuck if this gave up, so only Close ends it.
func (s *subscription) release(each *side, claims []*driver.Claim) {
	for len(claims) > 0 {
		outcomes := make([]driver.Outcome, min(len(claims), maxBatch))
		for i := range outcomes {
			outcomes[i] = driver.Outcome{Claim: claims[i], Action: driver.Release}
		}
		ctx, cancel := context.WithTimeout(context.WithoutCancel(s.open), leaveTimeout)
		err := each.settle(ctx, outcomes)
		cancel()
		if err == nil {
			claims = claims[len(outcomes):]
		} else if !concur.Sleep(s.open, time.Second) {
			s.pair.logger.Warn("could not hand back messages; they come again once their claims expire", "messages", len(claims), "error", each.broker.explain(err))
			return
		}
	}
}

func (each *side) settle(ctx context.Context, outcomes []driver.Outcome) error {
	if len(outcomes) == 0 {
		return nil
	}
	return each.settling.Do(ctx, func() error { return each.sub.Settle(ctx, outcomes) })
}

func (s *subscription) Renew(ctx context.Context, claims []*driver.Claim) ([]driver.Status, error) {
	statuses := make([]driver.Status, len(claims))
	return statuses, s.pair.onBoth(func(i int, _ *broker) error {
		var (
			own     []*driver.Claim
			indexes []int
		)
		for at, claim := range claims {
			if r := claim.Receipt.(receipt); r.side == s.sides[i] {
				own, indexes = append(own, r.claim), append(indexes, at)
			}
		}
		if len(own) == 0 {
			return nil
		}
		found, err := s.sides[i].sub.Renew(ctx, own)
		for j, status := range found {
			statuses[indexes[j]] = status
		}
		return err
	})
}

func (s *subscription) Settle(ctx context.Context, outcomes []driver.Outcome) error {
	return s.pair.onBoth(func(i int, _ *broker) error {
		var own []driver.Outcome
		for _, outcome := range outcomes {
			if r := outcome.Claim.Receipt.(receipt); r.side == s.sides[i] {
				outcome.Claim = r.claim
				own = append(own, outcome)
			}
		}
		return s.sides[i].settle(ctx, own)
	})
}

func (s *subscription) Close(ctx context.Context) error {
	s.close()
	s.fetchers.Wait()
	return s.pair.onBoth(func(i int, _ *broker) error {
		if s.sides[i] == nil {
			return nil
		}
		return s.sides[i].sub.Close(ctx)
	})
}
