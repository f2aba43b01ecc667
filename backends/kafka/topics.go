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
	"github.com/anydelay/anydelay/internal/logengine/ladder"
	"github.com/anydelay/anydelay/internal/logengine/marks"
)

const (
	// maxMessageBytes is Kafka's default, and minMessageBytes what the largest message needs.
	maxMessageBytes = 1<<20 + 12
	minMessageBytes = 600_000
)

// topicSpec is the settings that a Kafka topic must have.
type topicSpec struct {
	name       string
	partitions int
	// fixed topics are addressed by partition, so fewer will not do.
	fixed bool
	// retention is 0 for a topic that is compacted instead.
	retention time.Duration
	// shortLived topics have a retention of hours, whatever keep is.
	shortLived bool
}

func (t *transport) levelSpec(level ladder.Level) topicSpec {
	return topicSpec{name: t.names.level(level), partitions: t.config.Partitions, retention: time.Duration(level) + t.config.Keep}
}

func (t *transport) readySpec(topic string) topicSpec {
	return topicSpec{name: t.names.ready(topic), partitions: t.config.Partitions, retention: t.config.Keep}
}

func (t *transport) marksSpec(tier int) topicSpec {
	return topicSpec{name: t.names.marks(tier), partitions: markPartitions, fixed: true, retention: marks.Retention(tier, t.config.Keep)}
}

func (t *transport) deadSpec(g groupRecord) topicSpec {
	return topicSpec{name: t.names.dead(g), partitions: 1}
}

func (t *transport) groupsSpec() topicSpec { return topicSpec{name: t.names.groups(), partitions: 1} }

func (t *transport) damagedSpec() topicSpec {
	return topicSpec{name: t.names.damaged(), partitions: 1, retention: t.config.Keep}
}

// sharedSpecs are the Kafka topics that every namespace has.
func (t *transport) sharedSpecs() []topicSpec {
	specs := []topicSpec{t.groupsSpec(), t.damagedSpec()}
	for tier := range marks.Tiers {
		specs = append(specs, t.marksSpec(tier))
	}
	for _, level := range t.levels {
		specs = append(specs, t.levelSpec(level))
	}
	return specs
}

// ensureTopic creates all the Kafka topics that publishing on a topic needs.
func (t *transport) ensureTopic(ctx context.Context, topic string) error {
	return t.ensureNamespace(ctx, t.readySpec(topic))
}

// ensureNamespace creates all shared topics at first use, so that no relay has to notice a new level later.
// It ensures further topics along with them, so that one error names all that are missing.
func (t *transport) ensureNamespace(ctx context.Context, further ...topicSpec) error {
	if t.namespaceExists.Load() {
		return t.ensure(ctx, further...)
	}
	return t.creatingNamespace.Do(ctx, func() error {
		err := t.ensure(ctx, append(t.sharedSpecs(), further...)...)
		if err == nil {
			t.namespaceExists.Store(true)
		}
		return err
	})
}

// ensure creates the topics that do not exist, and checks those that it has not checked.
func (t *transport) ensure(ctx context.Context, specs ...topicSpec) error {
	specs = slices.DeleteFunc(slices.Clone(specs), func(s topicSpec) bool {
		_, done := t.checked.Load(s.name)
		return done
	})
	if len(specs) == 0 {
		return nil
	}
	if err := t.create(ctx, specs...); err != nil {
		return err
	}
	return t.checkExisting(ctx, specs)
}

// lookUp returns the topics' metadata. A missing topic is no error, and one error names all that are denied.
func (t *transport) lookUp(ctx context.Context, specs []topicSpec) (map[string]*wire.Topic, error) {
	names := make([]string, len(specs))
	for i, spec := range specs {
		names[i] = spec.name
	}
	topics, err := t.cluster.Topics(ctx, names...)
	if err != nil {
		return nil, err
	}
	var denied []string
	for _, name := range names {
		switch cause := topics[name].Err; {
		case errors.Is(cause, kafka.TopicAuthorizationFailed):
			denied = append(denied, name)
		case !errors.Is(cause, wire.ErrNoTopic):
			err = cmp.Or(err, cause)
		}
	}
	if len(denied) > 0 {
		err = topics[denied[0]].Err
	}
	if len(denied) > 1 {
		err = fmt.Errorf("%w; and likewise on %s", err, strings.Join(denied[1:], ", "))
	}
	return topics, err
}

