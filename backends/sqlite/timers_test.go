package sqlite

import (
	"bytes"
	"errors"
	"testing"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

// addLetter retries a claim on a timer in an hour, and leaves a dead letter that was due a second ago.
func addLetter(t testing.TB, sub *subscription, claim *driver.Claim) driver.Record {
	t.Helper()
	now := sub.backend.now()
	letter := timerVersion("timer", newID(now.Add(-time.Second)), "letter")
	settle(t, sub, driver.Outcome{
		Action: driver.Retry, At: now.Add(time.Hour),
		Letter: &driver.DeadLetter{Record: letter, Failures: 3, Error: "gave up", FailedAt: now},
	}, claim)
	return letter
}

// useEverything gives the group "group" a row in each of the added tables.
func useEverything(t testing.TB, b *backend, topic string) {
	t.Helper()
	const group = "group"
	sub, now := subscribe(t, b, topic, group), b.now()
	setTimer(t, b, topic, now)
	settle(t, sub, driver.Outcome{Action: driver.Bury, At: now}, fetch(t, sub, 1)...)
	setTimer(t, b, topic, now)
	check(t, b.db.write(t.Context(), func(c *conn) error { // as an interrupted move can leave them
		found, err := b.findTopic(c, topic)
		id := newID(now)
		return errors.Join(err, c.exec(insertFurther, found.key, id[:], id[:]), c.exec(upsertExport, found.key, id[:], newOwner(), int64(0)))
	}))
	_, err := b.Reserve(t.Context(), topic, group, driver.Reservation{From: now, Latest: now, Span: time.Second})
	check(t, err)
	check(t, b.SaveStarts(t.Context(), topic, group, "consumer", []byte("entry")))
	check(t, b.SetPaused(t.Context(), topic, group, true))
}

func wantRowsInEach(t testing.TB, b *backend, tables []string, want int64) {
	t.Helper()
	for _, table := range tables {
		if got := countRows(t, b, table); got != want {
			t.Errorf("%s has %d rows, want %d", table, got, want)
		}
	}
}

func wantOnly(t testing.TB, claims []*driver.Claim, want driver.Record) *driver.Claim {
	t.Helper()
	if len(claims) != 1 || claims[0].ID != want.ID || !bytes.Equal(claims[0].Payload, want.Payload) {
		t.Fatalf("got %d claims, want just %q: %+v", len(claims), want.Payload, claims)
	}
	return claims[0]
}

func TestTimersDeadLettersReachNoOtherGroup(t *testing.T) {
	t.Parallel()
	b := open(t, tempPath(t), Config{})
	clock := stopClock(b, fixtureTime)
	ahead, behind := subscribe(t, b, "topic", "ahead"), subscribe(t, b, "topic", "behind")
	clock.advance(time.Minute)
	replaced := setTimer(t, b, "topic", clock.now())
	settle(t, ahead, driver.Outcome{Action: driver.Bury, At: clock.now()}, fetch(t, ahead, 1)...)
	current := setTimer(t, b, "topic", clock.now())
	letter := addLetter(t, ahead, fetch(t, ahead, 1)[0])

	stats, err := b.Stats(t.Context(), "topic")
	check(t, err)
	if stats.Groups[0] != (driver.GroupStats{Name: "ahead", Dead: 2, Retrying: 1}) || stats.Groups[1] != (driver.GroupStats{Name: "behind", Due: 1}) {
		t.Errorf("got %+v", stats)
	}
	for _, dead := range []driver.Record{replaced, letter} {
		_, err := b.Redrive(t.Context(), "topic", "ahead", []driver.ID{dead.ID})
		check(t, err)
		settle(t, ahead, driver.Outcome{Action: driver.Bury, At: clock.now()}, wantOnly(t, claimNow(t, ahead, noLimit), dead))
	}
	wantOnly(t, claimNow(t, behind, noLimit), current)

	check(t, b.DeleteGroup(t.Context(), "topic", "behind"))
	check(t, b.DeleteGroup(t.Context(), "topic", "ahead"))
	wantNothingLeft(t, b)
}

func TestSettingATimerWithdrawsRedrivenLettersUnlessTheyDiedAgain(t *testing.T) {
	t.Parallel()
	b := open(t, tempPath(t), Config{})
	clock, sub := stopClock(b, fixtureTime), subscribe(t, b, "topic", "group")
	setTimer(t, b, "topic", clock.now())
	var letters []driver.ID
	for range 3 {
		clock.advance(time.Hour)
		letters = append(letters, addLetter(t, sub, fetch(t, sub, 1)[0]).ID)
	}
	_, err := b.Redrive(t.Context(), "topic", "group", letters)
	check(t, err)
	claims := fetch(t, sub, 2)
	died, running := claims[0], claims[1]
	settle(t, sub, driver.Outcome{Action: driver.Bury, At: clock.now()}, died)

	setTimer(t, b, "topic", clock.now().Add(time.Hour))
	if statuses, err := sub.Renew(t.Context(), []*driver.Claim{running}); err != nil || statuses[0] != driver.Withdrawn {
		t.Errorf("the running letter is %v: %v", statuses, err)
	}
	if dead := deadLetters(t, b, "topic", "group"); len(dead) != 1 || dead[0].ID != died.ID || !bytes.Equal(dead[0].Payload, died.Payload) {
		t.Errorf("got dead letters %+v, want the one that died again", dead)
	}
	wantRowsInEach(t, b, []string{"anydelay_deliveries", "anydelay_copies"}, 1)
}

// firstRelease changes the file with the statements of the first release.
type firstRelease struct {
	*testing.T
	b *backend
}

func (r firstRelease) exec(query string, args ...any) {
	r.Helper()
	check(r, r.b.db.write(r.Context(), func(c *conn) error { return c.exec(query, args...) }))
}

func (r firstRelease) claim() {
	r.exec("UPDATE anydelay_deliveries SET ready_at = ?, owner = 77", r.b.now().Add(r.b.lease).UnixMilli())
}

func (r firstRelease) retry() {
	r.exec("UPDATE anydelay_deliveries SET owner = NULL, ready_at = ?1, retry_at = ?1, failures = 1", r.b.now().UnixMilli())
}

func TestTimerThatTheFirstReleasePutsBack(t *testing.T) {
	t.Parallel()
	b := open(t, tempPath(t), Config{})
	clock, old, sub := stopClock(b, fixtureTime), firstRelease{t, b}, subscribe(t, b, "topic", "group")
	version := setTimer(t, b, "topic", clock.now())
	settle(t, sub, driver.Outcome{Action: driver.Retry, At: clock.now(), Failures: 1, Error: "failed", Note: "note"}, fetch(t, sub, 1)...)

	old.claim()
	old.retry()
	claim := wantOnly(t, claimNow(t, sub, noLimit), version)
	if claim.Error != "failed" || string(claim.Note) != "note" || claim.Redelivered {
		t.Errorf("after its retry, got %+v", claim)
	}
	settle(t, sub, driver.Outcome{Action: driver.Release}, claim)

	old.claim()
	clock.advance(b.lease)
	if claim = wantOnly(t, claimNow(t, sub, noLimit), version); !claim.Redelivered || string(claim.Note) != "note" {
		t.Errorf("after its death, got %+v", claim)
	}
	settle(t, sub, driver.Outcome{Action: driver.Release}, claim)

	old.claim()
	version = setTimer(t, b, "topic", clock.now().Add(time.Second))
	clock.advance(time.Second)
	old.retry()
	settle(t, sub, driver.Outcome{Action: driver.Done}, wantOnly(t, claimNow(t, sub, noLimit), version))
	wantNothingLeft(t, b)
}

func TestRowsThatTheFirstReleaseLeavesAreHarmless(t *testing.T) {
	t.Parallel()
	b := open(t, tempPath(t), Config{})
	useEverything(t, b, "topic")
	firstRelease{t, b}.exec("DELETE FROM anydelay_deliveries; DELETE FROM anydelay_messages; DELETE FROM anydelay_groups")

	sub := subscribe(t, b, "topic", "group")
	version := setTimer(t, b, "topic", time.Now())
	wantOnly(t, claimNow(t, sub, noLimit), version)
	if dead := deadLetters(t, b, "topic", "group"); len(dead) != 0 {
		t.Errorf("the new group has dead letters: %+v", dead)
	}
	check(t, b.DeleteGroup(t.Context(), "topic", "group"))
	wantRowsInEach(t, b, addedTables, 0)
}
