package logengine

import (
	"context"
	"time"

	"github.com/anydelay/anydelay/internal/shared/concur"
)

// clockMargin is how far the clocks of a purge's caller and of a publisher may disagree.
const clockMargin = time.Second

// Purge implements [driver.Purger]. It stores a cutoff, which withdraws every record with an earlier stamp.
// That alone keeps the promise, and the deletions that follow are for counts and disks.
func (b *Backend) Purge(ctx context.Context, topic string) error {
	cutoff := time.Now().Add(clockMargin)
	if err := b.pauses.SetCutoff(ctx, topic, cutoff); err != nil {
		return err
	}
	seenByAll := time.Now().Add(maxPauseAge)
	groups, err := b.transport.Groups(ctx, topic)
	if err != nil {
		return err
	}
	for name, g := range groups {
		if _, err := b.countLetters(ctx, topic, name, g, tryToPrune); err != nil {
			return err
		}
	}
	if !concur.Sleep(ctx, max(time.Until(cutoff.Add(clockMargin)), time.Until(seenByAll))) {
		return context.Cause(ctx)
	}
	return b.transport.DropDue(ctx, topic)
}
