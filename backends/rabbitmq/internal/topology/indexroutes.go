package topology

import (
	"context"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/amqpconn"
	"github.com/anydelay/anydelay/internal/logengine/ladder"
)

// AlsoToIndex readdresses what ToRelay has returned for a level, so that the broker copies it to a
// tier of the index. That costs half as much as sending it twice. It needs EnsureIndexRoutes.
func (n Names) AlsoToIndex(m amqpconn.Message, tier int, topic string) amqpconn.Message {
	route, _ := m.Headers[routeHeader].([]any)
	m.Exchange, m.Headers = n.indexed(), amqp.Table{routeHeader: append(route, n.Index(tier)), LabelHeader: topic}
	return m
}

// HasIndexRoutes reports whether EnsureIndexRoutes has succeeded on the connection.
func (ns *Namespace) HasIndexRoutes(conn *amqpconn.Conn) bool {
	return conn.Declared(ns.indexRoutesReady())
}

// EnsureIndexRoutes declares what AlsoToIndex needs, once the ladder exists.
func (ns *Namespace) EnsureIndexRoutes(ctx context.Context, conn *amqpconn.Conn) error {
	isBuilt := func() (bool, error) {
		for _, exchange := range []string{ns.indexRoutesReady(), ns.levels(), ns.indexed()} {
			if exists, err := conn.HasExchange(ctx, exchange); !exists {
				return false, err
			}
		}
		return true, nil
	}
	return conn.Once(ctx, ns.indexRoutesReady(), func() error {
		if err := ns.EnsureInventory(ctx, conn); err != nil {
			return err
		}
		if built, err := isBuilt(); built || err != nil {
			return err
		}
		return ns.withLock(ctx, buildLock(ns.indexed()), isBuilt, func(own *amqpconn.Conn) error {
			return ns.declare(ctx, own, (*declarer).indexRoutes)
		})
	})
}

// levelsExchange passes a bundle whose level is missing straight to the relays. The broker
// would not return one that reached the index alone, so no bundle may end here without a queue.
func (d *declarer) levelsExchange() { d.exchange(d.levels(), amqp.ExchangeDirect, alternate(d.due())) }

// indexRoutes binds the streams last, for the same reason.
func (d *declarer) indexRoutes() {
	d.deleteExchanges(d.indexRoutesReady())
	d.levelsExchange()
	d.exchange(d.indexed(), amqp.ExchangeDirect, nil)
	for _, bulk := range []bool{false, true} {
		d.bindExchange(d.levels(), d.indexed(), relayKey(bulk))
	}
	for _, level := range ladder.Fixed() {
		d.bindExchange(d.level(level), d.levels(), levelKey(level))
	}
	for _, stream := range d.indexStreams() {
		d.bind(stream, d.indexed(), stream)
	}
	d.exchange(d.indexRoutesReady(), amqp.ExchangeFanout, nil)
}
