package redis

import (
	"context"
	"io"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
)

func timerID(name string) driver.ID { return driver.ID(delay.TimerID(name)) }

// versionIn is recordIn for a version of a timer.
func versionIn(name string, d time.Duration, text string) driver.Record {
	record := recordIn(d, text)
	record.Timer = timerID(name)
	return record
}

// retryWithLetter is a retry at once, with a note.
func retryWithLetter(letter driver.Record) driver.Outcome {
	now := time.UnixMilli(time.Now().UnixMilli())
	return driver.Outcome{
		Action: driver.Retry, At: now, Note: "next",
		Letter: &driver.DeadLetter{Record: letter, Failures: 3, Error: "gave up", FailedAt: now},
	}
}

func letterIDs(letters []driver.DeadLetter) (ids []driver.ID) {
	for _, letter := range letters {
		ids = append(ids, letter.ID)
	}
	return ids
}

// runTimerScripts takes the timer "chat", which is all that waits, through a letter, a takeover and a cancel. It puts nothing.
func (r *fixture) runTimerScripts(sub driver.Subscription) {
	letter := versionIn("chat", -time.Hour, "letter")
	r.settle(sub, retryWithLetter(letter), r.fetch(sub, 1)...)
	_, err := r.Redrive(r.ctx, testTopic, "g", []driver.ID{letter.ID})
	check(r.t, err)
	r.fetch(sub, 2)
	r.expireLeases("g")
	next := r.subscribe("g")
	claims := r.fetch(next, 2)
	r.wantPayloads(claims, "letter", "timer")
	if !claims[0].Redelivered || string(claims[0].Note)+string(claims[1].Note) != "next" {
		r.t.Fatalf("claims = %+v and %+v, want them redelivered, and one note", claims[0], claims[1])
	}
	r.cancel(timerID("chat"))
	r.wantStatuses(next, claims, driver.Withdrawn, driver.Withdrawn)
	r.settle(next, done, claims...)
}

func TestResentPutDoesNotBringBackAReplacedVersion(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	sub := r.subscribe("g")
	var loseReply atomic.Bool
	loseReply.Store(true)
	r.useHook(func(ctx context.Context, cmd goredis.Cmder, next goredis.ProcessHook) error {
		if err := next(ctx, cmd); !isPut(cmd) || !ran(cmd) || !loseReply.Swap(false) {
			return err
		}
		return io.ErrUnexpectedEOF
	})
	partial := wantPartial(t, r.Put(r.ctx, testTopic, []driver.Record{versionIn("chat", 0, "old")}))
	r.put(versionIn("chat", 0, "new"))
	check(t, partial.Resume(r.ctx, 0, 1))
	claims := r.fetch(sub, 1)
	r.wantPayloads(claims, "new")
	r.settle(sub, done, claims...)
	check(t, partial.Resume(r.ctx, 0, 1))
	r.wantKeys("meta", "producers")
}

