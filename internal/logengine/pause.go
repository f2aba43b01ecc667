package logengine

import (
	"context"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine/control"
)

const (
	// maxPauseAge is how old a reading of the pauses may be. The promise allows 2 s,
	// and the core starts a handler up to 800 ms after its claim was checked.
	maxPauseAge = 900 * time.Millisecond
	// pauseRefreshAge is when the next reading is started, so that a busy consumer never waits for one.
	pauseRefreshAge = 400 * time.Millisecond
)

// pausable adds the Pause promise to a subscription. Its check of the pauses runs beside that of the marks.
//
// While the group is known to be paused, and before the first check, Fetch receives nothing until a check
// says that it may. Otherwise it checks only once it has deliveries, so an idle consumer asks nothing.
type pausable struct {
	driver.Subscription
	receiver Receiver
	pauses   *control.Pauses
	logger   *slog.Logger
	onClose  func()

	running    atomic.Bool            // the last check found no pause
	pausedID   atomic.Pointer[string] // the group that the last check found paused, or nil
	toldPaused bool                   // what the receiver was last told; only Fetch uses it
}

// refreshingReceiver starts a check of the pauses as soon as it has deliveries.
type refreshingReceiver struct {
	Receiver
	pauses *control.Pauses
}

func (r refreshingReceiver) Receive(ctx context.Context, limit driver.Limit) ([]Delivery, error) {
	deliveries, err := r.Receiver.Receive(ctx, limit)
	if len(deliveries) > 0 {
		r.pauses.Refresh(time.Now().Add(-pauseRefreshAge))
	}
	return deliveries, err
}

func (r refreshingReceiver) FetchDone() {
	if observer, ok := r.Receiver.(FetchObserver); ok {
		observer.FetchDone()
	}
}

// check reports whether the group is paused, as of checked, which is asOf or later.
func (p *pausable) check(ctx context.Context, asOf time.Time) (paused bool, checked time.Time, err error) {
	id := p.receiver.Group().ID()
	state, checked, err := p.pauses.Get(ctx, id, asOf)
	if err != nil {
		return false, time.Time{}, err
	}
	paused = state == control.Paused
	p.running.Store(!paused)
	if paused {
		p.pausedID.Store(&id)
	} else if was := p.pausedID.Swap(nil); was != nil && *was == id && state == control.NoRecord {
		p.logger.Error("the broker has lost the record that paused this group, so it runs again; pause it again if it should not")
	}
	return paused, checked, nil
}

// Fetch leaves the claims unchecked if the pauses cannot be read, and the Renew that the core then makes reports why.
func (p *pausable) Fetch(ctx context.Context, limit driver.Limit) ([]*driver.Claim, error) {
	if !p.running.Load() {
		if paused, _, err := p.check(ctx, time.Now().Add(-pauseRefreshAge)); err != nil {
			return nil, err
		} else if paused {
			p.tellReceiver(true)
			return nil, driver.ErrPaused
		}
	}
	p.tellReceiver(false)
	claims, err := p.Subscription.Fetch(ctx, limit)
	if len(claims) == 0 {
		return nil, err
	}
	// The time of the marks' check is the reference, since a later one could cost a second round trip.
	asOf := claims[0].Checked
	if asOf.IsZero() {
		return claims, err
	}
	paused, checked, failure := p.check(ctx, asOf.Add(-maxPauseAge))
	if paused {
		return nil, p.release(ctx, claims)
	}
	for _, claim := range claims {
		if failure != nil {
			claim.Checked = time.Time{}
		} else if latest := checked.Add(maxPauseAge); claim.Checked.After(latest) {
			claim.Checked = latest
		}
	}
	return claims, err
}

func (p *pausable) tellReceiver(paused bool) {
	if observer, ok := p.receiver.(PauseObserver); ok && paused != p.toldPaused {
		p.toldPaused = paused
		observer.SetPaused(paused)
	}
}

// release hands back claims that the core has not seen, and returns ErrPaused.
func (p *pausable) release(ctx context.Context, claims []*driver.Claim) error {
	outcomes := make([]driver.Outcome, len(claims))
	for i, claim := range claims {
		outcomes[i] = driver.Outcome{Claim: claim, Action: driver.Release}
	}
	_ = p.Settle(ctx, outcomes) // a release asks the broker nothing, and so cannot fail
	return driver.ErrPaused
}

func (p *pausable) Renew(ctx context.Context, claims []*driver.Claim) ([]driver.Status, error) {
	began := time.Now()
	p.pauses.Refresh(began.Add(-pauseRefreshAge))
	statuses, err := p.Subscription.Renew(ctx, claims)
	if err != nil || !slices.Contains(statuses, driver.Held) {
		return statuses, err
	}
	paused, _, err := p.check(ctx, began.Add(-maxPauseAge))
	if err != nil {
		return nil, err
	}
	for i, status := range statuses {
		if paused && status == driver.Held {
			statuses[i] = driver.Paused
		}
	}
	return statuses, nil
}

func (p *pausable) Close(ctx context.Context) error {
	defer p.onClose()
	return p.Subscription.Close(ctx)
}
