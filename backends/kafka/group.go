package kafka

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
	"github.com/anydelay/anydelay/internal/logengine"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
)

// topicGroup is a [logengine.Group]. It has a record in the groups topic, a Kafka consumer group, and a dead-letter topic.
type topicGroup struct {
	groupRecord
	transport *transport
}

func (t *transport) Groups(ctx context.Context, topic string) (map[string]logengine.Group, error) {
	list, err := t.readGroups(ctx, topic)
	if err != nil {
		return nil, err
	}
	groups := map[string]logengine.Group{}
	for _, g := range list.groups {
		groups[g.name] = &topicGroup{g, t}
	}
	return groups, nil
}

func (t *transport) AddGroup(ctx context.Context, topic, name string, since time.Time) error {
	if err := t.ensureTopic(ctx, topic); err != nil {
		return err
	}
	list, err := t.readGroups(ctx, topic)
	if _, found := list.find(name); found || err != nil {
		return err
	}
	g := groupRecord{topic: topic, name: name, incarnation: rand.Text()[:10], after: since.UnixMilli() - 1}
	if len(list.groups) == 0 {
		g.after = list.keptAfter
	}
	return t.writeGroups(ctx, g.message())
}

func (g *topicGroup) ID() string { return string(g.key()) }

// Declare commits no offsets: the group's first consumer seeks to the time in its record.
func (g *topicGroup) Declare(ctx context.Context) error { return g.transport.ensureTopic(ctx, g.topic) }

func (g *topicGroup) Address() string { return g.address() }

func (g *topicGroup) Send(ctx context.Context, records []envelope.Record) ([]logengine.Write, error) {
	return g.transport.sendRecords(ctx, records, wire.AllReplicas), nil
}

func (g *topicGroup) Delete(ctx context.Context) error {
	t := g.transport
	list, err := t.readGroups(ctx, g.topic)
	if err != nil {
		return err
	}
	if err := t.deleteStorage(ctx, g.groupRecord); err != nil {
		return err
	}
	messages := []wire.Message{
		groupRecord{topic: g.topic, after: time.Now().UnixMilli()}.message(),
		{Key: commitFlag{t, t.names.consumers(g.groupRecord)}.key()},
		{Key: []byte(pauseKeyPrefix + g.ID())},
		{Key: g.key()},
	}
	for _, duplicate := range list.duplicates {
		if duplicate.name == g.name {
			messages = append(messages, wire.Message{Key: duplicate.key()})
		}
	}
	return t.writeGroups(ctx, messages...)
}

// deleteStorage deletes a group's offsets and dead letters.
func (t *transport) deleteStorage(ctx context.Context, g groupRecord) error {
	err := t.cluster.Coordinator(t.names.consumers(g)).Delete(ctx)
	if errors.Is(err, kafka.NonEmptyGroup) {
		return fmt.Errorf("the group still has consumers; stop them first: %w", err)
	}
	if err != nil {
		return err
	}
	if _, err := t.cluster.Topic(ctx, t.names.dead(g)); errors.Is(err, wire.ErrNoTopic) {
		return nil // some clusters let nobody delete topics
	}
	return t.cluster.DeleteTopics(ctx, t.names.dead(g))
}
