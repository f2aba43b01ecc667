package rabbitmq

import (
	"context"
	"errors"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/amqpconn"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/consume"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/topology"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/shared/limits"
)

// topicList has the topics that the stream of groups names, each with whether the first release has used it.
type topicList map[string]bool

// readTopicList takes a topic that has a group, and no record of its own, for one of the first release.
func (t *transport) readTopicList(ctx context.Context) (topicList, error) {
	conn, err := t.ns.Connect(ctx, t.ns.Client.Consuming)
	if err != nil {
		return nil, err
	}
	stream, topics := t.ns.Groups(), topicList{}
	var newer error
	err = consume.ScanAll(ctx, t.ns, conn, stream, func(label string, offset int64, data []byte) bool {
		topic, record, err := topology.DecodeTopicRecord(label, data)
		if limits.CheckName("topic", label) == nil {
			topic, record.FirstRelease = label, true
			_, err = decodeGroupEvent(data)
		}
		switch _, known := topics[topic]; {
		case errors.Is(err, envelope.ErrNewer):
			newer = err
		case err != nil:
			t.ns.Logger.Error("skipped a damaged or foreign record", "stream", stream, "offset", offset)
		case topic != "" && !known:
			topics[topic] = record.FirstRelease
		}
		return newer == nil
	})
	if amqpconn.IsNotFound(err) {
		t.ns.Logger.Error("the list of topics and groups was deleted", "stream", stream)
		return topics, nil
	}
	return topics, errors.Join(err, newer)
}

// usedByFirstRelease reports whether a topic may have records that the index lacks.
func (t *transport) usedByFirstRelease(ctx context.Context, topics topicList, topic string) (bool, error) {
	if used, listed := topics[topic]; listed {
		return used, nil
	}
	conn, err := t.ns.Connect(ctx, t.ns.Client.Consuming)
	if err != nil {
		return false, err
	}
	return t.ns.HasKeptQueue(ctx, conn, topic)
}
