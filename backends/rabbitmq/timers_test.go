package rabbitmq

import (
	"testing"

	"github.com/anydelay/anydelay/internal/testkit/timertest"
)

func TestTimers(t *testing.T) {
	t.Parallel()
	server := sharedBroker(t)
	timertest.Run(t, func(namespace string) string { return server.URLWith("namespace", namespace) })
}
