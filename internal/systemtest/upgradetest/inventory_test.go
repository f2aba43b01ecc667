//go:build upgrade

package upgradetest

import (
	"context"
	"fmt"
	"hash/crc32"
	"log/slog"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/internal/move"
	"github.com/anydelay/anydelay/internal/systemtest/upgradetest/agent"
	"github.com/anydelay/anydelay/internal/testkit/broker"
)

// listsAndMovesEveryState looks at what a release stored, moves it to another broker, and finds the same there.
func listsAndMovesEveryState(t *testing.T, url, released string) {
	s, old := storeEveryState(t, url, released, time.Hour), openCurrent(t, url)
	topics, err := old.Topics(t.Context())
	require.NoError(t, err)
	// RabbitMQ can neither list queues nor read them in place.
	onlyCounted := strings.HasPrefix(url, "amqp")
	if onlyCounted {
		assert.Equal(t, []string{abandonedTopic, groupedTopic}, topics)
		assert.Empty(t, listed(t, old, groupedTopic))
		assert.EqualValues(t, -1, inspect(t, old, groupedTopic).Waiting, "the levels cannot tell the topics apart")
		countsTheOnlyTopic(t, newNamespace(t, broker.RabbitMQ), released)
	} else {
		assert.Equal(t, []string{abandonedTopic, groupedTopic, ungroupedTopic}, topics)
		s.checkListing(t, old)
	}
	s.checkBacklogs(t, old)

	newURL := "sqlite:" + filepath.Join(t.TempDir(), "new.db")
	if strings.HasPrefix(url, "sqlite") {
		newURL = newNamespace(t, broker.Redis)
	}
	moveTopics(t, newURL, url)
	if onlyCounted {
		moveTopics(t, newURL, url, ungroupedTopic)
	}
	for _, topic := range []string{groupedTopic, ungroupedTopic, abandonedTopic} {
		checkEmpty(t, old, topic)
	}

	moved := openCurrent(t, newURL)
	s.checkListing(t, moved)
	s.checkBacklogs(t, moved)
	assert.ElementsMatch(t, []delay.Message{s.done, s.dead, s.retrying}, consumeDue(t, moved, groupedTopic, "stopped"))
	assert.Equal(t, []delay.Message{s.kept}, consumeDue(t, moved, ungroupedTopic, "first"))
	assert.Equal(t, []delay.Message{s.claimed}, consumeDue(t, moved, abandonedTopic, "worker"))
	assert.Empty(t, consumeDue(t, moved, groupedTopic, "running"))
}

// countsTheOnlyTopic has a release publish to RabbitMQ on one topic, which is named from its next use.
func countsTheOnlyTopic(t *testing.T, url, released string) {
	old, due := start(t, released, url), time.Now().Add(time.Hour)
	old.publish(ungroupedTopic, message("soon", idAt(due)), message("distant", idAt(due.AddDate(9, 0, 0))))
	old.do("Close", agent.Call{})

	client := openCurrent(t, url)
	assert.EqualValues(t, 2, inspect(t, client, ungroupedTopic).Waiting)
	require.NoError(t, client.Publish(t.Context(), ungroupedTopic, message("indexed", idAt(due))))
	assert.EqualValues(t, 3, inspect(t, client, ungroupedTopic).Waiting)
	assert.Len(t, listed(t, client, ungroupedTopic), 1)
	topics, err := client.Topics(t.Context())
	require.NoError(t, err)
	assert.Equal(t, []string{ungroupedTopic}, topics)
}

// purgesEveryState purges what a release stored, and consumes until after all of it would have come.
func purgesEveryState(t *testing.T, url, released, current string) {
	s, client := storeEveryState(t, url, released, leadTime), openCurrent(t, url)
	for _, topic := range []string{groupedTopic, ungroupedTopic, abandonedTopic} {
		require.NoError(t, client.Purge(t.Context(), topic))
		assert.Empty(t, listed(t, client, topic))
	}

	upgraded, spared := start(t, current, url), message("spared", idAt(s.due.Add(time.Second)))
	assert.Equal(t, []string{"running", "stopped"}, upgraded.groups(groupedTopic))
	assert.Empty(t, upgraded.deadLetters(groupedTopic, "running"))
	groups := [][2]string{{groupedTopic, "running"}, {groupedTopic, "stopped"}, {ungroupedTopic, "first"}, {abandonedTopic, "worker"}}
	for _, to := range groups {
		upgraded.do("Consume", agent.Call{Topic: to[0], Group: to[1], IgnoreFaults: true})
	}
	for _, topic := range []string{groupedTopic, ungroupedTopic, abandonedTopic} {
		upgraded.publish(topic, spared)
	}
	for _, to := range groups {
		upgraded.awaitAttempts(to[0], to[1], spared)
	}
	time.Sleep(quietTime)
	for _, to := range groups {
		assert.Equal(t, []string{"spared"}, keysOf(upgraded.attempts(to[0], to[1])), to)
	}
}

