package delay

import (
	"context"
	"errors"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/concur"
	"github.com/anydelay/anydelay/internal/shared/payload"
)

// maxPlausibleLead is far more than any backend fetches ahead. A claim that is due later than this may be damaged.
const maxPlausibleLead = time.Minute

// pausePoll is how often a paused group's consumer asks whether it still is.
const pausePoll = 500 * time.Millisecond

func (c *consumer) fetchLoop() {
	retrier := c.newRetrier("fetch")
	paused := false
	for c.active.Err() == nil {
		if c.window.process.Isolating.Load() {
			concur.Sleep(c.active, scanInterval)
			continue
		}
		ctx, cancelFetch := context.WithCancel(c.active)
		if limit, ok := c.nextFetchLimit(cancelFetch); ok {
			if err := retrier.attempt(ctx, func() error { return c.fetch(ctx, limit, &paused) }); isFatal(err) {
				c.stopWithError(err)
			}
		}
		cancelFetch()
	}
}

// fetch adds claims to the window. While the group is paused it waits instead, and logs each change of that.
func (c *consumer) fetch(ctx context.Context, limit driver.Limit, paused *bool) error {
	claims, err := c.sub.Fetch(ctx, limit)
	c.addClaims(claims)
	switch {
	case errors.Is(err, driver.ErrPaused):
		if !*paused {
			c.logger.Info("the group is paused; its messages wait until it is resumed")
		}
		*paused = true
		concur.Sleep(c.active, pausePoll)
		return nil
	case *paused && len(claims) > 0:
		*paused = false
		c.logger.Info("the group has been resumed")
	}
	return err
}

// nextFetchLimit returns the limit for the next fetch. If the window has no room, it blocks until that may
// have changed, and returns false.
func (c *consumer) nextFetchLimit(cancelFetch context.CancelFunc) (driver.Limit, bool) {
	c.mu.Lock()
	limit, ok := c.window.fetchLimit(time.Now())
	c.fetcherIdle, c.cancelFetch = !ok, cancelFetch
	c.mu.Unlock()
	if !ok {
		select {
		case <-c.wakeFetcher:
		case <-c.active.Done():
		}
	}
	return limit, ok
}

// wakeFetcherIfWanted wakes an idle fetchLoop if the window has room. It needs mu.
func (c *consumer) wakeFetcherIfWanted(now time.Time) {
	if !c.fetcherIdle {
		return
	}
	if _, ok := c.window.fetchLimit(now); ok {
		c.fetcherIdle = false
		c.wakeFetcher.Raise()
	}
}

// addClaims puts fetched claims in the window, or releases them if the drain has begun.
func (c *consumer) addClaims(claims []*driver.Claim) {
	if len(claims) == 0 {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	needsRenewer := c.window.empty()
	for _, claim := range claims {
		tc := newTrackedClaim(claim)
		if tc.startAt.Sub(now) > maxPlausibleLead && isDamaged(claim) {
			tc.startAt = time.Time{} // the due time is garbage too, so make it a dead letter now
		}
		needsRenewer = needsRenewer || tc.age(now) >= renewAfter
		c.window.add(tc, now)
	}
	if c.active.Err() != nil {
		c.release(c.window.removeWaiting())
		return
	}
	if needsRenewer {
		c.wakeRenewer.Raise()
	}
	c.dispatch(now)
}

func isDamaged(claim *driver.Claim) bool {
	_, err := payload.Decode(claim.Payload)
	return errors.Is(err, payload.ErrDamaged)
}
