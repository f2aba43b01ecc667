package consume

import (
	"context"
	"crypto/rand"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/amqpconn"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/topology"
	"github.com/anydelay/anydelay/internal/logengine/control"
	"github.com/anydelay/anydelay/internal/logengine/marks"
	"github.com/anydelay/anydelay/internal/shared/concur"
)

// controlFollower is a [control.Follower]. Its first CatchUp opens a consumer, to which the broker then pushes each record.
//
// It proves that it has caught up by writing a marker and reading it back. The stream with the pauses is
// kept for ever, and must be readable during an alarm, so it gets no markers. There it scans the past, and
// from then on makes a round trip on the consumer's channel, whose answer follows what the broker had to push.
type controlFollower struct {
	ns                  *topology.Namespace
	log                 control.Log
	stream, labelPrefix string
	since               time.Time
	sink                control.Sink

	markerLabel string
	markerSeen  concur.Signal
	consumer    amqpconn.Consumer // zero before the first CatchUp
	ctx         context.Context   // ends with the consumer
	end         context.CancelCauseFunc
	reading     sync.WaitGroup
}

// FollowControl returns a follower of one control log.
func FollowControl(ns *topology.Namespace, log control.Log, since time.Time, sink control.Sink) control.Follower {
	f := &controlFollower{ns: ns, log: log, since: since, sink: sink, markerLabel: ":" + rand.Text(), markerSeen: concur.NewSignal()}
	f.stream, f.labelPrefix = ns.Control(log)
	f.ctx, f.end = context.WithCancelCause(context.Background())
	return f
}

func (f *controlFollower) Pushes() bool { return true }

func (f *controlFollower) Close() {
	f.end(context.Canceled)
	f.reading.Wait()
}

func (f *controlFollower) CatchUp(ctx context.Context) error {
	if f.consumer.Channel == nil {
		if err := f.open(ctx); err != nil || f.log == control.PauseLog {
			return err
		}
	}
	if err := context.Cause(f.ctx); err != nil {
		return err
	}
	if ch := f.consumer.Channel; f.log == control.PauseLog {
		return ch.Call(ctx, func() error { return ch.Qos(streamPrefetch, 0, false) })
	}
	if err := f.ns.AppendControl(ctx, f.log, f.markerLabel, nil); err != nil {
		return err
	}
	select {
	case <-f.markerSeen:
		return nil
	case <-f.ctx.Done():
		return context.Cause(f.ctx)
	case <-ctx.Done():
		return fmt.Errorf("waiting for a marker in the stream %s: %w", f.stream, context.Cause(ctx))
	}
}

// open declares the stream again if it was deleted.
func (f *controlFollower) open(ctx context.Context) error {
	conn, err := f.ns.ConnectForControl(ctx, f.ns.Client.Consuming, f.log)
	if err != nil {
		return err
	}
	if err = f.startConsumer(ctx, conn); !amqpconn.IsNotFound(err) {
		return err
	}
	if f.log == control.PauseLog {
		err = f.ns.RestoreGroupsStream(ctx, conn)
	} else {
		conn.ForgetDeclarations()
		conn, err = f.ns.ConnectForControl(ctx, f.ns.Client.Consuming, f.log)
	}
	if err != nil {
		return err
	}
	return f.startConsumer(ctx, conn)
}

func (f *controlFollower) startConsumer(ctx context.Context, conn *amqpconn.Conn) (err error) {
	from := marks.Position{Time: f.since}
	if f.log == control.PauseLog {
		from = marks.Position{}
		if from.Offset, err = scanLabels(ctx, f.ns, conn, f.stream, nil, from, streamPrefetch, f.pass); err != nil {
			return err
		}
	}
	f.consumer, err = conn.OpenConsumer(ctx, func(ch *amqpconn.Channel) (amqpconn.Consumer, error) {
		return ch.StartConsumer(f.stream, streamPrefetch, streamArgs(from, nil))
	})
	if err != nil {
		return fmt.Errorf("following the stream %s: %w", f.stream, err)
	}
	f.reading.Go(func() {
		f.end(f.read())
		f.consumer.Channel.CloseAsync()
	})
	return nil
}

func (f *controlFollower) pass(label string, _ int64, record []byte) bool {
	if label == f.markerLabel {
		f.markerSeen.Raise()
	} else if group, ok := strings.CutPrefix(label, f.labelPrefix); ok && !strings.HasPrefix(group, ":") {
		f.sink(group, append([]byte{}, record...)) // never nil, since a stream has no tombstones
	}
	return true
}

// read passes records on until the consumer ends, and returns why it did.
func (f *controlFollower) read() error {
	ch := f.consumer.Channel
	for count := 1; ; count++ {
		select {
		case d, ok := <-f.consumer.Deliveries:
			if !ok {
				return f.consumer.Err()
			}
			f.pass(labelOf(&d), offsetOf(&d), d.Body)
			if tag := d.DeliveryTag; count%(streamPrefetch/4) == 0 {
				if err := ch.Call(f.ctx, func() error { return ch.Ack(tag, true) }); err != nil {
					return err
				}
			}
		case <-f.ctx.Done():
			return context.Cause(f.ctx)
		}
	}
}
