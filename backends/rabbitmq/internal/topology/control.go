package topology

import (
	"context"
	"fmt"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/amqpconn"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine/control"
)

const (
	// pauseLabelPrefix begins with a colon, as no topic's name does, so readers of the groups pass over a pause.
	pauseLabelPrefix = ":paused:"

	controlSegmentBytes = 4 << 20
)

// Control returns the stream of a control log, and the prefix of its labels there.
func (n Names) Control(log control.Log) (stream, labelPrefix string) {
	if log == control.PauseLog {
		return n.Groups(), pauseLabelPrefix
	}
	return n.of(log.Name), ""
}

func (n Names) controlStreams() (streams []string) {
	for _, log := range control.OwnLogs() {
		stream, _ := n.Control(log)
		streams = append(streams, stream)
	}
	return streams
}

// ConnectForControl is Connect for those who use a control log. Its streams are no
// part of the base, so that a user who may not declare them can do all else.
func (ns *Namespace) ConnectForControl(ctx context.Context, via *amqpconn.Reconnector, log control.Log) (*amqpconn.Conn, error) {
	conn, err := ns.Connect(ctx, via)
	if err != nil || log == control.PauseLog {
		return conn, err
	}
	err = conn.Once(ctx, ns.controlReady(), func() error {
		return ns.buildAll(ctx, conn, ns.controlReady(), ns.controlStreams(), func(own *amqpconn.Conn) error {
			return ns.declare(ctx, own, (*declarer).controlLogs)
		})
	})
	if amqpconn.ReplyCode(err) == amqp.AccessRefused || amqpconn.PreconditionFailed(err, "limit") {
		err = fmt.Errorf("%w: rates and the counting of crashes need the streams %s, and the exchange %s: %w",
			driver.ErrRefused, strings.Join(ns.controlStreams(), ", "), ns.controlReady(), err)
	}
	return conn, err
}

func (d *declarer) controlLogs() {
	for _, log := range control.OwnLogs() {
		stream, _ := d.Control(log)
		d.queue(stream, amqp.QueueTypeStream, amqp.Table{
			amqp.StreamMaxAgeArg:              fmt.Sprintf("%ds", log.Retention/time.Second),
			amqp.StreamMaxSegmentSizeBytesArg: int64(controlSegmentBytes),
		})
		d.bindDirect(stream)
	}
}

// AppendControl stores a record with a label, after the log's prefix. It uses the connection
// for markers, since handlers wait for these records too.
func (ns *Namespace) AppendControl(ctx context.Context, log control.Log, label string, record []byte) error {
	stream, labelPrefix := ns.Control(log)
	for retried := false; ; retried = true {
		conn, err := ns.ConnectForControl(ctx, ns.Client.Marking, log)
		if err != nil {
			return err
		}
		// If the stream was deleted, the connection forgets its declarations.
		if err = conn.PublishAsync(ns.streamMessage(stream, labelPrefix+label, record)).Wait(ctx); retried || !amqpconn.IsNotFound(err) {
			return err
		}
	}
}
