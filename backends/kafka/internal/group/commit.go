package group

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/concur"
)

// commitInterval is the least time between commits, and so about how much a crash repeats.
const commitInterval = 100 * time.Millisecond

func (m *Member) commitLoop(ctx context.Context) {
	for pause := time.Duration(0); concur.Sleep(ctx, pause); {
		select {
		case <-m.wakeCommitter:
		case <-ctx.Done():
			return
		}
		pause = commitInterval
		if err := m.commit(ctx); err != nil {
			m.report(ctx, err)
			pause = retryPause
		}
	}
}

// commitWithRetries keeps trying for as long as the partitions can still be the member's.
func (m *Member) commitWithRetries(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, sessionTimeout)
	defer cancel()
	for {
		err := m.commit(ctx)
		if err == nil {
			return nil
		}
		if errors.Is(err, driver.ErrRefused) || !concur.Sleep(ctx, commitInterval) {
			return fmt.Errorf("commit before handing over partitions: %w", err)
		}
	}
}

// commitSuspended hands over the cursors that were dropped in an outage, before the member joins again. A coordinator
// that was itself away still has their generation, and takes the commit. One that has given them to others refuses it.
func (m *Member) commitSuspended(ctx context.Context) error {
	m.mu.Lock()
	cursors := m.suspended
	m.mu.Unlock()
	if len(cursors) == 0 {
		return nil
	}
	revoke(ctx, cursors)
	if err := m.commit(ctx); !isRebalance(err) && !errors.Is(err, driver.ErrRefused) {
		return err
	}
	return nil
}

// commit stores the progress that has changed. One runs at a time, so that an older commit never overwrites a newer one.
func (m *Member) commit(ctx context.Context) error {
	return m.committing.Do(ctx, func() error {
		commits := map[wire.Partition]wire.Commit{}
		var changed []*Cursor
		m.mu.Lock()
		identity := m.identity
		for _, c := range slices.AppendSeq(slices.Clone(m.suspended), maps.Values(m.cursors)) {
			p := c.progress
			p.mu.Lock()
			if p.dirty && !c.topicUnknown {
				commits[c.Partition], _ = p.commit()
				p.dirty, changed = false, append(changed, c)
			}
			p.mu.Unlock()
		}
		m.mu.Unlock()
		if len(changed) == 0 {
			return nil
		}

		err := m.coordinator.Commit(ctx, identity, commits)
		if err != nil {
			for _, c := range changed {
				c.update(func(*Progress) {})
			}
			return err
		}
		m.committed.Store(true)
		m.startFetching(changed)
		return nil
	})
}
