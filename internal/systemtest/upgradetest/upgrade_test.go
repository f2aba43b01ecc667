//go:build upgrade

package upgradetest

import (
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/internal/systemtest/upgradetest/agent"
)

var releases = flag.String("releases", "", "the released commits, separated by spaces")

const (
	// leadTime is the time that a test has to change messages before they are due.
	leadTime = 30 * time.Second
	// quietTime is how long a test looks for a message that must not come, once the others have.
	quietTime = 3 * time.Second
)

func TestUpgrade(t *testing.T) {
	require.NotEmpty(t, *releases, "run make test-upgrade")
	current := build(t, root)
	for commit := range strings.FieldsSeq(*releases) {
		released := build(t, checkOut(t, commit))
		for name, test := range map[string]func(*testing.T, string){
			"reads what it stored":  func(t *testing.T, url string) { readsEveryState(t, url, released, current) },
			"moves what it stored":  func(t *testing.T, url string) { listsAndMovesEveryState(t, url, released) },
			"purges what it stored": func(t *testing.T, url string) { purgesEveryState(t, url, released, current) },
			"joins it":              func(t *testing.T, url string) { runsSideBySide(t, url, released, current) },
			"is joined by it":       func(t *testing.T, url string) { runsSideBySide(t, url, current, released) },
		} {
			t.Run(commit+"/"+name, func(t *testing.T) { onEachBroker(t, test) })
		}
	}
}

// message returns a message with every field set. Its key names the state that it tests.
func message(state string, id delay.ID, headers ...string) delay.Message {
	msg := delay.Message{ID: id, Key: state, Headers: map[string]string{"binary": "\x00\xff"}, Body: []byte("\xfe" + state)}
	for pair := range slices.Chunk(headers, 2) {
		msg.Headers[pair[0]] = pair[1]
	}
	return msg
}

func idAt(due time.Time) delay.ID { return delay.At(due, nil).ID }

func wholeSecondIn(d time.Duration) time.Time {
	return time.Now().Add(d + time.Second).Truncate(time.Second)
}

// handled returns the messages of the attempts that succeeded, and checks that none was early.
func handled(t *testing.T, attempts []agent.Attempt) (msgs []delay.Message) {
	t.Helper()
	for _, a := range attempts {
		assert.False(t, a.Started.Before(a.ID.Due()), "%s was early", a.Key)
		if a.Succeeded {
			msgs = append(msgs, a.Message)
		}
	}
	return msgs
}

func readsEveryState(t *testing.T, url, released, current string) {
	const topic = groupedTopic
	s := storeEveryState(t, url, released, leadTime)
	due, dead, retrying := s.due, s.dead, s.retrying
	replacedLater, revivedLater := message("replaced later", s.untouched.ID), message("revived later", delay.NamedID("d", due))

	upgraded := start(t, current, url)
	upgraded.cancel(topic, s.plain)
	upgraded.publish(topic, replacedLater, revivedLater)
	require.Greater(t, time.Until(due), 2*time.Second, "the machine was too slow to change the messages in time")
	assert.Equal(t, []string{"running", "stopped"}, upgraded.groups(topic))

	letters := upgraded.deadLetters(topic, "running")
	require.Len(t, letters, 1)
	assert.Equal(t, delay.DeadLetter{Message: dead, Attempts: 1, Error: "card declined", FailedAt: letters[0].FailedAt}, letters[0])
	assert.WithinRange(t, letters[0].FailedAt, dead.ID.Due().Add(-time.Millisecond), time.Now())
	assert.Equal(t, 1, call[int](upgraded, "Redrive", agent.Call{Topic: topic, Group: "running", IDs: []delay.ID{dead.ID}}))

	inBoth := []delay.Message{dead, retrying, s.large, s.replaced, replacedLater, s.revived, revivedLater}
	expected := map[[2]string][]delay.Message{
		{topic, "running"}: inBoth, {topic, "stopped"}: append(inBoth, s.done),
		{ungroupedTopic, "first"}: {s.kept}, {abandonedTopic, "worker"}: {s.claimed},
	}
	for to := range expected {
		upgraded.do("Consume", agent.Call{Topic: to[0], Group: to[1], IgnoreFaults: true})
	}
	for to, msgs := range expected {
		await(t, fmt.Sprint(to), func() bool { return len(handled(t, upgraded.attempts(to[0], to[1]))) >= len(msgs) })
	}
	time.Sleep(quietTime)
	for to, msgs := range expected {
		assert.ElementsMatch(t, msgs, handled(t, upgraded.attempts(to[0], to[1])), to)
	}
	for _, a := range upgraded.attempts(topic, "running") {
		if a.ID == retrying.ID {
			assert.True(t, a.Succeeded && a.Attempt == 2, "the retry came at %s as attempt %d; want %s and 2", a.Started, a.Attempt, due)
		}
	}
	stats := call[delay.Stats](upgraded, "Stats", agent.Call{Topic: topic})
	assert.EqualValues(t, 1, max(stats.Scheduled, stats.Ladder), "the distant message is all that still waits")
}

