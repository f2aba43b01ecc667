package group

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/concur"
)

// CommitFlag records that a group has committed. It is stored outside the group, to outlast its deletion.
type CommitFlag interface {
	IsSet(context.Context) (bool, error)
	Set(context.Context) error
}

// addAssigned starts a cursor at the committed offset of each assigned partition that has none.
func (m *Member) addAssigned(ctx context.Context, assigned []wire.Partition) error {
	m.mu.Lock()
	identity := m.identity
	added := slices.DeleteFunc(slices.Clone(assigned), func(p wire.Partition) bool { return m.cursors[p] != nil })
	m.mu.Unlock()
	commits, err := m.coordinator.Committed(ctx, added...)
	if err != nil {
		return err
	}
	if len(added) > 0 && len(commits) == 0 {
		if err := m.reportLostCommits(ctx); err != nil {
			return err
		}
	}
	progress := map[wire.Partition]Progress{}
	for p, commit := range commits {
		committed, err := ReadProgress(commit)
		if err != nil {
			return err
		}
		committed.takeOver()
		progress[p] = committed
	}
	fresh := slices.DeleteFunc(slices.Clone(added), func(p wire.Partition) bool { _, ok := commits[p]; return ok })
	if len(fresh) > 0 && m.config.Start != nil {
		starts, err := m.config.Start(ctx, fresh)
		if err != nil {
			return err
		}
		for p, offset := range starts {
			progress[p] = Progress{Offset: offset}
		}
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	for _, p := range added {
		if m.stable && m.identity == identity {
			m.addCursor(p, m.withPrevious(p, progress[p], slices.Contains(fresh, p)))
		}
	}
	return nil
}

// withPrevious adds what the member settled when it last had a partition, which is more
// than was committed if it lost its place or the broker lost the commits. It needs mu.
func (m *Member) withPrevious(p wire.Partition, progress Progress, fresh bool) Progress {
	if m.previous[p] == nil {
		return progress
	}
	previous := m.previous[p].snapshot()
	if fresh && len(previous.history) > 0 {
		return previous
	}
	progress.merge(previous)
	return progress
}

// reportLostCommits logs an error if the group has had commits, and now has none at all.
func (m *Member) reportLostCommits(ctx context.Context) error {
	// The commit flag is read first, since a new group's other members may commit and set it meanwhile.
	set, err := m.config.CommitFlag.IsSet(ctx)
	if errors.Is(err, driver.ErrRefused) {
		return nil // setCommitFlag warns of it
	}
	if err != nil || !set {
		return err
	}
	topics, err := m.config.Topics(ctx)
	if err != nil {
		return err
	}
	commits, err := m.coordinator.Committed(ctx, wire.Partitions(topics...)...)
	if err == nil && len(commits) == 0 {
		m.config.Logger.Error("a Kafka consumer group has lost its offsets: if the group was deleted, the handled messages that its topics "+
			"still hold come again; if the topics were deleted, their unhandled messages are lost", "kafka_group", m.config.Group)
	}
	return err
}

func (m *Member) commitFlagLoop(ctx context.Context) {
	for !m.flagged.Load() && concur.Sleep(ctx, time.Second) {
		m.setCommitFlag(ctx)
	}
}

// setCommitFlag tries to set the commit flag, if the member has committed and has yet to set it.
func (m *Member) setCommitFlag(ctx context.Context) {
	if m.flagged.Load() || !m.committed.Load() {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, wire.RequestTimeout)
	defer cancel()
	err := m.config.CommitFlag.Set(ctx)
	refused := errors.Is(err, driver.ErrRefused)
	if refused {
		m.config.Logger.Warn("the deletion of a Kafka consumer group would go unnoticed", "kafka_group", m.config.Group, "error", err)
	}
	m.flagged.Store(err == nil || refused)
}
