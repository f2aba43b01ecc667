package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"sync"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/anydelay/anydelay/conformance"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine/ladder"
	"github.com/anydelay/anydelay/internal/logengine/marks"
	"github.com/anydelay/anydelay/internal/testkit/broker"
)

func TestConformance(t *testing.T) {
	server := broker.ForTest(t, broker.RabbitMQ, serverOptions(broker.WithProxy())...)
	slow, refusing := broker.ProxyForTest(t, server), broker.ProxyForTest(t, server)
	limitedUser := sync.OnceValue(func() error { return addLimitedUser(t.Context(), server) })

	h := harness(server, ModeTTL)
	h.SlowLink = func(ctx context.Context, c conformance.Config) (driver.Backend, conformance.Fault, error) {
		backend, err := driver.Open(ctx, slow.URLWith("namespace", c.Namespace, "relay", fmt.Sprint(!c.NoRelay)), c.Logger)
		return backend, slow.VerySlowFault, err
	}
	h.RefusePart = func(ctx context.Context, c conformance.Config, _ string) (driver.Backend, conformance.Fault, error) {
		backend, err := driver.Open(ctx, refusing.URLWith("namespace", c.Namespace), c.Logger)
		return backend, refusing.RefuseFault(names(c.Namespace).of("marks")), err
	}
	h.OpenLimited = func(ctx context.Context, c conformance.Config) (driver.Backend, error) {
		if err := limitedUser(); err != nil {
			return nil, err
		}
		return driver.Open(ctx, "amqp://capped:capped@"+server.Addr()+"/?namespace="+c.Namespace, c.Logger)
	}
	conformance.Run(t, h)
}

func addLimitedUser(ctx context.Context, server *broker.Server) error {
	for _, command := range [][]string{
		{"add_user", "capped", "capped"},
		{"set_permissions", "capped", ".*", ".*", ".*"},
		{"set_user_limits", "capped", `{"max-connections": 20}`},
	} {
		if _, err := server.Ctl(ctx, command...); err != nil {
			return err
		}
	}
	return nil
}

func harness(server *broker.Server, mode Mode) conformance.Harness {
	proxy := server.Proxy()
	return conformance.Harness{
		RequireOptional: true,
		URL: func(c conformance.Config) string {
			return server.URLWith("namespace", c.Namespace, "mode", string(mode), "relay", fmt.Sprint(!c.NoRelay))
		},
		Relay: func(namespace string) *exec.Cmd {
			return relayCommand(server.URLWith("namespace", namespace, "mode", string(mode)))
		},

		Kill: server.KillFault, Stop: server.StopFault,
		Cut: proxy.CutFault, Slow: proxy.SlowFault, Silence: proxy.SilenceFault,

		Litter: func(_ context.Context, namespace, topic, group string) error {
			return onChannel(server.URL(), func(ch *amqp.Channel) error { return litter(ch, names(namespace), mode, topic, group) })
		},
		DeleteDestination: func(_ context.Context, namespace, topic, group string) error {
			return onChannel(server.URL(), func(ch *amqp.Channel) error {
				_, groupErr := ch.QueueDelete(names(namespace).group(topic, group), false, false, false)
				_, keptErr := ch.QueueDelete(names(namespace).kept(topic), false, false, false)
				return errors.Join(groupErr, keptErr)
			})
		},
	}
}

func litter(ch *amqp.Channel, n names, mode Mode, topic, group string) error {
	var errs []error
	for _, body := range [][]byte{nil, []byte("not a record"), {0xff, 0xff, 0, 1}} {
		drop := func(exchange, key string, headers amqp.Table) {
			errs = append(errs, publishRaw(ch, exchange, key, headers, body))
		}
		for _, queue := range []string{n.group(topic, group), n.kept(topic), n.dead(topic, group), n.groups()} {
			drop("", queue, amqp.Table{labelHeader: topic})
		}
		for _, queue := range []string{n.relay(), n.of("relay", "bulk")} {
			drop("", queue, nil)
		}
		drop("", n.of("counts"), amqp.Table{labelHeader: ":entry"})
		for tier := range marks.Tiers {
			drop("", n.marks(tier), amqp.Table{labelHeader: topic})
		}
		if mode == ModePlugin {
			drop(n.delayed(), topic, amqp.Table{"x-delay": int64(100)})
			continue
		}
		for _, level := range ladder.Fixed()[:4] {
			drop("", n.level(level), nil)
			drop(n.level(level), topic, amqp.Table{routeHeader: []any{levelKey(level)}})
		}
	}
	return errors.Join(errs...)
}
