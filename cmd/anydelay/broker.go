package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/internal/cli/config"
	"github.com/anydelay/anydelay/internal/shared/brokerurl"
)

const (
	// Backends notice within seconds that a server is silent. This has room for a
	// busy RabbitMQ to declare the queues of a new namespace.
	connectTimeout = 2 * time.Minute
	callTimeout    = 30 * time.Second
)

// access says whether a command may create a SQLite file.
type access bool

const (
	mayCreate access = true
	mustExist access = false
)

// brokers resolves brokers' names, and lists them through its File.
func (a *app) brokers() config.Sources {
	return config.Sources{Broker: a.brokerFlag, Path: a.configFlag, LookupEnv: os.LookupEnv}
}

// withClient connects to the broker in use, and closes the client after work.
func (a *app) withClient(ctx context.Context, access access, work func(*delay.Client) error) error {
	client, err := a.openSelected(ctx, access)
	if err != nil {
		return err
	}
	return errors.Join(work(client), client.Close())
}

// openSelected connects to the broker that the flags, the environment or the config file choose.
func (a *app) openSelected(ctx context.Context, access access) (*delay.Client, error) {
	broker, err := a.brokers().Choose()
	if err != nil {
		return nil, err
	}
	if broker.IsDefault {
		a.statusf("no broker is set, so using %s (see --broker)", broker)
	}
	if brokerurl.Scheme(broker.URL) == "memory" {
		a.statusf("memory: stores nothing, so no other command sees what this one does")
	}
	if path := missingFile(broker); path != "" && access == mustExist {
		return nil, fmt.Errorf("there is no SQLite file %s; only publish, consume, forward and group create make one", path)
	}
	return a.open(ctx, broker)
}

// open connects to a broker within the time limit, and names it in any error.
func (a *app) open(ctx context.Context, broker config.Broker) (client *delay.Client, err error) {
	err = a.connect(ctx, broker, func(ctx context.Context) error {
		client, err = delay.Open(ctx, broker.URL, delay.WithLogger(a.logger(slog.LevelWarn)))
		return err
	})
	return client, err
}

func (a *app) connect(ctx context.Context, broker config.Broker, dial func(context.Context) error) error {
	err := callWithTimeout(ctx, cmp.Or(a.timeoutFlag, connectTimeout), dial)
	switch {
	case err == nil:
		return nil
	case !errors.Is(err, delay.ErrInvalid):
		return fmt.Errorf("cannot open %s: %w", broker, err)
	case broker.Name != "":
		return fmt.Errorf("broker %q: %w", broker.Name, err)
	default:
		return err // a URL that does not parse cannot be redacted safely, so it is not named
	}
}

// call bounds one call to the broker.
func (a *app) call(ctx context.Context, do func(context.Context) error) error {
	return callWithTimeout(ctx, cmp.Or(a.timeoutFlag, callTimeout), do)
}

func callWithTimeout(ctx context.Context, limit time.Duration, do func(context.Context) error) error {
	deadline := time.Now().Add(limit)
	bounded, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	switch err := do(bounded); {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case !time.Now().Before(deadline):
		return fmt.Errorf("gave up after %s (see --timeout): %w", limit, err)
	default:
		return err
	}
}

// missingFile returns the path of a SQLite file that opening the broker would create, or "".
func missingFile(broker config.Broker) string {
	u, err := brokerurl.Parse(broker.URL)
	if err != nil || u.Scheme != "sqlite" || len(u.Hosts) > 0 || exists(u.File()) {
		return ""
	}
	return u.File()
}

// exists is false only if the path is missing. Any other error is left for whoever opens the path.
func exists(path string) bool {
	_, err := os.Stat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

// withSQLiteDir returns a SQLite broker with the same parameters, and its file in another folder.
func withSQLiteDir(dir string, broker config.Broker) config.Broker {
	_, params, _ := strings.Cut(broker.URL, "?")
	return config.Broker{URL: "sqlite:" + url.PathEscape(filepath.Join(dir, "anydelay.db")) + "?" + params}
}

// completeBrokers offers the config file's names. A broken file offers none.
func (a *app) completeBrokers(_ *cobra.Command, _ []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
	var names []cobra.Completion
	if file, err := a.brokers().File(); err == nil {
		for _, name := range file.Names() {
			if strings.HasPrefix(name, typed) {
				names = append(names, name)
			}
		}
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}
