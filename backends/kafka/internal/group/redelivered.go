package group

// Kafka does not say which records a dead member held. So a member that tracks use commits that a partition
// is in use before it fetches from it, and that it is no longer so when it hands it over with nothing held.
// One that is assigned a partition in use takes all that the last owner may have read for redelivered.
// Commits carry the end of those offsets from owner to owner, until they are all settled.

import (
	"context"

	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
)

// maxUncommittedRead is more records than a member reads from a partition between two commits.
const maxUncommittedRead = 1 << 16

// takeOver is for the progress that an earlier owner committed.
func (p *Progress) takeOver() {
	if p.inUse {
		p.redeliveredBelow = max(p.redeliveredBelow, p.end()+maxUncommittedRead)
	}
}

// startFetching is for cursors that have just been committed.
func (m *Member) startFetching(cursors []*Cursor) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, c := range cursors {
		if c.awaitsCommit {
			c.awaitsCommit = false
			m.wakeFetcher.Raise()
		}
	}
}

// clampRedelivered spares the records that come after a takeover. It is part of
// a cursor's first fetch, so that a partition without a leader holds up no other.
func (m *Member) clampRedelivered(ctx context.Context, c *Cursor) error {
	if !c.clamped && c.RedeliveredBelow() > c.next {
		end, err := m.cluster.Offset(ctx, wire.End, c.Partition)
		if err != nil {
			return err
		}
		c.update(func(p *Progress) { p.redeliveredBelow = min(p.redeliveredBelow, end) })
	}
	c.clamped = true
	return nil
}

// RedeliveredBelow returns an offset below which a member that has died may have held records.
func (c *Cursor) RedeliveredBelow() int64 {
	c.progress.mu.Lock()
	defer c.progress.mu.Unlock()
	return c.progress.redeliveredBelow
}

// EndUse records that none of a revoked cursor's records is held. The handover commits that.
func (c *Cursor) EndUse() { c.update(func(p *Progress) { p.inUse = false }) }
