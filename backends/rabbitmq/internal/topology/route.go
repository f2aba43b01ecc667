package topology

import (
	"context"
	"slices"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/amqpconn"
	"github.com/anydelay/anydelay/internal/logengine"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/logengine/ladder"
)

// A message's route is a list of further routing keys, which dead-lettering keeps. Direct exchanges look
// them up in an index, whereas with Khepri a headers exchange goes through every binding on the broker
// for each message. These keys begin with a colon, so none can be taken for a topic.
const (
	routeHeader = "CC"
	oneGroupKey = ":one-group"
)

func levelKey(level ladder.Level) string     { return ":" + level.String() }
func lastLevelKey(level ladder.Level) string { return ":last:" + level.String() }

const (
	// LabelHeader names the topic of a record in a stream, which holds those of all topics.
	// The broker's filter lets some other labels through, so readers must check it again.
	LabelHeader = "x-stream-filter-value"
	// FillerLabel is for a record that no topic reads. Readers can find a stream's end only if it has a record.
	FillerLabel = ":filler"
)

// ConnectForTopic returns the connection for publishing, once the topic is listed and has a queue.
func (ns *Namespace) ConnectForTopic(ctx context.Context, topic string) (*amqpconn.Conn, error) {
	conn, err := ns.Connect(ctx, ns.Client.Publishing)
	if err != nil {
		return nil, err
	}
	return conn, conn.Once(ctx, ns.kept(topic), func() error {
		if err := ns.ListTopic(ctx, conn, topic); err != nil {
			return err
		}
		return ns.ensureQueue(ctx, conn, ns.keptQueue(topic))
	})
}

// ConnectForGroup returns the connection for publishing. With ensureQueue it first declares the group's queue.
func (ns *Namespace) ConnectForGroup(ctx context.Context, g Group, ensureQueue bool) (*amqpconn.Conn, error) {
	conn, err := ns.Connect(ctx, ns.Client.Publishing)
	if err == nil && ensureQueue {
		err = ns.ensureQueue(ctx, conn, ns.groupQueue(g))
	}
	return conn, err
}

// PublishDead starts to store records in a group's dead-letter queue.
func (ns *Namespace) PublishDead(ctx context.Context, g Group, records []envelope.Record) ([]logengine.Write, error) {
	conn, err := ns.Connect(ctx, ns.Client.Publishing)
	if err != nil {
		return nil, err
	}
	// The queue may have been deleted since the consumer joined.
	if err := conn.Once(ctx, g.RoutingKey(), func() error { return ns.EnsureDeadQueue(ctx, conn, g) }); err != nil {
		return nil, err
	}
	batch := make([]amqpconn.Message, len(records))
	for i, record := range records {
		batch[i] = amqpconn.Message{Exchange: ns.direct(), Key: ns.Dead(g), Body: record.Encode()}
	}
	return conn.PublishAsync(batch...).Writes(), nil
}

// PublishRouted publishes records so that the broker alone brings them to the routing key, just before their time.
func (ns *Namespace) PublishRouted(ctx context.Context, conn *amqpconn.Conn, key string, records []envelope.Record) ([]logengine.Write, error) {
	if err := ns.ensureDelaying(ctx, conn); err != nil {
		return nil, err
	}
	if ns.Plugin && slices.ContainsFunc(records, tooLongForPlugin) {
		if err := ns.EnsureLadder(ctx, conn); err != nil {
			return nil, err
		}
	}
	now := time.Now()
	batch := make([]amqpconn.Message, len(records))
	for i, record := range records {
		batch[i] = ns.Route(record.At.Sub(now), record.Group != "")
		batch[i].Key, batch[i].Body = key, record.Encode()
	}
	return conn.PublishAsync(batch...).Writes(), nil
}

func tooLongForPlugin(record envelope.Record) bool {
	_, fits := ladder.Pass(time.Until(record.At))
	return !fits
}

// Route returns the exchange and headers that delay a message, and is the only step in which the modes differ.
// A delay that is too long for the plugin's timer takes the ladder: a second pass would need a running client.
func (ns *Namespace) Route(left time.Duration, oneGroup bool) amqpconn.Message {
	wait, fits := ladder.Pass(left)
	if !fits || !ns.Plugin {
		return ns.RouteOverLevels(left, oneGroup)
	}
	m := ns.RouteOverLevels(0, oneGroup)
	if wait > 0 {
		m.Exchange, m.NotMandatory = ns.delayed(), true
		m.Headers["x-delay"] = wait.Milliseconds()
	}
	return m
}

// RouteOverLevels is Route without the plugin.
func (n Names) RouteOverLevels(left time.Duration, oneGroup bool) amqpconn.Message {
	m := amqpconn.Message{Exchange: n.due(), Headers: amqp.Table{}}
	var keys []any
	if levels := ladder.Route(left); len(levels) > 0 {
		m.Exchange = n.level(levels[0])
		for _, level := range levels {
			keys = append(keys, levelKey(level))
		}
		keys = append(keys, lastLevelKey(levels[len(levels)-1]))
	}
	if oneGroup {
		keys = append(keys, oneGroupKey)
	}
	if len(keys) > 0 {
		m.Headers[routeHeader] = keys
	}
	return m
}

// AppendToStream returns once the stream has stored the record.
func (ns *Namespace) AppendToStream(ctx context.Context, via *amqpconn.Reconnector, stream, label string, record []byte) error {
	conn, err := via.Get(ctx)
	if err != nil {
		return err
	}
	return conn.PublishAsync(ns.streamMessage(stream, label, record)).Wait(ctx)
}

func (n Names) streamMessage(stream, label string, record []byte) amqpconn.Message {
	return amqpconn.Message{Exchange: n.direct(), Key: stream, Headers: amqp.Table{LabelHeader: label}, Body: record}
}
