package rabbitmq

import (
	"context"
	"maps"
	"slices"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/relay"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/topology"
	"github.com/anydelay/anydelay/internal/logengine"
)

var _ logengine.Drainer = (*transport)(nil)

// DropDue also deletes the dead letters, which Stats counts without reading them.
func (t *transport) DropDue(ctx context.Context, topic string) error {
	groups, err := t.readGroupList(ctx, topic)
	if err != nil {
		return err
	}
	return t.ns.PurgeTopic(ctx, topic, groups)
}

// StartRelay leaves the relaying to each Sweep. Publishers that saw a mover's relay would
// send bundles, which consumers of the first release cannot move once the mover has gone.
func (*transport) StartRelay(context.Context) error { return nil }

func (*transport) JoinFirst(ctx context.Context, g logengine.Group) (logengine.Receiver, error) {
	return g.(*group).join(ctx, true)
}

func (t *transport) Sweep(ctx context.Context, topics []string, everything bool, filter logengine.RecordFilter) (int64, error) {
	listed, err := t.readTopicList(ctx)
	if err != nil {
		return 0, err
	}
	sweep := relay.Sweep{Sender: t.sender, Keys: relay.NewKeyChecker(t.readGroupList), Filter: filter}
	sweep.MayBundle = func(topic string) bool {
		firstRelease, known := listed[topic]
		return known && !firstRelease
	}
	named := map[string]bool{}
	for _, topic := range topics {
		named[topic] = true
	}
	if everything {
		for topic := range listed {
			named[topic] = true
		}
	} else {
		sweep.Topics = named
	}
	for topic := range named {
		if taken, err := t.hasFirstGroup(ctx, topic); err != nil {
			return 0, err
		} else if !taken {
			sweep.Ungrouped = append(sweep.Ungrouped, topic)
		}
	}
	unseen, err := sweep.Run(ctx)
	if err != nil {
		return 0, err
	}

	// A topic that only the first release has used has a name now, so the next pass looks into its queue.
	for _, topic := range sweep.Found() {
		if _, known := listed[topic]; everything && !known && !named[topic] {
			if err := t.DeclareTopic(ctx, topic); err != nil {
				return 0, err
			}
			unseen = topology.AddCounts(unseen, 1)
		}
	}
	if hidden, err := t.pluginMayHide(ctx, listed, slices.Collect(maps.Keys(named))); hidden || err != nil {
		return topology.Unknown, err
	}
	return unseen, nil
}

// pluginMayHide reports whether the plugin, which cannot be swept, may hold records of the topics that the index lacks.
func (t *transport) pluginMayHide(ctx context.Context, listed topicList, topics []string) (bool, error) {
	conn, err := t.ns.Connect(ctx, t.ns.Client.Consuming)
	if err != nil {
		return false, err
	}
	if used, err := t.ns.UsedPlugin(ctx, conn); !used {
		return false, err
	}
	for _, topic := range topics {
		if used, err := t.usedByFirstRelease(ctx, listed, topic); err != nil {
			return false, err
		} else if used {
			t.log.Warn("the plugin may hold messages that the first release published, which cannot be moved; "+
				"once they have come due, delete the exchange delayed, and move with mode=ttl", "topic", topic)
			return true, nil
		}
	}
	return false, nil
}
