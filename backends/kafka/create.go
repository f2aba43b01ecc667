package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
	"github.com/anydelay/anydelay/delay/driver"
)

// omissions are the settings to leave out of a new topic, one try after another. Managed services forbid
// some settings, and each reports that differently. No try leaves out cleanup.policy or retention.ms.
var omissions = [][]string{
	nil,
	{"segment.ms"},
	{"min.insync.replicas"},
	{"min.insync.replicas", "segment.ms"},
	{"max.message.bytes", "message.timestamp.type", "min.insync.replicas", "retention.bytes", "segment.ms"},
}

// create creates the topics that do not exist.
func (t *transport) create(ctx context.Context, specs ...topicSpec) error {
	topics, err := t.lookUp(ctx, specs)
	if err != nil {
		return err
	}
	missing := slices.DeleteFunc(slices.Clone(specs), func(spec topicSpec) bool { return topics[spec.name].Err == nil })
	var cause error
	var reduced []topicSpec // created without some settings
	for _, omitted := range omissions {
		if len(missing) == 0 || cause != nil && !mayBeRefusedSetting(cause) {
			break
		}
		refused, err := t.createWithout(ctx, missing, omitted)
		if err != nil {
			cause = err
			break
		}
		var left []topicSpec
		for _, spec := range missing {
			if refused[spec.name] != nil {
				left = append(left, spec)
			} else if omitted != nil {
				reduced = append(reduced, spec)
				t.cluster.LogOnce.Warn("Kafka refused a new topic's settings, so its own defaults hold for "+strings.Join(omitted, ","), "topic", spec.name, "error", cause)
			}
		}
		if missing = left; len(missing) > 0 {
			cause = refused[missing[0].name]
		}
	}
	if len(missing) > 0 {
		return t.explainMissing(cause, missing)
	}
	return t.checkExisting(ctx, reduced)
}

// recreate creates a topic that has turned out to be missing.
func (t *transport) recreate(ctx context.Context, spec topicSpec) error {
	if err := t.create(ctx, spec); err != nil {
		return err
	}
	t.logger.Error("a Kafka topic had been deleted, and what it held is lost; it has been created again", "topic", spec.name)
	return nil
}

func mayBeRefusedSetting(err error) bool {
	return errors.Is(err, kafka.PolicyViolation) || errors.Is(err, kafka.InvalidConfiguration) || errors.Is(err, kafka.InvalidRequest)
}

func (t *transport) createWithout(ctx context.Context, specs []topicSpec, omitted []string) (refused map[string]error, err error) {
	topics := make([]wire.NewTopic, len(specs))
	for i, spec := range specs {
		topics[i] = t.newTopic(spec)
		maps.DeleteFunc(topics[i].Settings, func(name, _ string) bool { return slices.Contains(omitted, name) })
	}
	return t.cluster.CreateTopics(ctx, topics...)
}

// explainMissing adds to a refusal what an operator needs to create all the topics by hand.
func (t *transport) explainMissing(cause error, missing []topicSpec) error {
	switch {
	case errors.Is(cause, kafka.InvalidReplicationFactor):
		return fmt.Errorf("%w; lower the replicas parameter, or start more brokers", cause)
	case errors.Is(cause, kafka.InvalidRequest):
		cause = fmt.Errorf("%w: %w", driver.ErrRefused, cause)
	case !errors.Is(cause, driver.ErrRefused):
		return cause
	}
	if len(missing) == 1 {
		return fmt.Errorf("%w; or create it yourself, with kafka-topics.sh --create %v", cause, t.newTopic(missing[0]))
	}
	var lines []byte
	partitions := 0
	for _, spec := range missing {
		lines, partitions = fmt.Appendf(lines, "\n  %v", t.newTopic(spec)), partitions+spec.partitions
	}
	return fmt.Errorf("%w; or create it yourself. In all, %d topics with %d partitions are missing; run kafka-topics.sh --create with each line:%s",
		cause, len(missing), partitions, lines)
}

// warnIfDeadTopicDenied tells a user who may not create topics of a group's dead-letter topic before it is
// needed. Its name cannot be known before the group exists. Other errors are left to the first dead letter.
func (t *transport) warnIfDeadTopicDenied(ctx context.Context, g groupRecord) {
	spec := t.deadSpec(g)
	_, err := t.cluster.Topic(ctx, spec.name)
	if errors.Is(err, wire.ErrNoTopic) {
		err = t.cluster.ValidateTopic(ctx, t.newTopic(spec))
	}
	if errors.Is(err, kafka.TopicAuthorizationFailed) {
		t.cluster.LogOnce.Warn("the group's first dead letter will need Kafka topic "+spec.name, "error", t.explainMissing(err, []topicSpec{spec}))
	}
}

// newTopic spells out every setting that a broker's own defaults could get wrong.
func (t *transport) newTopic(spec topicSpec) wire.NewTopic {
	replicas := cmp.Or(t.config.Replicas, min(defaultReplicas, t.cluster.Brokers()))
	settings := map[string]string{
		"cleanup.policy":         spec.cleanupPolicy(),
		"max.message.bytes":      strconv.Itoa(maxMessageBytes),
		"message.timestamp.type": "CreateTime",
		"min.insync.replicas":    strconv.Itoa(min(2, (replicas+1)/2)),
	}
	if spec.retention > 0 {
		settings["retention.ms"], settings["retention.bytes"] = millis(spec.retention), "-1"
	}
	if spec.retention == 0 || spec.shortLived { // only closed segments are compacted or deleted
		settings["segment.ms"] = millis(time.Hour)
	}
	return wire.NewTopic{Name: spec.name, Partitions: spec.partitions, Replicas: replicas, Settings: settings}
}
