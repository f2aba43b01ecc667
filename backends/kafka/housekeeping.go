package kafka

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/concur"
)

// Describe gives no version, since Kafka does not tell its clients.
func (t *transport) Describe(ctx context.Context) (driver.Description, error) {
	d := driver.Description{Product: "Kafka"}
	if err := t.ensureNamespace(ctx); err != nil {
		return d, err
	}
	topic, err := t.cluster.Topic(ctx, t.names.level(t.levels[0]))
	if err != nil {
		return d, err
	}
	d.Durability = []driver.Setting{
		{Name: "acks", Value: string(t.config.Acks)},
		{Name: "replicas", Value: strconv.Itoa(topic.Replicas)},
		{Name: "partitions", Value: strconv.Itoa(len(topic.Leaders))},
	}
	wanted := []string{"min.insync.replicas", "flush.messages"}
	settings, err := t.cluster.Settings(ctx, []string{topic.Name}, wanted...)
	if errors.Is(err, driver.ErrRefused) {
		return d, nil
	}
	for _, name := range wanted {
		d.Durability = append(d.Durability, driver.Setting{Name: name, Value: settings[topic.Name][name]})
	}
	return d, err
}

// Ping asks a broker for one topic's metadata.
func (t *transport) Ping(ctx context.Context) error {
	_, err := t.cluster.RefreshTopic(ctx, t.names.groups())
	return wire.Ignore(err, wire.ErrNoTopic)
}

func (t *transport) RemoveNamespace(ctx context.Context, used driver.Usage) error {
	t.stopRelay()
	var errs []error
	topics := map[string]bool{}
	for _, topic := range used.Topics {
		list, err := t.readGroups(ctx, topic)
		errs, topics[t.names.ready(topic)] = append(errs, err), true
		for _, g := range list.groups {
			errs = append(errs, t.deleteStorage(ctx, g))
		}
	}
	levels, err := t.levelTopics(ctx)
	for _, level := range levels {
		topics[level.Name] = true
	}
	for _, spec := range append(t.sharedSpecs(), t.controlSpecs()...) {
		topics[spec.name] = true
	}
	return errors.Join(append(errs, err,
		t.deleteRelayGroup(ctx), t.cluster.Coordinator(t.names.beats()).Delete(ctx),
		t.cluster.DeleteTopics(ctx, slices.Collect(maps.Keys(topics))...))...)
}

// deleteRelayGroup outwaits the session of a relay that ended without leaving.
func (t *transport) deleteRelayGroup(ctx context.Context) error {
	const timeout, pause = 10 * time.Second, 250 * time.Millisecond
	for began := time.Now(); ; {
		err := t.cluster.Coordinator(t.names.relay()).Delete(ctx)
		if !errors.Is(err, kafka.NonEmptyGroup) || time.Since(began) > timeout || !concur.Sleep(ctx, pause) {
			return err
		}
	}
}
