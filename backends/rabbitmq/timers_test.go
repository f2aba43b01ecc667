package rabbitmq

import (
	"context"
	"log/slog"
	"testing"

	"github.com/anydelay/anydelay/internal/logengine"
	"github.com/anydelay/anydelay/internal/testkit/timertest"
)

func TestTimers(t *testing.T) {
	t.Parallel()
	server := sharedBroker(t)
	timertest.Run(t, timertest.Broker{
		URL:      func(namespace string) string { return server.URLWith("namespace", namespace) },
		RunRelay: RunRelay,
		Transport: func(ctx context.Context, url string, logger *slog.Logger) (logengine.Transport, error) {
			config, err := configOf(url, logger)
			if err != nil {
				return nil, err
			}
			return newTransport(ctx, config)
		},
	})
}