func keysOf(attempts []agent.Attempt) (keys []string) {
	for _, a := range attempts {
		keys = append(keys, a.Key)
	}
	return keys
}

func (s everyState) checkListing(t *testing.T, c *delay.Client) {
	t.Helper()
	var waiting []delay.Message
	var retries []delay.Pending
	for _, p := range listed(t, c, groupedTopic) {
		if p.Group != "" {
			retries = append(retries, p)
			continue
		}
		waiting = append(waiting, p.Message)
		assert.True(t, p.At.Equal(p.ID.Due()), "%s is listed for %s", p.Key, p.At)
	}
	assert.ElementsMatch(t, summaries(s.waiting()), summaries(waiting))
	if assert.Len(t, retries, 1) {
		assert.Equal(t, delay.Pending{Message: s.retrying, At: retries[0].At, Group: "running", Attempts: 1}, retries[0])
		assert.WithinRange(t, retries[0].At, s.due, s.due.Add(time.Minute))
	}
	found, err := c.Lookup(t.Context(), groupedTopic, s.replaced.ID)
	require.NoError(t, err)
	assert.Equal(t, s.replaced, found.Message)
	assert.EqualValues(t, len(s.waiting()), inspect(t, c, groupedTopic).Waiting)
}

// summaries are equal if the messages are, and keep a large body out of a failure's text.
func summaries(msgs []delay.Message) (lines []string) {
	for _, m := range msgs {
		lines = append(lines, fmt.Sprintf("%s %s %q %d %08x", m.Key, m.ID, m.Headers, len(m.Body), crc32.ChecksumIEEE(m.Body)))
	}
	return lines
}

func (s everyState) checkBacklogs(t *testing.T, c *delay.Client) {
	t.Helper()
	assert.EqualValues(t, 1, inspect(t, c, ungroupedTopic).Kept)
	groups := inspect(t, c, groupedTopic).Groups
	require.Len(t, groups, 2)
	assert.Equal(t, []string{"running", "stopped"}, []string{groups[0].Name, groups[1].Name})
	assert.EqualValues(t, 1, groups[0].Dead)
	assert.Equal(t, "card declined", groups[0].LastError)
	assert.GreaterOrEqual(t, groups[1].Due, int64(3), "probes may be there too")
	for letter, err := range c.DeadLetters(t.Context(), groupedTopic, "running") {
		require.NoError(t, err)
		assert.Equal(t, delay.DeadLetter{Message: s.dead, Attempts: 1, Error: "card declined", FailedAt: letter.FailedAt}, letter)
		assert.WithinRange(t, letter.FailedAt, s.dead.ID.Due().Add(-time.Millisecond), s.kept.ID.Due())
	}
}

func checkEmpty(t *testing.T, c *delay.Client, topic string) {
	t.Helper()
	report := inspect(t, c, topic)
	assert.Zero(t, report.Waiting, topic)
	assert.Zero(t, report.Kept, topic)
	for _, g := range report.Groups {
		assert.Equal(t, [3]int64{}, [3]int64{g.Due, g.Retrying, g.Dead}, "due, retrying and dead in group %s", g.Name)
	}
}

func listed(t *testing.T, c *delay.Client, topic string) (all []delay.Pending) {
	t.Helper()
	for p, err := range c.Waiting(t.Context(), topic, delay.Filter{}) {
		require.NoError(t, err)
		all = append(all, p)
	}
	return all
}

func inspect(t *testing.T, c *delay.Client, topic string) delay.Report {
	t.Helper()
	report, err := c.Inspect(t.Context(), topic)
	require.NoError(t, err)
	return report
}

// moveTopics moves some topics or, given none, the whole namespace.
func moveTopics(t *testing.T, newURL, oldURL string, topics ...string) {
	t.Helper()
	pair, err := move.Open(t.Context(), newURL+" from "+oldURL, slog.New(slog.NewTextHandler(t.Output(), nil)))
	require.NoError(t, err)
	defer pair.Close()
	result, err := pair.(*move.Pair).Move(t.Context(), move.Options{Topics: topics})
	require.NoError(t, err, "%+v", result)
}

// consumeDue returns a group's backlog on a store, except probes. A message that is due after all of it marks the end.
func consumeDue(t *testing.T, c *delay.Client, topic, group string) (msgs []delay.Message) {
	t.Helper()
	last := delay.Message{ID: idAt(time.Now()), Key: probe}
	require.NoError(t, c.Publish(t.Context(), topic, last))
	ctx, stop := context.WithTimeout(t.Context(), awaitTimeout)
	defer stop()
	require.NoError(t, c.Consume(ctx, topic, func(_ context.Context, d delay.Delivery) error {
		if d.ID == last.ID {
			stop()
		} else if d.Key != probe {
			msgs = append(msgs, d.Message)
		}
		return nil
	}, delay.Group(group), delay.Concurrency(1)))
	require.ErrorIs(t, ctx.Err(), context.Canceled, "the end of the backlog did not come")
	return msgs
}
