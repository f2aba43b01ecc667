package kafka

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/anydelay/anydelay/backends/kafka/internal/group"
	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
	"github.com/anydelay/anydelay/internal/logengine"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/logengine/ladder"
)

func (t *transport) DeclareTopic(ctx context.Context, topic string) error {
	return t.ensureTopic(ctx, topic)
}

// Topics names those that have a ready topic, as each has from its first use, or a group.
func (t *transport) Topics(ctx context.Context) ([]string, error) {
	lists, err := t.readTopics(ctx)
	return slices.Collect(maps.Keys(lists)), err
}

// readTopics returns the groups of each of [transport.Topics].
func (t *transport) readTopics(ctx context.Context) (map[string]groupList, error) {
	all, err := t.cluster.AllTopics(ctx)
	if err != nil {
		return nil, err
	}
	records, err := t.scanGroups(ctx, "")
	if err != nil {
		return nil, err
	}
	delete(records, "") // the keys that begin with a slash
	lists := map[string]groupList{}
	for name := range all {
		if topic, ok := t.names.topicOf(name); ok {
			lists[topic] = groupList{}
		}
	}
	for topic := range records {
		list, err := t.listGroups(topic, records[topic])
		if err != nil {
			return nil, err
		}
		if _, hasReady := lists[topic]; hasReady || len(list.groups) > 0 {
			lists[topic] = list
		}
	}
	return lists, nil
}

func (t *transport) Exists(ctx context.Context, topic string) (bool, error) {
	if ready, err := t.readyTopic(ctx, topic); err != nil || ready != nil {
		return ready != nil, err
	}
	list, err := t.readGroups(ctx, topic)
	return len(list.groups) > 0, err
}

// readyTopic returns nil if there is none. It bypasses the cache, which could lack a new partition.
func (t *transport) readyTopic(ctx context.Context, topic string) (*wire.Topic, error) {
	ready, err := t.cluster.RefreshTopic(ctx, t.names.ready(topic))
	if err != nil {
		return nil, wire.Ignore(err, wire.ErrNoTopic)
	}
	return ready, nil
}

// Unlisted is 0, since Scan reads the levels themselves.
func (t *transport) Unlisted(context.Context, string) (int64, error) { return 0, nil }

// Scan reads all commits before it asks for any partition's end. A record is committed only once its next
// copy is stored, so whichever way it hops, the first of its copies that was not committed lies before those ends.
func (t *transport) Scan(ctx context.Context, topics []string, visit logengine.RecordVisitor) error {
	began, named := time.Now(), setOf(topics)
	wanted := func(topic string) bool { return len(named) == 0 || named[topic] }
	relayed, err := t.cluster.Coordinator(t.names.relay()).AllCommitted(ctx)
	if err != nil {
		return err
	}
	var checkers []position
	if wanted(logengine.CheckTopic) {
		if checkers, err = t.checkerPositions(ctx); err != nil {
			return err
		}
	}

	levels, ready, err := t.levelAndReadyTopics(ctx, wanted)
	if err != nil {
		return err
	}
	extents, err := t.extents(ctx, position{commits: relayed, wanted: func(r *envelope.Record) bool { return wanted(r.Topic) }}, levels...)
	add := func(from position, topics ...*wire.Topic) {
		if err == nil {
			var more []extent
			more, err = t.extents(ctx, from, topics...)
			extents = append(extents, more...)
		}
	}
	if checks := ready[logengine.CheckTopic]; checks != nil {
		delete(ready, logengine.CheckTopic)
		for _, from := range checkers {
			add(from, checks)
		}
	}
	notYetDue := position{
		seekTime: began.Add(-ladder.MaxConsumerWait - seekMargin).UnixMilli(),
		wanted:   func(r *envelope.Record) bool { return r.At.After(began) },
	}
	if add(notYetDue, slices.Collect(maps.Values(ready))...); err != nil {
		return err
	}
	return t.readExtents(ctx, extents, visit)
}

func setOf(names []string) map[string]bool {
	set := make(map[string]bool, len(names))
	for _, name := range names {
		set[name] = true
	}
	return set
}

// checkerPositions returns that of each group of [logengine.CheckTopic], which has just one unless an operator has stepped in.
func (t *transport) checkerPositions(ctx context.Context) ([]position, error) {
	list, err := t.readGroups(ctx, logengine.CheckTopic)
	if err != nil {
		return nil, err
	}
	if len(list.groups) == 0 {
		list.groups = []groupRecord{list.kept(logengine.CheckTopic)}
	}
	positions := make([]position, len(list.groups))
	for i, g := range list.groups {
		if positions[i], err = t.positionOf(ctx, g); err != nil {
			return nil, err
		}
	}
	return positions, nil
}

// levelAndReadyTopics returns every level, and the ready topics of the wanted topics. Unlike levelTopics it fails if any is unavailable.
func (t *transport) levelAndReadyTopics(ctx context.Context, wanted func(topic string) bool) (levels []*wire.Topic, ready map[string]*wire.Topic, err error) {
	all, err := t.cluster.AllTopics(ctx)
	if err != nil {
		return nil, nil, err
	}
	names := slices.DeleteFunc(slices.Collect(maps.Keys(all)), func(name string) bool {
		_, isLevel := t.names.levelOf(name)
		topic, isReady := t.names.topicOf(name)
		return !isLevel && (!isReady || !wanted(topic))
	})
	found, err := t.cluster.Topics(ctx, names...) // caches them all in one request
	ready = map[string]*wire.Topic{}
	for name, metadata := range found {
		switch topic, isReady := t.names.topicOf(name); {
		case errors.Is(metadata.Err, wire.ErrNoTopic):
		case metadata.Err != nil:
			return nil, nil, metadata.Err
		case isReady:
			ready[topic] = metadata
		default:
			levels = append(levels, metadata)
		}
	}
	return levels, ready, err
}

// Backlog counts what consumers hold as due too, since commits do not show that.
func (t *transport) Backlog(ctx context.Context, topic string, g logengine.Group, filter logengine.RecordFilter) (backlog logengine.Backlog, err error) {
	var owner groupRecord
	if g != nil {
		owner = g.(*topicGroup).groupRecord
		if backlog.Consumers, err = group.CountMembers(ctx, t.cluster.Coordinator(t.names.consumers(owner))); err != nil {
			return backlog, err
		}
	} else {
		list, err := t.readGroups(ctx, topic)
		if err != nil || len(list.groups) > 0 {
			return backlog, err
		}
		owner = list.kept(topic)
	}

	now := time.Now()
	var times []time.Time // of a page, which the filter may change
	err = t.readBacklog(ctx, owner, func(ctx context.Context, page []envelope.Record) error {
		times = times[:0]
		for i := range page {
			times = append(times, page[i].At)
		}
		keep, err := filter(ctx, page)
		if err != nil {
			return err
		}
		for i, at := range times {
			if !keep[i] {
				continue
			}
			if backlog.Unfinished++; !at.After(now) {
				backlog.Due, backlog.Late = backlog.Due+1, max(backlog.Late, now.Sub(at))
			}
		}
		return nil
	})
	return backlog, err
}

// readBacklog visits a group's unsettled records in its ready topic. It takes [groupList.kept] too.
func (t *transport) readBacklog(ctx context.Context, g groupRecord, visit logengine.RecordVisitor) error {
	from, err := t.positionOf(ctx, g)
	if err != nil {
		return err
	}
	ready, err := t.readyTopic(ctx, g.topic)
	if ready == nil {
		return err
	}
	extents, err := t.extents(ctx, from, ready)
	if err != nil {
		return err
	}
	return t.readExtents(ctx, extents, visit)
}
