package delay_test

import (
	"context"
	"slices"
	"sort"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
)

// distantRates takes a round trip for each reservation.
type distantRates struct {
	*hookedBackend
	roundTrip time.Duration
}

func (b distantRates) Reserve(ctx context.Context, topic, group string, r driver.Reservation) (time.Time, error) {
	time.Sleep(b.roundTrip / 2)
	defer time.Sleep(b.roundTrip / 2)
	return b.Backend.(driver.RateKeeper).Reserve(ctx, topic, group, r)
}

// mostIn returns the most starts in any span of that length.
func mostIn(starts []time.Duration, span time.Duration) (most int) {
	for i, at := range starts {
		most = max(most, sort.Search(len(starts), func(j int) bool { return starts[j] > at+span })-i)
	}
	return most
}

func TestGroupKeepsItsRateWhoeverHasTheBacklog(t *testing.T) {
	rapid.Check(t, func(draw *rapid.T) {
		count := rapid.SampledFrom([]int{1, 2, 3, 7, 10, 25, 60}).Draw(draw, "count")
		per := rapid.SampledFrom([]time.Duration{50 * time.Millisecond, 300 * time.Millisecond, time.Second, 7 * time.Second}).Draw(draw, "per")
		roundTrip := rapid.SampledFrom([]time.Duration{0, 2 * time.Millisecond, 200 * time.Millisecond}).Draw(draw, "round trip")
		consumers := rapid.IntRange(1, 4).Draw(draw, "consumers")
		idle := rapid.IntRange(0, consumers-1).Draw(draw, "consumers that get nothing")
		handlerTime := rapid.SampledFrom([]time.Duration{0, time.Millisecond, 40 * time.Millisecond}).Draw(draw, "handler time")

		var starts []time.Duration
		var held int
		inFakeTime(t, func(r *fixture) {
			r.Client = delay.New(distantRates{r.backend, roundTrip}, delay.WithLogger(r.Logger()))
			defer r.Close()
			type idleKey struct{}
			r.backend.fetch = func(ctx context.Context, sub driver.Subscription, limit driver.Limit) ([]*driver.Claim, error) {
				if ctx.Value(idleKey{}) == true {
					<-ctx.Done()
					return nil, ctx.Err()
				}
				return sub.Fetch(ctx, limit)
			}
			var started syncList[time.Duration]
			for i := range consumers {
				go func() {
					_ = r.Consume(context.WithValue(r.Context(), idleKey{}, i < idle), topic, func(context.Context, delay.Delivery) error {
						started.add(r.elapsed())
						time.Sleep(handlerTime)
						return nil
					}, delay.Rate(count, per), delay.Concurrency(256))
				}()
			}
			backlog := 20*count + 4*int(3*time.Second*time.Duration(count)/per) + 50
			r.publish(messages(backlog, 0, 0)...)
			r.advance(2*time.Second + 12*per)
			stats, err := r.Stats(r.Context(), topic)
			r.must(err)
			starts = slices.Sorted(slices.Values(started.all()))
			held = backlog - len(starts) - int(stats.Groups[0].Due)
		})

		assert.LessOrEqual(draw, mostIn(starts, per), 2*count)
		assert.LessOrEqual(draw, mostIn(starts, 10*per), 11*count)
		settled := slices.DeleteFunc(starts, func(at time.Duration) bool { return at < 2*time.Second || at >= 2*time.Second+10*per })
		assert.GreaterOrEqual(draw, len(settled), 9*count)
		assert.LessOrEqual(draw, held, consumers*(int(1100*time.Millisecond*time.Duration(count)/per)+2), "what waits stays in the broker")
	})
}

func TestMessagesBelowTheRateAreOnTime(t *testing.T) {
	inFakeTime(t, func(r *fixture) {
		r.Client = delay.New(distantRates{r.backend, 20 * time.Millisecond}, delay.WithLogger(r.Logger()))
		defer r.Close()
		const lead = time.Second // as on a real broker
		r.backend.fetch = func(ctx context.Context, sub driver.Subscription, limit driver.Limit) ([]*driver.Claim, error) {
			claims, err := sub.Fetch(ctx, limit)
			for _, claim := range claims {
				claim.NotBefore = claim.ID.Due().Add(lead)
			}
			return claims, err
		}
		starts := r.watch(succeed, delay.Rate(100, time.Second))
		var want []start
		for i := range 60 {
			in := time.Duration(i/3) * 137 * time.Millisecond
			r.publish(delay.After(in, nil))
			want = append(want, start{in + lead, 1})
		}
		r.advance(time.Minute)
		r.wantStarts(starts, want...)
	})
}

// forgetfulRates has lost its groups for a while.
type forgetfulRates struct {
	distantRates
	until time.Time
}

func (b forgetfulRates) Reserve(ctx context.Context, topic, group string, r driver.Reservation) (time.Time, error) {
	if time.Now().Before(b.until) {
		return time.Time{}, driver.ErrNoGroup
	}
	return b.distantRates.Reserve(ctx, topic, group, r)
}

func TestRateOutlastsABrokerThatLosesItsGroups(t *testing.T) {
	inFakeTime(t, func(r *fixture) {
		r.Client = delay.New(forgetfulRates{distantRates{r.backend, 0}, time.Now().Add(time.Minute)}, delay.WithLogger(r.Logger()))
		defer r.Close()
		starts := r.watch(succeed, delay.Rate(1, time.Second))
		r.publish(delay.After(0, nil))
		r.advance(2 * time.Minute)
		assert.Len(r, starts.all(), 1)
	})
}

func TestSlowRateSurvivesRestartsAndYieldsToAFasterOne(t *testing.T) {
	inFakeTime(t, func(r *fixture) {
		var starts syncList[start]
		handler := func(_ context.Context, d delay.Delivery) error {
			starts.add(start{r.elapsed(), d.Attempt})
			return nil
		}
		r.publish(messages(5, 0, 0)...)
		for range 10 {
			stop := r.consume(handler, delay.Rate(1, time.Hour))
			r.advance(7 * time.Minute)
			r.must(stop())
		}
		r.wantStarts(&starts, start{0, 1}, start{time.Hour, 1})

		r.consume(handler, delay.Rate(10, time.Second))
		r.advance(time.Second)
		require.Len(r, starts.all(), 5)
	})
}
