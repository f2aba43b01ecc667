package kafka

import (
	"context"
	"log/slog"
	"testing"

	"github.com/anydelay/anydelay/internal/logengine"
	"github.com/anydelay/anydelay/internal/testkit/timertest"
)

func TestTimers(t *testing.T) {
	t.Parallel()
	s := shared(t)
	timertest.Run(t, timertest.Broker{
		URL:      func(namespace string) string { return s.smallURL("namespace", namespace) },
		RunRelay: RunRelay,
		Transport: func(ctx context.Context, url string, logger *slog.Logger) (logengine.Transport, error) {
			config, err := parseURL(url)
			if err != nil {
				return nil, err
			}
			config.Logger = logger
			return connect(ctx, config)
		},
	})
}
