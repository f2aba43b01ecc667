package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/internal/shared/limits"
)

type groupAction struct {
	name, done  string
	short, long string
	access      access
	apply       func(client *delay.Client, ctx context.Context, topic, group string) error
}

var groupActions = []groupAction{
	{
		name: "create", done: "created", access: mayCreate, apply: (*delay.Client).CreateGroup,
		short: "Create a group before its first consumer runs",
		long: `Create a group, unless it exists. It collects what comes due from now until it is
deleted, as it would after its first consume.`,
	},
	{
		name: "pause", done: "paused", access: mustExist, apply: (*delay.Client).Pause,
		short: "Keep a group's consumers from starting handlers",
		long: `Pause a group. Within 2 s its consumers, present and later, start no more handlers.
Running ones finish, and messages wait in the broker with no attempt counted.`,
	},
	{
		name: "resume", done: "resumed", access: mustExist, apply: (*delay.Client).Resume,
		short: "End a group's pause",
		long:  "End a group's pause, if it has one.",
	},
	{
		name: "delete", done: "deleted", access: mustExist, apply: (*delay.Client).DeleteGroup,
		short: "Delete a group with its backlog and dead letters",
		long:  "Delete a group with its backlog and dead letters. Stop its consumers first.",
	},
}

func (a *app) groupCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "group", Short: "Create, pause, resume or delete a consumer group"}
	for _, action := range groupActions {
		cmd.AddCommand(a.groupActionCommand(action))
	}
	return cmd
}

func (a *app) groupActionCommand(action groupAction) *cobra.Command {
	return &cobra.Command{
		Use:     action.name + " TOPIC GROUP",
		Short:   action.short,
		Long:    action.long,
		Example: "  anydelay group " + action.name + " orders.timeout restock",
		Args: cobra.MatchAll(topicThen("GROUP"), func(_ *cobra.Command, args []string) error {
			return limits.CheckName("group", args[1])
		}),
		RunE: func(cmd *cobra.Command, args []string) error {
			topic, group := args[0], args[1]
			return a.withClient(cmd.Context(), action.access, func(client *delay.Client) error {
				err := a.call(cmd.Context(), func(ctx context.Context) error { return action.apply(client, ctx, topic, group) })
				if err == nil {
					a.statusf("%s group %s of topic %s", action.done, group, topic)
				}
				return err
			})
		},
	}
}
