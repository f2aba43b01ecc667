package kafka

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/anydelay/anydelay/backends/kafka/internal/group"
	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
	"github.com/anydelay/anydelay/internal/logengine"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/shared/concur"
)

const (
	// maxClockSkew is how far behind a publisher's clock may be.
	maxClockSkew = time.Second
	// moverJoinTimeout outlasts a dead member's session, and two rebalances.
	moverJoinTimeout = 30 * time.Second
	// keptCheckInterval is how often a sweep of kept records looks for a first group.
	keptCheckInterval = 250 * time.Millisecond
	sweepCalls        = 4
)

var errHasGroup = errors.New("the topic has a group")

// DropDue deletes no record, which consumers would report as lost to retention. It moves the groups that have
// no members to the end of the ready topic, or else the time from which records are kept. Members drop their own.
func (t *transport) DropDue(ctx context.Context, topic string) error {
	ready, err := t.readyTopic(ctx, topic)
	if ready == nil {
		return err
	}
	list, err := t.readGroups(ctx, topic)
	if err != nil {
		return err
	}
	if after := time.Now().Add(-maxClockSkew).UnixMilli() - 1; len(list.groups) == 0 && after > list.keptAfter {
		return t.writeGroups(ctx, groupRecord{topic: topic, after: after}.message())
	}
	for _, g := range list.groups {
		if err := group.SkipToEnd(ctx, t.cluster, t.names.consumers(g), wire.Partitions(ready)); err != nil {
			return err
		}
	}
	return nil
}

// StartRelay does so even with relay=off, unless another relay runs. It creates no level.
func (t *transport) StartRelay(ctx context.Context) error {
	if t.config.NoRelay {
		if relays, err := group.CountMembers(ctx, t.cluster.Coordinator(t.names.relay())); err != nil || relays > 0 {
			return err
		}
	}
	levels, err := t.levelTopics(ctx)
	if len(levels) > 0 {
		t.startRelay()
	}
	return err
}

// JoinFirst returns once the consumers have handed over their partitions, so that a Receive which then waits has found no backlog.
func (t *transport) JoinFirst(ctx context.Context, g logengine.Group) (logengine.Receiver, error) {
	r := g.(*topicGroup).newReceiver(true)
	for began := time.Now(); !r.member.HasPartitions(); concur.Sleep(ctx, 20*time.Millisecond) {
		r.mu.Lock()
		err, lastErr := cmp.Or(r.refusal, ctx.Err()), r.lastErr
		r.mu.Unlock()
		if err == nil && time.Since(began) > moverJoinTimeout {
			err = cmp.Or(lastErr, errors.New("its consumer group gives the mover no partition, as when a first-release consumer leads it"))
		}
		if err != nil {
			leaving, cancel := context.WithTimeout(context.WithoutCancel(ctx), leaveTimeout)
			defer cancel()
			return nil, errors.Join(err, r.Close(leaving))
		}
	}
	return r, nil
}

// Sweep has only what is kept for a first group, since Scan sees all else. It deletes nothing.
func (t *transport) Sweep(ctx context.Context, topics []string, everything bool, filter logengine.RecordFilter) (unseen int64, err error) {
	lists, err := t.readTopics(ctx)
	if err != nil {
		return 0, err
	}
	named := setOf(topics)
	maps.DeleteFunc(lists, func(topic string, _ groupList) bool {
		return topic == logengine.CheckTopic || !everything && !named[topic]
	})

	calls, ctx := errgroup.WithContext(ctx)
	calls.SetLimit(sweepCalls)
	visit := func(_ context.Context, page []envelope.Record) error {
		if err := ctx.Err(); err != nil {
			return err
		}
		calls.Go(func() error {
			_, err := filter(ctx, page)
			return err
		})
		return nil
	}
	for topic, list := range lists {
		if len(list.groups) > 0 && !named[topic] {
			unseen = -1 // the caller does not know of its groups
		} else if len(list.groups) == 0 && err == nil {
			err = t.readKept(ctx, list.kept(topic), visit)
		}
	}
	return unseen, cmp.Or(calls.Wait(), err)
}

// readKept ends early if the topic gets a group, whose consumers would be given the same records.
func (t *transport) readKept(ctx context.Context, kept groupRecord, visit logengine.RecordVisitor) error {
	var checked time.Time
	return wire.Ignore(t.readBacklog(ctx, kept, func(ctx context.Context, page []envelope.Record) error {
		if time.Since(checked) > keptCheckInterval {
			checked = time.Now()
			if list, err := t.readGroups(ctx, kept.topic); err != nil || len(list.groups) > 0 {
				return cmp.Or(err, errHasGroup)
			}
		}
		return visit(ctx, page)
	}), errHasGroup)
}
