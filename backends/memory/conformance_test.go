package memory_test

import (
	"context"
	"sync"
	"testing"

	"github.com/anydelay/anydelay/backends/memory"
	"github.com/anydelay/anydelay/conformance"
	"github.com/anydelay/anydelay/delay/driver"
)

func TestConformance(t *testing.T) {
	var namespaces sync.Map
	conformance.Run(t, conformance.Harness{
		RequireOptional: true,
		Open: func(_ context.Context, c conformance.Config) (driver.Backend, error) {
			backend, _ := namespaces.LoadOrStore(c.Namespace, shared{memory.New()})
			return backend.(driver.Backend), nil
		},
	})
}

// shared stands in for a broker, which outlives its clients.
type shared struct{ driver.Backend }

func (shared) Close() error { return nil }

func (s shared) Unwrap() driver.Backend { return s.Backend }
