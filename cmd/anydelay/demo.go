package main

import (
	"context"
	"errors"
	"os"

	"github.com/spf13/cobra"

	"github.com/anydelay/anydelay/internal/cli/demo"
	"github.com/anydelay/anydelay/internal/cli/progress"
)

func (a *app) demoCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "demo",
		Short: "Watch order timeouts for ten seconds, on any broker",
		Long: `Orders are placed. Some are paid, and their timeouts cancelled. The rest time
out and are restocked, each with its measured lateness.

With no broker set, it runs on a temporary SQLite file and leaves nothing behind.`,
		Example: `  anydelay demo
  anydelay demo --broker redis://localhost:6379`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return a.demo(cmd.Context()) },
	}
}

func (a *app) demo(ctx context.Context) error {
	broker, err := a.brokers().Choose()
	if err != nil {
		return err
	}
	missing := missingFile(broker)
	temporary := broker.IsDefault || missing != ""
	if temporary {
		dir, err := os.MkdirTemp("", "anydelay-demo-")
		if err != nil {
			return err
		}
		defer os.RemoveAll(dir)
		if broker.IsDefault {
			a.statusf("no broker is set, so using a temporary SQLite file (see --broker)")
		} else {
			a.statusf("there is no SQLite file %s, so using a temporary one", missing)
		}
		broker = withSQLiteDir(dir, broker)
	}
	if broker.New != nil {
		if err := requireFiles(broker); err != nil {
			return err
		}
	}
	client, err := a.open(ctx, broker)
	if err != nil {
		return err
	}
	if !temporary {
		a.statusf("using %s", broker) // only now, since an invalid URL cannot be redacted safely
	}
	// Older Windows consoles print colour codes as they are.
	colored := progress.IsTerminal(a.stdout) && os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "" && os.Getenv("TERM") != "dumb"
	return errors.Join(demo.Run(ctx, client.Client, a.stdout, colored), client.Close())
}
