//go:build upgrade

package upgradetest

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/internal/systemtest/upgradetest/agent"
)

func openCurrent(t *testing.T, url string) *delay.Client {
	client, err := delay.Open(t.Context(), url, delay.WithLogger(slog.New(slog.DiscardHandler)))
	require.NoError(t, err)
	t.Cleanup(func() { client.Close() })
	return client
}

// leavesTimersToALaterRelease has the first release as the only consumer and relay while timers are set, replaced and come due.
func leavesTimersToALaterRelease(t *testing.T, url, released, later string) {
	const topic, group = "chats", "group"
	old, oldLog := startLogging(t, released, url)
	old.join(topic, group)

	client, due := openCurrent(t, url), wholeSecondIn(7*time.Second)
	last := delay.Timer("replaced", due.Add(time.Second), []byte("last"))
	plain := message("plain", idAt(due.Add(2*time.Second)))
	for _, msg := range []delay.Message{delay.Timer("replaced", due, []byte("first")), last, delay.Timer("cancelled", due, nil), plain} {
		require.NoError(t, client.Publish(t.Context(), topic, msg))
	}
	require.NoError(t, client.Cancel(t.Context(), topic, delay.TimerID("cancelled")))
	old.awaitAttempts(topic, group, plain)
	await(t, "the first release's error", func() bool { return strings.Contains(oldLog(), last.ID.String()) })
	assert.Len(t, old.attempts(topic, group), 1)
	old.do("Close", agent.Call{})

	upgraded := start(t, later, url)
	upgraded.do("Consume", agent.Call{Topic: topic, Group: group})
	upgraded.awaitAttempts(topic, group, last) // the others would have come back before it
	assert.Equal(t, []delay.Message{last}, handled(t, upgraded.attempts(topic, group)))
}

// takesOverFromALaterRelease has the first release find a group that has used all that is new, but timers.
func takesOverFromALaterRelease(t *testing.T, url, released string) {
	const topic, group = "reminders", "group"
	client := openCurrent(t, url)
	require.NoError(t, client.CreateGroup(t.Context(), topic, group))
	require.NoError(t, client.Pause(t.Context(), topic, group))
	require.NoError(t, client.Resume(t.Context(), topic, group))
	snoozed, failed := message("snoozed", idAt(time.Now())), message("failed", idAt(time.Now()), agent.DeadLetterHeader, "yes")
	require.NoError(t, client.Publish(t.Context(), topic, snoozed, failed))

	ctx, stop := context.WithTimeout(t.Context(), time.Minute)
	defer stop()
	calls := 0
	require.NoError(t, client.Consume(ctx, topic, func(_ context.Context, d delay.Delivery) error {
		if calls++; calls == 2 {
			stop()
		}
		if d.ID == failed.ID {
			return delay.RetryAfter(5*time.Second, errors.New("an earlier failure"))
		}
		return delay.Snooze(5 * time.Second)
	}, delay.Group(group), delay.Concurrency(1), delay.Rate(100, time.Second)))
	require.Equal(t, 2, calls)

	// The client stays open, since a rollback on RabbitMQ needs its relay.
	old, oldLog := startLogging(t, released, url)
	old.do("Consume", agent.Call{Topic: topic, Group: group})
	old.awaitAttempts(topic, group, snoozed, failed)
	for _, attempt := range old.attempts(topic, group) {
		assert.Equal(t, map[delay.ID]int{snoozed.ID: 1, failed.ID: 2}[attempt.ID], attempt.Attempt)
	}
	await(t, "the dead letter", func() bool { return len(old.deadLetters(topic, group)) == 1 })
	assert.NotContains(t, old.deadLetters(topic, group)[0].Error, "an earlier failure")
	assert.Equal(t, 1, strings.Count(oldLog(), "ERROR"), "only the dead letter is logged as an error:\n%s", oldLog())
}
