package group

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol/joingroup"
	"github.com/segmentio/kafka-go/protocol/syncgroup"

	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
	"github.com/anydelay/anydelay/internal/shared/concur"
)

const (
	// sessionTimeout is how long a dead member's partitions lie idle. Brokers allow no less than 6 s by default.
	sessionTimeout   = 8 * time.Second
	rebalanceTimeout = 20 * time.Second
	// metadataInterval is how long a new topic or partition can go unnoticed.
	metadataInterval = 5 * time.Second
)

// isRebalance reports whether an error says that the group is rebalancing, or has done so without the member.
func isRebalance(err error) bool {
	return errors.Is(err, kafka.RebalanceInProgress) || errors.Is(err, kafka.IllegalGeneration) || errors.Is(err, kafka.UnknownMemberId)
}

func (m *Member) joinLoop(ctx context.Context) {
	for ctx.Err() == nil {
		if err := m.serveGeneration(ctx); err != nil && !isRebalance(err) {
			m.report(ctx, err)
			concur.Sleep(ctx, 2*retryPause)
		}
	}
}

// serveGeneration joins, acts on the assignment, and returns when it is time to join again.
func (m *Member) serveGeneration(ctx context.Context) error {
	sizes, err := m.partitionCounts(ctx)
	if err != nil {
		return err
	}
	if err := m.commitSuspended(ctx); err != nil {
		return err
	}
	rank, comesOfAge := m.seniority()
	assigned, err := m.join(ctx, subscription{sizes: sizes, seniority: rank, mover: m.config.Mover})
	m.handleResult(err, alwaysCurrent)
	if err != nil {
		return err
	}
	addErr := m.addAssigned(ctx, assigned)
	if moved, err := m.handOver(ctx, assigned); moved || err != nil || addErr != nil {
		return errors.Join(addErr, err)
	}
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-m.wakeJoiner:
			return nil
		case <-comesOfAge:
			return nil
		case <-time.After(untilTick(metadataInterval, m.config.TopicsOffset)):
		}
		if now, err := m.partitionCounts(ctx); err != nil {
			m.report(ctx, err)
		} else if !maps.Equal(now, sizes) {
			return nil
		}
	}
}

// seniority also returns, for a junior, a channel that receives when it is one no longer.
func (m *Member) seniority() (seniority, <-chan time.Time) {
	if m.config.Takeover == nil {
		return seniority{}, nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	left := m.config.Takeover.SeniorAfter - time.Since(m.started)
	if left <= 0 {
		return seniority{started: m.started.UnixMilli()}, nil
	}
	return seniority{started: m.started.UnixMilli(), junior: true}, time.After(left)
}

// partitionCounts returns the number of partitions of each topic that the group reads.
func (m *Member) partitionCounts(ctx context.Context) (map[string]int, error) {
	topics, err := m.config.Topics(ctx)
	sizes := map[string]int{}
	for _, topic := range topics {
		sizes[topic.Name] = len(topic.Leaders)
	}
	return sizes, err
}

func (m *Member) join(ctx context.Context, s subscription) ([]wire.Partition, error) {
	m.mu.Lock()
	m.stable, m.suspended = false, nil
	member := m.identity.Member
	s.owned = slices.Collect(maps.Keys(m.cursors))
	select {
	case <-m.wakeJoiner:
	default:
	}
	m.mu.Unlock()

	metadata, err := s.encode()
	if err != nil {
		return nil, err
	}
	var suffix string
	if s.mover {
		suffix = moverSuffix
	}
	joined, err := m.coordinator.Join(ctx, suffix, &joingroup.Request{
		SessionTimeoutMS: int32(sessionTimeout.Milliseconds()), RebalanceTimeoutMS: int32(rebalanceTimeout.Milliseconds()),
		MemberID: member, ProtocolType: protocolType, Protocols: []joingroup.RequestProtocol{{Name: protocolName, Metadata: metadata}},
	})
	needsID := member == "" && errors.Is(err, kafka.MemberIDRequired)
	if err != nil && !needsID {
		return nil, err
	}
	identity := wire.Identity{Member: joined.MemberID, Generation: joined.GenerationID}
	m.mu.Lock()
	m.identity, m.lastContact = identity, time.Now()
	m.mu.Unlock()
	if needsID {
		return m.join(ctx, s)
	}

	assignments, err := assignAll(joined.Members)
	if err != nil {
		return nil, err
	}
	assignment, err := m.coordinator.Sync(ctx, identity, assignments)
	if err != nil {
		return nil, err
	}
	assigned, err := decodeAssignment(assignment)
	m.mu.Lock()
	m.stable = err == nil
	m.mu.Unlock()
	return assigned, err
}

// assignAll makes every member's assignment. Only the group's leader is given any members.
func assignAll(members []joingroup.ResponseMember) (assignments []syncgroup.RequestAssignment, err error) {
	subscriptions := map[string]subscription{}
	for _, member := range members {
		if subscriptions[member.MemberID], err = decodeSubscription(member.Metadata); err != nil {
			return nil, fmt.Errorf("read the subscription of member %s: %w", member.MemberID, err)
		}
	}
	assigned := assign(subscriptions)
	for member := range subscriptions {
		encoded, err := encodeAssignment(assigned[member])
		if err != nil {
			return nil, err
		}
		assignments = append(assignments, syncgroup.RequestAssignment{MemberID: member, Assignment: encoded})
	}
	return assignments, nil
}

func alwaysCurrent() bool { return true }

// handleResult acts on the result of a join or a heartbeat, unless current, which it calls under mu, says that it is outdated.
func (m *Member) handleResult(err error, current func() bool) {
	m.mu.Lock()
	silence := time.Since(m.lastContact)
	lostCursors := current() && m.updateMembership(err, silence)
	m.mu.Unlock()
	// The user's log handler may be slow, so it runs outside the lock.
	if lostCursors {
		m.config.Logger.Warn("lost the place in a Kafka consumer group, and will join again; recent messages may come again",
			"kafka_group", m.config.Group, "silence", silence.Round(time.Millisecond), "error", err)
	}
}

// updateMembership needs mu.
func (m *Member) updateMembership(err error, silence time.Duration) (lostCursors bool) {
	switch {
	case err == nil:
		m.lastContact = time.Now()
		return false
	case errors.Is(err, kafka.RebalanceInProgress):
		m.lastContact = time.Now()
	case isRebalance(err) || silence > sessionTimeout:
		// Other members may have the partitions by now.
		lostCursors = len(m.cursors) > 0
		for _, c := range m.cursors {
			if m.dropCursor(c); !isRebalance(err) {
				m.suspended = append(m.suspended, c)
			}
		}
		m.stable = false
		if errors.Is(err, kafka.UnknownMemberId) {
			m.identity, m.started = wire.Identity{}, time.Now()
		}
	default:
		return false
	}
	m.wakeJoiner.Raise()
	return lostCursors
}
