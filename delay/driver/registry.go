package driver

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/anydelay/anydelay/internal/shared/brokerurl"
)

// Opener connects to the broker that a URL names, and checks that it answers.
// The context bounds connecting only, and the logger is never nil. A mistake
// in the URL is an error that wraps [ErrInvalid].
type Opener func(ctx context.Context, url string, logger *slog.Logger) (Backend, error)

var registry = struct {
	sync.RWMutex
	openers map[string]Opener
}{openers: map[string]Opener{}}

// bundled maps each scheme of this module to the package that serves it.
var bundled = map[string]string{
	"memory": "memory", "sqlite": "sqlite", "kafka": "kafka",
	"amqp": "rabbitmq", "amqps": "rabbitmq",
	"redis": "redis", "rediss": "redis", "redis+cluster": "redis", "redis+sentinel": "redis",
	"valkey": "redis", "valkeys": "redis", "valkey+cluster": "redis", "valkey+sentinel": "redis",
	"unix": "redis", "redis+unix": "redis", "redis+socket": "redis", "redis-socket": "redis", "valkey+unix": "redis",
}

// Register makes a lower-case URL scheme known to delay.Open. A backend calls it
// from an init function. It panics if the scheme is taken.
func Register(scheme string, open Opener) {
	registry.Lock()
	defer registry.Unlock()
	if registry.openers[scheme] != nil {
		panic("anydelay: scheme " + scheme + " is registered twice")
	}
	registry.openers[scheme] = open
}

// Open opens the backend registered for the URL's scheme, for callers that wrap it
// before they pass it to delay.New. A nil logger means slog.Default.
func Open(ctx context.Context, url string, logger *slog.Logger) (Backend, error) {
	url = strings.TrimSpace(url)
	open, err := openerFor(url)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	if logger == nil {
		logger = slog.Default()
	}
	warnOfSkippedHosts(url, logger)
	return open(ctx, url, logger)
}

func warnOfSkippedHosts(url string, logger *slog.Logger) {
	if u, err := brokerurl.Parse(url); err == nil && bundled[u.Scheme] != "" && len(u.SkippedHosts) > 0 {
		logger.Warn("skipping hosts of the broker URL that are not names or addresses", "positions", u.SkippedHosts)
	}
}

// Schemes returns the URL schemes that are registered or belong to this module's backends, in order.
func Schemes() []string {
	registry.RLock()
	defer registry.RUnlock()
	return knownSchemes()
}

// knownSchemes needs the registry's lock.
func knownSchemes() []string {
	schemes := slices.AppendSeq(slices.Collect(maps.Keys(bundled)), maps.Keys(registry.openers))
	slices.Sort(schemes)
	return slices.Compact(schemes)
}

func openerFor(url string) (Opener, error) {
	registry.RLock()
	defer registry.RUnlock()
	scheme := brokerurl.Scheme(url)
	if open := registry.openers[scheme]; open != nil {
		return open, nil
	}
	if name, ok := bundled[scheme]; ok {
		return nil, fmt.Errorf(`the %s backend is not linked in: add import _ "github.com/anydelay/anydelay/backends/%s"`, scheme, name)
	}
	if err := brokerurl.Foreign(url); err != nil {
		return nil, err
	}

	known := strings.Join(knownSchemes(), ", ")
	switch {
	case url == "":
		return nil, fmt.Errorf("the broker URL is empty; known schemes: %s", known)
	case scheme == "" || !strings.HasPrefix(url[len(scheme):], ":/"):
		// What precedes a bare colon is more likely a host or a user, and may be part of a password.
		return nil, fmt.Errorf("the broker URL has no scheme; known schemes: %s", known)
	default:
		return nil, fmt.Errorf("unknown scheme %q in the broker URL; known schemes: %s", scheme, known)
	}
}
