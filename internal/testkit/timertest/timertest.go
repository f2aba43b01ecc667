// Package timertest tests the log engine's timers on a real broker. It covers what
// the conformance suite cannot reach, such as timers that outlast their marks.
package timertest

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/anydelay/anydelay/delay/driver"
)

// Run runs the tests in one namespace of their own, whose URL it asks for, and removes that afterwards.
func Run(t *testing.T, urlOf func(namespace string) string) {
	url, used := urlOf(newName()), driver.Usage{Groups: []string{group}}
	t.Cleanup(func() {
		f := open(t, url, "")
		f.retry(func() error { return f.backend.RemoveNamespace(f.ctx, used) })
	})
	for name, test := range map[string]func(*fixture){
		"LastCallWins":                  lastCallWins,
		"DeadLettersOutliveReplacement": deadLettersOutliveReplacement,
		"RetryKeepsErrorNoteAndLetter":  retryKeepsErrorNoteAndLetter,
	} {
		topic := newName()
		used.Topics = append(used.Topics, topic)
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(open(t, url, topic))
		})
	}
}

func lastCallWins(f *fixture) {
	again, own, cancelled := version("again", 0, "again"), version("own", 0, "own"), version("cancelled", 0, "cancelled")
	f.put(version("sooner", 3*time.Second, "old"), version("later", 0, "old"), version("own", 0, "old"), again, cancelled, version("back", 0, "old"))
	f.put(version("sooner", 0, "old"), version("sooner", 0, "sooner"), version("later", 3*time.Second, "later"), again, own)
	f.cancel(own.ID, cancelled.Timer, version("back", 0, "").Timer)
	f.put(version("back", 0, "back"))

	c := open(f.T, f.url, f.topic).subscribe()
	claims := c.expect("sooner", "later", "again", "back")
	f.put(version("sooner", time.Hour, "replacement"))
	require.Equal(f, driver.Withdrawn, c.status(claims["sooner"]))
	require.Equal(f, driver.Held, c.status(claims["later"]))
	c.settle(retry(claims["sooner"], 0))
	c.expectNoneFor(3 * time.Second)
}

func deadLettersOutliveReplacement(f *fixture) {
	c := f.subscribe()
	kept, cancelled := version("kept", 0, "kept"), version("cancelled", 0, "cancelled")
	f.put(kept, cancelled, version("running", 0, "running"))
	claims := c.expect("kept", "cancelled", "running")
	f.put(version("running", time.Hour, "replacement"))
	c.settle(bury(claims["kept"]), bury(claims["cancelled"]), bury(claims["running"]))
	f.put(version("kept", time.Hour, "replacement"), version("cancelled", time.Hour, "replacement"))
	require.Equal(f, []string{"cancelled", "kept"}, f.deadBodies())
	f.cancel(cancelled.Timer)
	require.Equal(f, []string{"kept"}, f.deadBodies())

	count, err := f.backend.Redrive(f.ctx, f.topic, group, []driver.ID{kept.ID, cancelled.ID})
	require.NoError(f, err)
	require.Equal(f, 1, count)
	redriven := c.expect("kept")["kept"]
	require.Empty(f, redriven.Error)
	c.settle(retry(redriven, 0))
	retried := c.expect("kept")["kept"]
	f.put(version("kept", time.Hour, "replacement"))
	require.Equal(f, driver.Withdrawn, c.status(retried))
}

func retryKeepsErrorNoteAndLetter(f *fixture) {
	c := f.subscribe()
	schedule := version("s", 0, "schedule")
	f.put(schedule)
	outcome := retry(c.expect("schedule")["schedule"], 0)
	outcome.Error, outcome.Note = "refused", []byte{0xff, 0, 1}
	outcome.Letter = &driver.DeadLetter{Record: version("s", 0, "occurrence"), Failures: 3, Error: "gave up", FailedAt: in(0)}
	c.settle(outcome)

	next := c.expect("schedule")["schedule"]
	require.Equal(f, outcome.Error, next.Error)
	require.Equal(f, outcome.Note, next.Note)
	require.Equal(f, []string{"occurrence"}, f.deadBodies())
	f.cancel(schedule.Timer)
	require.Equal(f, driver.Withdrawn, c.status(next))
	require.Empty(f, f.deadBodies())
}
