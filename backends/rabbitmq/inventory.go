package rabbitmq

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/index"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/relay"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/rollcall"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/topology"
	"github.com/anydelay/anydelay/internal/logengine"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
)

var _ logengine.Inventory = (*transport)(nil)

func (t *transport) DeclareTopic(ctx context.Context, topic string) error {
	_, err := t.ns.ConnectForTopic(ctx, topic)
	return err
}

func (t *transport) Topics(ctx context.Context) ([]string, error) {
	topics, err := t.readTopicList(ctx)
	if err != nil {
		return nil, err
	}
	return slices.Collect(maps.Keys(topics)), nil
}

func (t *transport) Exists(ctx context.Context, topic string) (bool, error) {
	conn, err := t.ns.Connect(ctx, t.ns.Client.Consuming)
	if err != nil {
		return false, err
	}
	if used, err := t.ns.HasKeptQueue(ctx, conn, topic); used || err != nil {
		return used, err
	}
	topics, err := t.readTopicList(ctx)
	_, listed := topics[topic]
	return listed, err
}

// Scan reads the index, which cannot tell an overdue record from a finished one. It leaves both out, and Sweep finds the former.
func (t *transport) Scan(ctx context.Context, topics []string, visit logengine.RecordVisitor) error {
	if len(topics) == 0 {
		return nil
	}
	var page []envelope.Record
	size, keys := 0, relay.NewKeyChecker(t.readGroupList)
	err := index.Scan(ctx, t.ns, topics, time.Now(), func(key string, records []envelope.Record) error {
		if live, err := keys.IsLive(ctx, key); !live {
			return err
		}
		for _, r := range records {
			if relay.IsFullPage(len(page), size) {
				if err := visit(ctx, page); err != nil {
					return err
				}
				page, size = make([]envelope.Record, 0, len(page)), 0
			}
			page, size = append(page, r), size+len(r.Payload)
		}
		return nil
	})
	if err != nil || len(page) == 0 {
		return err
	}
	return visit(ctx, page)
}

// Unlisted is how many more records the levels hold than the index. All topics
// share the levels, so it cannot tell whose they are if the first release has used several.
func (t *transport) Unlisted(ctx context.Context, topic string) (int64, error) {
	topics, err := t.readTopicList(ctx)
	if err != nil {
		return 0, err
	}
	if used, err := t.usedByFirstRelease(ctx, topics, topic); !used {
		return 0, err
	}
	unindexed, err := t.countUnindexed(ctx, topic)
	if err != nil || unindexed <= 0 {
		return unindexed, err
	}
	for other, used := range topics {
		if used && other != topic {
			t.ns.Logger.Warn("messages that the first release published cannot be listed, or told apart by topic", "messages_of_all_topics", unindexed)
			return topology.Unknown, nil
		}
	}
	return unindexed, nil
}

// countUnindexed reads the index last, so that what is published meanwhile does not add to the result.
func (t *transport) countUnindexed(ctx context.Context, topic string) (int64, error) {
	began := time.Now()
	stats, err := t.sender.Stats(ctx, topic, nil)
	if err != nil || stats.Ladder <= 0 {
		return stats.Ladder, err
	}
	unindexed := stats.Ladder
	err = index.Scan(ctx, t.ns, nil, began, func(_ string, records []envelope.Record) error {
		for i := range records {
			if records[i].At.After(began) {
				unindexed--
			}
		}
		return nil
	})
	return max(unindexed, 0), err
}

// Backlog cannot apply the filter, or tell how late the first record is: to look at
// a message is to have it redelivered, and before RabbitMQ 4.3 that looks like a crash.
func (t *transport) Backlog(ctx context.Context, topic string, g logengine.Group, _ logengine.RecordFilter) (b logengine.Backlog, err error) {
	if g == nil {
		b, err = t.keptBacklog(ctx, topic)
	} else {
		b, err = t.groupBacklog(ctx, g.(*group).Group)
	}
	if b.Due != 0 {
		b.Late = topology.Unknown
	}
	return b, err
}

func (t *transport) keptBacklog(ctx context.Context, topic string) (logengine.Backlog, error) {
	if taken, err := t.hasFirstGroup(ctx, topic); taken || err != nil {
		return logengine.Backlog{}, err
	}
	ready, readers, err := t.ns.CountReady(ctx, t.ns.Kept(topic))
	if readers > 0 { // a mover, or the consumer of a group that was just deleted
		return logengine.Backlog{Due: ready, Unfinished: topology.Unknown}, err
	}
	return logengine.Backlog{Due: ready, Unfinished: ready}, err
}

// hasFirstGroup reports whether what was kept on a topic is now a group's.
func (t *transport) hasFirstGroup(ctx context.Context, topic string) (bool, error) {
	groups, err := t.readGroupList(ctx, topic)
	for _, g := range groups {
		if g.First {
			return true, err
		}
	}
	return false, err
}

// groupBacklog counts the queues before and after the roll call, to miss no record that is delivered or handed back meanwhile.
func (t *transport) groupBacklog(ctx context.Context, g topology.Group) (logengine.Backlog, error) {
	queues := t.ns.DueQueues(g)
	readyBefore, readersBefore, err := t.ns.CountReady(ctx, queues...)
	if err != nil {
		return logengine.Backlog{}, err
	}
	report, complete, err := rollcall.Call(ctx, t.ns, g.RoutingKey())
	if err != nil {
		return logengine.Backlog{}, err
	}
	ready, readers, err := t.ns.CountReady(ctx, queues...)
	if err != nil {
		return logengine.Backlog{}, err
	}

	// The first release's consumers do not answer.
	silent := max(0, min(readersBefore, readers)-report.Readers)
	b := logengine.Backlog{Due: ready, Unfinished: max(readyBefore, ready) + report.Held, Consumers: report.Readers - report.Movers + silent}
	if !complete {
		b.Consumers = topology.Unknown
	}
	if silent > 0 || !complete && readers > 0 || readyBefore == topology.Unknown || ready == topology.Unknown {
		b.Unfinished = topology.Unknown
	}
	return b, nil
}