func TestScriptsStayBoundedWithThousandsOfLetters(t *testing.T) {
	t.Parallel()
	const letters, redriven = 4500, 2200
	r := newFixture(t)
	sub := r.subscribe("g").(*subscription)
	r.put(versionIn("chat", 0, "first"), versionIn("other", time.Hour, "other"))
	claim := r.fetch(sub, 1)[0]
	var steps []step
	var ids []driver.ID
	for range letters {
		outcome := retryWithLetter(versionIn("chat", -time.Hour, "letter"))
		outcome.Claim = claim
		steps, ids = append(steps, letterStep(outcome, receiptOf(claim).lease.token)), append(ids, outcome.Letter.ID)
	}
	check(t, sub.settle(r.ctx, steps))

	stored := func() int64 { return r.raw.HLen(r.ctx, r.prefix+"payloads").Val() }
	scripts := 0
	r.useHook(func(ctx context.Context, cmd goredis.Cmder, next goredis.ProcessHook) error {
		before := stored()
		err := next(ctx, cmd)
		if deleted := before - stored(); deleted > maxBatch+1 {
			t.Errorf("one script deleted %d messages", deleted)
		}
		if ran(cmd) {
			scripts++
		}
		return err
	})
	if r.put(versionIn("chat", time.Hour, "second")); scripts != 1 || stored() != letters+2 {
		t.Fatalf("replacing took %d scripts, and left %d messages", scripts, stored())
	}
	if n, err := r.Redrive(r.ctx, testTopic, "g", ids[:redriven]); n != redriven {
		t.Fatalf("redrove %d: %v", n, err)
	}
	r.put(versionIn("chat", time.Hour, "third"))
	r.wantDue(0)
	if dead := len(r.deadLetters("g")); dead != letters-redriven || stored() != int64(dead)+2 {
		t.Fatalf("%d dead letters are left, and %d messages in all", dead, stored())
	}
	r.cancel(timerID("chat"))
	if left := r.raw.HVals(r.ctx, r.prefix+"payloads").Val(); !slices.Equal(left, []string{"other"}) {
		t.Fatalf("%d messages are left, want the other timer's", len(left))
	}
	r.cancel(timerID("other"))
	r.settle(sub, done, claim)
	r.wantKeys("meta", "producers")
}

func TestLargeLettersAreSettledAndClaimedInParts(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	sub := r.subscribe("g")
	for _, name := range strings.Split("abcdef", "") {
		r.put(versionIn(name, 0, name))
	}
	var outcomes []driver.Outcome
	for _, claim := range r.fetch(sub, 6) {
		outcome := retryWithLetter(versionIn(string(claim.Payload), -time.Hour, strings.Repeat("x", settleBytes/2)))
		outcome.Claim, outcome.At = claim, outcome.At.Add(time.Hour)
		outcomes = append(outcomes, outcome)
	}
	r.useHook(func(ctx context.Context, cmd goredis.Cmder, next goredis.ProcessHook) error {
		if size := len(cmd.String()); size > 2*settleBytes {
			t.Errorf("a script has %d bytes", size)
		}
		return next(ctx, cmd)
	})
	check(t, sub.Settle(r.ctx, outcomes))
	if n, err := r.Redrive(r.ctx, testTopic, "g", letterIDs(r.deadLetters("g"))); n != 6 {
		t.Fatalf("redrove %d: %v", n, err)
	}
	if claims, err := sub.Fetch(r.ctx, driver.Limit{Records: 6, Bytes: 1000}); len(claims) != 1 {
		t.Errorf("got %d claims (%v), want the one that fills the room", len(claims), err)
	}
}

// cancelAsFirstRelease deletes a message from the keys that the first release knows.
func (r *fixture) cancelAsFirstRelease(id driver.ID) {
	for _, key := range []string{"scheduled", "group:g:queue", "group:g:claimed", "group:g:dead"} {
		check(r.t, r.raw.ZRem(r.ctx, r.prefix+key, id[:]).Err())
	}
	for _, key := range []string{"payloads", "group:g:failures"} {
		check(r.t, r.raw.HDel(r.ctx, r.prefix+key, string(id[:])).Err())
	}
}

func TestWhatTheFirstReleaseLeavesOfATimerIsHarmless(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	sub := r.subscribe("g")
	first, letter := versionIn("chat", 0, "first"), versionIn("chat", -time.Hour, "letter")
	r.put(first)
	r.settle(sub, retryWithLetter(letter), r.fetch(sub, 1)...)
	r.cancelAsFirstRelease(first.ID)
	r.cancelAsFirstRelease(letter.ID)

	r.put(first)
	claims := r.fetch(sub, 1)
	if got := attemptsOf(claims[0]); got != (attempts{}) {
		t.Errorf("a new message comes after %+v", got)
	}
	r.cancelAsFirstRelease(first.ID)
	r.settle(sub, done, claims...)

	r.put(versionIn("chat", 0, "second"))
	claims = r.fetch(sub, 1)
	r.wantPayloads(claims, "second")
	r.settle(sub, done, claims...)
	r.cancel(timerID("chat"))
	r.wantKeys("meta", "producers")
}
