package sqlite

import (
	"context"
	"net/url"
	"os"
	"path/filepath"
	"testing"

	"github.com/anydelay/anydelay/conformance"
)

func TestMain(m *testing.M) {
	conformance.ServeChild()
	serveRole()
	os.Exit(m.Run())
}

// There is no server to kill and no connection to cut, so the faults are the
// suite's own killing of publishers and consumers, and litter.
func TestConformance(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "conformance.db")
	conformance.Run(t, conformance.Harness{
		RequireOptional: true,
		URL: func(c conformance.Config) string {
			params := url.Values{"namespace": {c.Namespace}}
			if c.Lease != 0 {
				params.Set("lease", c.Lease.String())
			}
			return urlOf(path) + "?" + params.Encode()
		},
		Litter: func(ctx context.Context, namespace, topic, group string) error {
			return litter(ctx, path, namespace, topic, group)
		},
	})
}
