package kafka

import (
	"context"
	"testing"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine/controltest"
)

func TestControl(t *testing.T) {
	t.Parallel()
	s := shared(t)
	a := s.openApp(s.smallURL("relay", "off"))
	var used driver.Usage
	t.Cleanup(func() { _ = a.backend.RemoveNamespace(context.Background(), used) })
	used = controltest.Run(t, controltest.Broker{URL: a.url, Exclusive: true})
}
