package timertest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine"
	"github.com/anydelay/anydelay/internal/logengine/marks"
)

// checksGroup is the group of [logengine.CheckTopic].
const checksGroup = "checks"

func longTimersAreCheckedOnTheirWay(f *fixture) {
	const long = 2*span + time.Second
	c := f.subscribe()
	kept, cancelled := version("kept", long, "kept"), version("cancelled", long, "cancelled")
	f.put(version("replaced", long, "old"), kept, version("near", 0, "near"), cancelled, version("postponed", 0, "old"))
	f.put(version("replaced", 0, "sooner"), version("postponed", long, "postponed"))
	f.cancel(cancelled.Timer)

	claim := c.expect("near", "sooner", "kept", "postponed")["kept"]
	require.Equal(f, kept.ID, claim.ID)
	require.True(f, checkedAt(claim).After(kept.ID.Due().Add(-long+time.Second)), "its marks are needed only from its last check on")
	c.expectNoneFor(time.Second)
}

// checkedAt returns the time from which a claim depends on the marks of its timer.
func checkedAt(claim *driver.Claim) time.Time {
	return claim.Receipt.(logengine.Delivery).Record().Version().Since
}

func longSnoozeReachesOnlyItsOwnGroup(f *fixture) {
	const long = 3 * span
	c := f.subscribe()
	f.put(version("old group", 0, "old group"))
	c.settle(retry(c.expect("old group")["old group"], long))
	c.close()
	f.retry(func() error { return f.backend.DeleteGroup(f.ctx, f.topic, group) })

	c = f.subscribe()
	f.put(version("kept", 0, "kept"), version("replaced", 0, "replaced"))
	claims := c.expect("kept", "replaced")
	snooze := retry(claims["kept"], long)
	snooze.Failures, snooze.Error, snooze.Note = 2, "refused", "note"
	c.settle(snooze, retry(claims["replaced"], long))
	f.put(version("replaced", 10*365*24*time.Hour, "replacement"))

	claim := c.expect("kept")["kept"]
	require.Equal(f, snooze, driver.Outcome{Claim: snooze.Claim, Action: driver.Retry, At: claim.NotBefore, Failures: claim.Failures, Error: claim.Error, Note: string(claim.Note)})
	require.True(f, checkedAt(claim).After(snooze.At.Add(-long+time.Second)))
	c.expectNoneFor(time.Second)
}

// cancelledLettersAreDeleted cancels only once the first check is past, so it takes a later one.
func cancelledLettersAreDeleted(f *fixture) {
	c := f.subscribe()
	cancelled := version("cancelled", 0, "cancelled")
	f.put(cancelled, version("kept", 0, "kept"))
	claims := c.expect("cancelled", "kept")
	c.settle(bury(claims["cancelled"]), bury(claims["kept"]))
	c.expectNoneFor(span + 2*time.Second)
	f.cancel(cancelled.Timer)
	countLetters := f.letterCounter()
	f.retry(func() error {
		if stored, err := countLetters(); err != nil || stored != 1 {
			return cmp.Or(err, fmt.Errorf("%d letters are stored", stored))
		}
		return nil
	})
	require.Equal(f, []string{"kept"}, f.deadBodies())
}

func foreignChecksAreSetAside(f *fixture) {
	f.subscribe()
	foreign := version("foreign", 0, "foreign")
	f.put(version("long", 2*span, "long")) // which creates the checks' group
	f.retry(func() error { return f.backend.Put(f.ctx, logengine.CheckTopic, []driver.Record{{ID: foreign.ID}}) })
	f.retry(func() error {
		for letter, err := range f.backend.DeadLetters(f.ctx, logengine.CheckTopic, checksGroup) {
			require.Equal(f, foreign.ID, letter.ID, "the error is %v", err)
			return nil
		}
		return errors.New("there is no dead letter")
	})
}

func relayChecksTimers(f *fixture) {
	f.put(version("relayed", span+2*time.Second, "relayed"))
	ctx, stop := context.WithCancel(f.ctx)
	var relaying sync.WaitGroup
	defer relaying.Wait()
	defer stop()
	relaying.Go(func() { assert.NoError(f, f.namespace.RunRelay(ctx, f.namespace.url, f.logger)) })
	f.retry(func() error {
		if stats, err := f.backend.Stats(f.ctx, f.topic); err != nil || stats.Kept == 0 {
			return cmp.Or(err, errors.New("the timer has not come due"))
		}
		return nil
	})
}

func lateConsumerHeedsTheMarks(f *fixture) {
	const long = span + time.Second
	cancelled := version("cancelled", long, "cancelled")
	f.put(version("replaced", long, "old"), version("kept", long, "kept"), version("near", time.Second, "old"), cancelled)
	f.put(version("replaced", long, "replacement"), version("near", marks.TimerSpan, "far"))
	f.cancel(cancelled.Timer)
	time.Sleep(time.Until(cancelled.ID.Due()))
	c := f.another().subscribe()
	c.expect("kept", "replacement")
	c.expectNoneFor(time.Second)
}
