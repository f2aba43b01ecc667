// Package topology is a namespace's exchanges, queues and streams on RabbitMQ: it names, declares,
// counts and removes them, and routes records through them. docs/formats.md lists their arguments and bindings.
package topology

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/amqpconn"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine/marks"
	"github.com/anydelay/anydelay/internal/shared/concur"
	"github.com/anydelay/anydelay/internal/shared/ratelog"
)

const maxPrepareTries = 4

// Config describes a namespace.
type Config struct {
	Names
	Client *amqpconn.Client
	// Plugin says to delay messages with the delayed-message exchange, where it can.
	Plugin bool
	Keep   time.Duration
	Logger *slog.Logger
}

// Namespace declares each part of the topology when a connection first needs it.
type Namespace struct {
	Config

	building concur.Semaphore
	logOnce  *ratelog.Logger

	repairing  concur.Semaphore // guards lastRepair
	lastRepair time.Time
}

// New returns a namespace, without connecting.
func New(config Config) *Namespace {
	return &Namespace{Config: config, logOnce: ratelog.New(config.Logger, ratelog.Once), building: concur.NewSemaphore(concurrentBuilds), repairing: concur.NewSemaphore(1)}
}

// Prepare declares what all topics share. It tries again if a busy broker fails to start one of the many queues in time.
func (ns *Namespace) Prepare(ctx context.Context) error {
	for try := 1; ; try++ {
		conn, err := ns.Connect(ctx, ns.Client.Publishing)
		if err == nil {
			err = ns.ensureDelaying(ctx, conn)
		}
		if err == nil {
			err = ns.prepareInventory(ctx, conn)
		}
		if err == nil {
			err = ns.prepareRelaying(ctx, conn)
		}
		if amqpconn.ReplyCode(err) != amqp.InternalError || try == maxPrepareTries {
			return err
		}
	}
}

// prepareRelaying lets a user go on who may not add to a namespace that the first release made.
func (ns *Namespace) prepareRelaying(ctx context.Context, conn *amqpconn.Conn) error {
	err := ns.EnsureRelayQueues(ctx, conn)
	if !amqpconn.IsRefusal(err) {
		return err
	}
	ns.logOnce.Warn("could not declare the relay queues; without them, messages run late under load", "queue", ns.Relay(false), "error", err)
	return nil
}

// Connect returns one of the client's connections, once the namespace's base exists.
func (ns *Namespace) Connect(ctx context.Context, via *amqpconn.Reconnector) (*amqpconn.Conn, error) {
	conn, err := via.Get(ctx)
	if err != nil {
		return nil, err
	}
	return conn, conn.Once(ctx, ns.baseReady(), func() error {
		err := ns.build(ctx, conn, ns.baseReady(), ns.Aside(), func(own *amqpconn.Conn) error { return ns.declareBase(ctx, own) })
		if err != nil {
			return err
		}
		return ns.ensureDiscard(ctx, conn)
	})
}

// ConnectForMarks is Connect for those who use the marks streams.
func (ns *Namespace) ConnectForMarks(ctx context.Context, via *amqpconn.Reconnector) (*amqpconn.Conn, error) {
	conn, err := ns.Connect(ctx, via)
	if err != nil {
		return nil, err
	}
	return conn, ns.ensureMarks(ctx, conn)
}

func (ns *Namespace) declareBase(ctx context.Context, conn *amqpconn.Conn) error {
	err := ns.declare(ctx, conn, (*declarer).claimFormat)
	if amqpconn.PreconditionFailed(err, "alternate-exchange") {
		return fmt.Errorf("%w: the namespace %s has a newer format than version %s, and was left alone; upgrade anydelay", driver.ErrRefused, ns.Names, formatVersion)
	}
	if err != nil {
		return err
	}
	if err := ns.declare(ctx, conn, (*declarer).base); err != nil {
		return err
	}
	if err := ns.ensureMarks(ctx, conn); err != nil {
		return err
	}
	fillers := []amqpconn.Message{ns.streamMessage(ns.Groups(), FillerLabel, nil)}
	for tier := range marks.Tiers {
		fillers = append(fillers, ns.streamMessage(ns.Marks(tier), FillerLabel, nil))
	}
	return conn.PublishAsync(fillers...).Wait(ctx)
}

// ensureDiscard is apart from the base, so that namespaces made by the first release get the queue too.
// They work without it, so a user who may not declare it gets only a warning.
func (ns *Namespace) ensureDiscard(ctx context.Context, conn *amqpconn.Conn) error {
	queue := ns.discard()
	err := ns.build(ctx, conn, queue, queue, func(own *amqpconn.Conn) error { return ns.declare(ctx, own, (*declarer).discardQueue) })
	if !amqpconn.IsRefusal(err) {
		return err
	}
	ns.logOnce.Warn("could not declare the queue that drops the retries of deleted groups; without it, a policy with overflow: reject-publish can stall the levels",
		"queue", queue, "error", err)
	return nil
}

// ensureMarks accepts streams that were declared with another keep, since
// a stream's arguments cannot change and its marks must not be lost.
func (ns *Namespace) ensureMarks(ctx context.Context, conn *amqpconn.Conn) error {
	return conn.Once(ctx, ns.Marks(0), func() error {
		for tier := range marks.Tiers {
			err := ns.declare(ctx, conn, func(d *declarer) { d.marksStream(tier, ns.Keep) })
			if amqpconn.PreconditionFailed(err, amqp.StreamMaxAgeArg) {
				ns.logOnce.Warn("the namespace was created with another keep, which stays in force; to change it, set a max-age policy on the marks streams",
					"keep", ns.Keep, "stream", ns.Marks(tier))
				err = ns.declare(ctx, conn, func(d *declarer) { d.bindDirect(d.Marks(tier)) })
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}

// RestoreGroupsStream declares the list of groups again, empty, after it was deleted.
func (ns *Namespace) RestoreGroupsStream(ctx context.Context, conn *amqpconn.Conn) error {
	ns.Logger.Error("the list of groups was deleted, with their pauses; each group is listed again when one of its consumers starts", "stream", ns.Groups())
	return ns.declare(ctx, conn, (*declarer).groupsStream)
}