// runsSideBySide has one program create the namespace, and the other join it. Each has a group
// of its own throughout, and the group "rolling" goes from one to both to the other, and back.
func runsSideBySide(t *testing.T, url, firstProgram, secondProgram string) {
	const topic, job = "orders", "job"
	first := start(t, firstProgram, url)
	first.join(topic, "first")
	first.join(topic, "rolling")
	first.do("ServeJob", agent.Call{Topic: job})
	second := start(t, secondProgram, url)
	second.join(topic, "second")
	second.do("ServeJob", agent.Call{Topic: job})

	var expected []delay.Message
	for _, p := range [][2]*process{{first, second}, {second, first}} {
		due := wholeSecondIn(leadTime / 2)
		cancelled, replacement := message("cancelled", idAt(due)), message("replacement", delay.NamedID(fmt.Sprint(len(expected)), due))
		p[0].publish(topic, cancelled, message("replaced", replacement.ID))
		p[1].cancel(topic, cancelled)
		p[1].publish(topic, replacement)
		require.Greater(t, time.Until(due), 2*time.Second, "the machine was too slow to change the messages in time")
		expected = append(expected, replacement)
	}
	inRolling := func() []agent.Attempt {
		return append(first.attempts(topic, "rolling"), second.attempts(topic, "rolling")...)
	}
	rolling := agent.Call{Topic: topic, Group: "rolling"}
	for _, step := range []struct {
		process *process
		method  string
	}{{second, "Consume"}, {first, "Stop"}, {first, "Consume"}, {second, "Stop"}} {
		step.process.do(step.method, rolling)
		var prompt []delay.Message
		for _, publisher := range []*process{first, second} {
			msgs := mixedMessages()
			publisher.publish(topic, msgs...)
			expected, prompt = append(expected, msgs...), append(prompt, msgs[:len(msgs)/2]...)
		}
		// The other half is still on its way at the next step.
		await(t, "group rolling", func() bool { return len(unattempted(prompt, inRolling())) == 0 })
	}

	for group, p := range map[string]*process{"first": first, "second": second} {
		await(t, "group "+group, func() bool { return len(handled(t, p.attempts(topic, group))) >= len(expected) })
	}
	succeeded := func() []agent.Attempt {
		return slices.DeleteFunc(inRolling(), func(a agent.Attempt) bool { return !a.Succeeded })
	}
	await(t, "group rolling", func() bool { return len(unattempted(expected, succeeded())) == 0 })
	time.Sleep(quietTime)
	assert.ElementsMatch(t, expected, handled(t, first.attempts(topic, "first")))
	assert.ElementsMatch(t, expected, handled(t, second.attempts(topic, "second")))
	assert.Subset(t, expected, handled(t, inRolling())) // a consumer that joins or leaves may repeat a message

	sharesDeadLetters(t, topic, "first", first, second)
	sharesDeadLetters(t, topic, "second", second, first)
	sharesAJob(t, job, first, second)
}

// mixedMessages come due over five seconds, in order. Every third fails for a second.
func mixedMessages() (msgs []delay.Message) {
	for i := range 16 {
		due := time.Now().Add(time.Duration(i) * 317 * time.Millisecond)
		msg := message("plain", idAt(due))
		if i%3 == 0 {
			msg = message("retried", msg.ID, agent.RetryAtHeader, due.Add(time.Second).Format(time.RFC3339Nano))
		}
		msgs = append(msgs, msg)
	}
	return msgs
}

func sharesDeadLetters(t *testing.T, topic, group string, consumer, other *process) {
	dead := message("dead", idAt(time.Now()), agent.DeadLetterHeader, "card declined")
	other.publish(topic, dead)
	await(t, "the dead letter", func() bool {
		return slices.ContainsFunc(other.deadLetters(topic, group), func(l delay.DeadLetter) bool { return l.ID == dead.ID })
	})
	require.Equal(t, 1, call[int](other, "Redrive", agent.Call{Topic: topic, Group: group, IDs: []delay.ID{dead.ID}}))
	await(t, "the redriven message", func() bool {
		return len(slices.DeleteFunc(consumer.attempts(topic, group), func(a agent.Attempt) bool { return a.ID != dead.ID })) == 2
	})
}

// sharesAJob checks that five occurrences run once each. Both replicas have been running since well before the first.
func sharesAJob(t *testing.T, job string, first, second *process) {
	var want []delay.Message
	for due := wholeSecondIn(-3 * time.Second); len(want) < 5; due = due.Add(time.Second) {
		want = append(want, delay.Named("run", due, nil))
	}
	runs := func() []agent.Attempt {
		return slices.DeleteFunc(append(first.attempts(job, ""), second.attempts(job, "")...), func(a agent.Attempt) bool {
			return !slices.Contains(idsOf(want), a.ID)
		})
	}
	await(t, "the job's occurrences", func() bool { return len(unattempted(want, runs())) == 0 })
	time.Sleep(quietTime)
	assert.ElementsMatch(t, want, handled(t, runs()))
}
