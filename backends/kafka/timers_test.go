package kafka

import (
	"testing"

	"github.com/anydelay/anydelay/internal/testkit/timertest"
)

func TestTimers(t *testing.T) {
	t.Parallel()
	s := shared(t)
	timertest.Run(t, func(namespace string) string { return s.smallURL("namespace", namespace) })
}