func (s topicSpec) cleanupPolicy() string {
	if s.retention == 0 {
		return "compact"
	}
	return "delete"
}

func millis(d time.Duration) string { return strconv.FormatInt(d.Milliseconds(), 10) }

// checkExisting refuses settings that are sure to lose messages, and warns of those that may.
func (t *transport) checkExisting(ctx context.Context, specs []topicSpec) error {
	topics, err := t.lookUp(ctx, specs)
	if err != nil {
		return err
	}
	maps.DeleteFunc(topics, func(_ string, topic *wire.Topic) bool { return topic.Err != nil })
	if len(topics) == 0 {
		return nil
	}
	settings, err := t.cluster.Settings(ctx, slices.Sorted(maps.Keys(topics)),
		"cleanup.policy", "retention.ms", "retention.bytes", "max.message.bytes", "min.insync.replicas", "unclean.leader.election.enable")
	if errors.Is(err, driver.ErrRefused) || errors.Is(err, kafka.InvalidRequest) || errors.Is(err, kafka.UnsupportedVersion) {
		t.cluster.LogOnce.Warn("the topics' retention cannot be checked", "error", err)
	} else if err != nil {
		return err
	}
	var misconfigured []error
	for _, spec := range specs {
		topic, values := topics[spec.name], settings[spec.name]
		if topic == nil {
			continue
		}
		if err := spec.check(topic, values); err != nil {
			misconfigured = append(misconfigured, fmt.Errorf("the Kafka topic %s %w", spec.name, err))
			continue
		}
		if risk := t.riskOf(spec, topic, values); risk != "" {
			t.cluster.LogOnce.Warn("a topic's settings can lose messages: "+risk, "topic", spec.name)
		}
		t.checked.Store(spec.name, true)
	}
	if len(misconfigured) > 0 {
		return fmt.Errorf("%w: %w", driver.ErrRefused, errors.Join(misconfigured...))
	}
	return nil
}

// check returns an error that says how to fix the topic. It skips settings that are not among the values.
func (s topicSpec) check(topic *wire.Topic, values map[string]string) error {
	below := func(name string, least int64) bool {
		value, err := strconv.ParseInt(values[name], 10, 64)
		return err == nil && 0 <= value && value < least
	}
	alter := func(name, value, why string) error {
		return fmt.Errorf("has %s=%s, %s; run kafka-configs.sh --alter --topic %s --add-config %[1]s=%[5]s", name, values[name], why, s.name, value)
	}
	switch policy := values["cleanup.policy"]; {
	case s.fixed && len(topic.Leaders) < s.partitions:
		return fmt.Errorf("has too few partitions; run kafka-topics.sh --alter --topic %s --partitions %d", s.name, s.partitions)
	case policy != "" && policy != s.cleanupPolicy():
		return alter("cleanup.policy", s.cleanupPolicy(), "which drops records that are still needed")
	case s.shortLived && below("retention.ms", s.retention.Milliseconds()):
		return alter("retention.ms", millis(s.retention), "which is too short")
	case below("retention.ms", s.retention.Milliseconds()):
		return fmt.Errorf("%w, or lower the keep parameter", alter("retention.ms", millis(s.retention), "which is too short"))
	case below("max.message.bytes", minMessageBytes):
		return alter("max.message.bytes", strconv.Itoa(maxMessageBytes), "which is less than a message can need")
	}
	return nil
}

// riskOf returns advice if a topic's settings can lose messages, or else "".
func (t *transport) riskOf(spec topicSpec, topic *wire.Topic, values map[string]string) string {
	switch limit := values["retention.bytes"]; {
	case spec.retention > 0 && limit != "" && limit != "-1":
		return "set retention.bytes to -1"
	case topic.Replicas < min(defaultReplicas, t.cluster.Brokers()):
		return "give it 3 replicas"
	case topic.Replicas >= defaultReplicas && values["min.insync.replicas"] == "1":
		return "set min.insync.replicas to 2"
	case values["unclean.leader.election.enable"] == "true":
		return "set unclean.leader.election.enable to false"
	}
	return ""
}
