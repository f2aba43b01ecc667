package topology

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/amqpconn"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/shared/limits"
)

const (
	// topicLabelPrefix begins with a colon, as no topic's name does, so readers of the groups pass over these records.
	topicLabelPrefix = ":topic:"

	topicRecordVersion = 1
)

// TopicRecord names a topic in the stream of groups. Of several for one topic, the first counts.
type TopicRecord struct {
	Version int `json:"version"`
	// FirstRelease says that the topic was in use before it was listed, so the index may lack its messages.
	FirstRelease bool `json:"first_release,omitempty"`
}

// DecodeTopicRecord returns no topic for a record of another kind. An error wraps [envelope.ErrDamaged] or [envelope.ErrNewer].
func DecodeTopicRecord(label string, data []byte) (topic string, record TopicRecord, err error) {
	topic, ok := strings.CutPrefix(label, topicLabelPrefix)
	if !ok {
		return "", TopicRecord{}, nil
	}
	switch err := json.Unmarshal(data, &record); {
	case record.Version > topicRecordVersion:
		return "", TopicRecord{}, fmt.Errorf("a record of the topics has version %d: %w", record.Version, envelope.ErrNewer)
	case err != nil || record.Version != topicRecordVersion || limits.CheckName("topic", topic) != nil:
		return "", TopicRecord{}, envelope.ErrDamaged
	}
	return topic, record, nil
}

// HasKeptQueue reports whether any release has published or consumed on a topic.
func (ns *Namespace) HasKeptQueue(ctx context.Context, conn *amqpconn.Conn, topic string) (bool, error) {
	return conn.HasExchange(ctx, ns.kept(topic))
}

// ListTopic records a topic, unless its flag says that a client has. It must come before
// the topic's first queue is declared. A user who may not do it gets only a warning.
func (ns *Namespace) ListTopic(ctx context.Context, conn *amqpconn.Conn, topic string) error {
	listed, err := conn.HasExchange(ctx, ns.topicListed(topic))
	if !listed && err == nil {
		err = ns.appendTopicRecord(ctx, conn, topic)
	}
	if !amqpconn.IsRefusal(err) {
		return err
	}
	ns.logOnce.Warn("could not add a topic to the list of topics", "topic", topic, "exchange", ns.topicListed(topic), "error", err)
	return nil
}

func (ns *Namespace) appendTopicRecord(ctx context.Context, conn *amqpconn.Conn, topic string) error {
	used, err := ns.HasKeptQueue(ctx, conn, topic)
	if err != nil {
		return err
	}
	record, err := json.Marshal(TopicRecord{Version: topicRecordVersion, FirstRelease: used})
	if err != nil {
		return err
	}
	write := func() error {
		return ns.AppendToStream(ctx, ns.Client.Publishing, ns.Groups(), topicLabelPrefix+topic, record)
	}
	if err = write(); amqpconn.IsNotFound(err) {
		if err = ns.RestoreGroupsStream(ctx, conn); err == nil {
			err = write()
		}
	}
	if err != nil {
		return err
	}
	return ns.declare(ctx, conn, func(d *declarer) { d.exchange(d.topicListed(topic), amqp.ExchangeFanout, nil) })
}
