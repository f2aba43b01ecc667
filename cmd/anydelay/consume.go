package main

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/internal/cli/worker"
)

func (a *app) consumeCommand() *cobra.Command {
	var job worker.Job
	flags := consumerFlags{concurrency: 16, drain: defaultDrain}
	maxAttempts := 80
	var permanentExits exitCodesFlag
	cmd := &cobra.Command{
		Use:                   "consume TOPIC --group GROUP [flags] [-- COMMAND [ARG...]]",
		DisableFlagsInUseLine: true,
		Short:                 "Print messages as they come due, or run a command for each",
		Long: `Take a group's messages as they come due, for good, and print a JSON line for each.
A message is settled only after its line is written.

With -- COMMAND, run that for each message instead, with no shell. The body is on
its stdin. Its environment has ANYDELAY_TOPIC, ANYDELAY_ID, ANYDELAY_TIMER,
ANYDELAY_KEY, ANYDELAY_HEADERS (as JSON), ANYDELAY_DUE and ANYDELAY_ATTEMPT.
A non-zero exit is a failure, and the message is retried. So is a command that
outlasts --handler-timeout, which is killed with its children.

The first Ctrl-C or SIGTERM lets running commands finish. A second one ends them.`,
		Example: `  anydelay consume orders.timeout --group restock
  anydelay consume orders.timeout --group restock --count 10 --for 1m > due.jsonl
  anydelay consume orders.timeout --group restock --max-attempts 5 -- ./restock.sh
  anydelay consume reminders --group sms --rate 10/s --handler-timeout 30s --permanent-exit 65 -- ./send.sh`,
		Args: checkConsumeArgs,
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			job.Topic = args[0]
			if len(args) == 1 {
				// Print applies the timeout itself, so that a stalled reader counts against no message.
				job.Handler, flags.handlerTimeout = worker.Print(a.stdout, flags.handlerTimeout), 0
			} else if job.Handler, err = worker.Command(args[1:], permanentExits, a.stdout, a.stderr); err != nil {
				return err
			}
			if job.Count > 0 {
				flags.concurrency = min(flags.concurrency, job.Count)
			}
			job.Options = []delay.ConsumeOption{delay.MaxAttempts(maxAttempts)}
			ctx, cancel := worker.CancelOnBrokenPipe(cmd.Context(), a.stdout)
			defer cancel()
			return ignoreStop(ctx, a.work(ctx, flags, job))
		},
	}
	flags.addTo(cmd, "3")
	cmd.Flags().VarP(countFlag{&job.Count}, "count", "n", "end after exactly N lines, or N runs of the command")
	cmd.Flags().Var(countFlag{&maxAttempts}, "max-attempts", "after how many failures a message becomes a dead letter")
	cmd.Flags().Var(&permanentExits, "permanent-exit", "an exit code of the command that makes the message a dead letter at once; repeat it for more")
	return cmd
}

func checkConsumeArgs(cmd *cobra.Command, args []string) error {
	switch dashes := cmd.ArgsLenAtDash(); {
	case dashes < 0 && len(args) > 1:
		return fmt.Errorf("unexpected argument %.80q; a command goes after --", args[1])
	case dashes < 0 && flagValue(cmd, "permanent-exit") != nil:
		return errors.New("--permanent-exit needs a COMMAND after --")
	case dashes == len(args):
		return errors.New("missing COMMAND after --")
	case dashes >= 0:
		args = args[:dashes]
	}
	return topicThen()(cmd, args)
}
