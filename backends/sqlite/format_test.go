package sqlite

import (
	"bytes"
	"context"
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/payload"
)

// fixtureTime is when testdata/v1.db was last written. Never write it again.
// Its messages are named after their state, and the name is the body.
var fixtureTime = time.Date(2026, 12, 1, 12, 0, 0, 0, time.UTC)

func copyFixture(t *testing.T) string {
	folder := t.TempDir()
	check(t, os.CopyFS(folder, os.DirFS("testdata")))
	return filepath.Join(folder, "v1.db")
}

func wantFixtureRecord(t *testing.T, got driver.Record, name string, due time.Time) {
	t.Helper()
	content, err := payload.Decode(got.Payload)
	check(t, err)
	want := payload.Content{Key: "key", Headers: map[string]string{"h": "v"}, Body: []byte(name)}
	if diff := cmp.Diff(want, content); diff != "" || delay.ID(got.ID) != delay.NamedID(name, due) {
		t.Fatalf("want %q, got ID %s and (-want +got):\n%s", name, delay.ID(got.ID), diff)
	}
}

func TestOpensVersion1(t *testing.T) { wantFixtureContents(t, open(t, copyFixture(t), Config{})) }

func wantFixtureContents(t *testing.T, b *backend) {
	clock := stopClock(b, fixtureTime)
	billing := subscribe(t, b, "orders", "billing")
	if early := claimNow(t, billing, noLimit); len(early) != 0 {
		t.Fatalf("got %d claims before their time", len(early))
	}

	clock.advance(24 * time.Hour)
	claims := claimNow(t, billing, noLimit)
	if len(claims) != 3 {
		t.Fatalf("got %d claims, want 3: neither the cancelled, the done nor the dead", len(claims))
	}
	wantFixtureRecord(t, claims[0].Record, "claimed", fixtureTime)
	wantFixtureRecord(t, claims[1].Record, "retrying", fixtureTime)
	wantFixtureRecord(t, claims[2].Record, "waiting", clock.now())
	if retry := claims[1]; retry.Failures != 2 || !retry.NotBefore.Equal(fixtureTime.Add(time.Hour)) {
		t.Errorf("the retry has %d failures and starts at %v", retry.Failures, retry.NotBefore)
	}
	if !claims[0].Redelivered || claims[1].Redelivered || claims[2].Redelivered {
		t.Error("exactly the claim whose lease ran out must be redelivered")
	}
	wantFixtureRecord(t, fetch(t, subscribe(t, b, "mail", "first"), 1)[0].Record, "kept", fixtureTime)

	dead := deadLetters(t, b, "orders", "billing")
	if len(dead) != 1 || dead[0].Failures != 3 || dead[0].Error != "card declined" || !dead[0].FailedAt.Equal(fixtureTime) {
		t.Fatalf("got dead letters %+v", dead)
	}
	wantFixtureRecord(t, dead[0].Record, "dead", fixtureTime)
}

func TestNewerVersionIsRefusedAndLeftAlone(t *testing.T) {
	path := copyFixture(t)
	newer := outside(t, path)
	execOutside(t, newer, "PRAGMA journal_mode = DELETE; UPDATE anydelay_format SET version = 2")
	check(t, newer.Close())
	before, err := os.ReadFile(path)
	check(t, err)

	_, err = New(t.Context(), path, Config{})
	wantError(t, err, driver.ErrRefused, "newer format 2")
	after, err := os.ReadFile(path)
	check(t, err)
	files, err := os.ReadDir(filepath.Dir(path))
	check(t, err)
	if !bytes.Equal(before, after) || len(files) != 1 {
		t.Errorf("the file was changed, or side files were left: %v", files)
	}
}

func TestUpgradeByAnotherProcessStopsWrites(t *testing.T) {
	path := tempPath(t)
	b := open(t, path, Config{})
	sub := subscribe(t, b, "topic", "group")
	records := put(t, b, "topic", time.Now(), 1)
	execOutside(t, outside(t, path), "UPDATE anydelay_format SET version = 2")

	_, fetchErr := sub.Fetch(t.Context(), noLimit)
	for _, err := range []error{fetchErr, b.Put(t.Context(), "other", records), b.Cancel(t.Context(), "topic", []driver.ID{records[0].ID})} {
		wantError(t, err, driver.ErrRefused, "newer format 2")
	}
	if countRows(t, b, "anydelay_messages") != 1 || countRows(t, b, "anydelay_deliveries") != 0 {
		t.Error("the newer data was changed")
	}
}

// litter writes rows that no client would, and all of them are due.
func litter(ctx context.Context, path, namespace, topic, group string) error {
	db, err := openOutside(path)
	if err != nil {
		return err
	}
	var t, g int64
	err = db.QueryRowContext(ctx, `SELECT topic, grp FROM anydelay_topics t JOIN anydelay_groups g USING (topic)
		WHERE namespace = ? AND t.name = ? AND g.name = ?`, namespace, topic, group).Scan(&t, &g)
	if err == nil {
		now := time.Now()
		garbled, empty, orphan := newID(now.Add(time.Millisecond)), newID(now.Add(time.Millisecond)), newID(now.Add(-time.Hour))
		_, err = db.ExecContext(ctx, `BEGIN IMMEDIATE;
			INSERT INTO anydelay_messages VALUES (?1, ?3, 'garbled'), (?1, ?4, NULL), (?1, ?5, x'00'), (?1, 'text', 7);
			INSERT INTO anydelay_deliveries (topic, id, grp, ready_at, failures)
			VALUES (?1, ?6, ?2, 0, 'many'), (?1, 'text', ?2, 0, -1), (?1, 42, ?2, 0.5, 0), (-1, ?6, ?2, 0, 0);
			COMMIT`, t, g, garbled[:], empty[:], garbled[:9], orphan[:])
	}
	return errors.Join(err, db.Close())
}

func TestDamagedRowsAreSetAside(t *testing.T) {
	path, logs := tempPath(t), &logBuffer{}
	b := open(t, path, Config{Logger: logs.logger()})
	sub := subscribe(t, b, "topic", "group")
	check(t, litter(t.Context(), path, "anydelay", "topic", "group"))
	put(t, b, "topic", time.Now().Add(5*time.Millisecond), 1)

	// Damaged or missing payloads are passed on, for the core to bury.
	claims := fetch(t, sub, 4)
	var payloads []string
	for _, claim := range claims {
		payloads = append(payloads, string(claim.Payload))
	}
	if slices.Sort(payloads); !slices.Equal(payloads, []string{"", "", "garbled", "payload"}) {
		t.Errorf("got payloads %q", payloads)
	}
	settle(t, sub, driver.Outcome{Action: driver.Bury, At: time.Now()}, claims...)
	if dead := deadLetters(t, b, "topic", "group"); len(dead) != 4 {
		t.Errorf("got %d dead letters, want 4", len(dead))
	}
	if count := countRows(t, b, "anydelay_damaged"); count != 2 || !strings.Contains(logs.String(), "anydelay_damaged") {
		t.Errorf("%d rows were set aside, want 2; the log has %q", count, logs)
	}
	if wait, err := sub.untilClaimable(t.Context()); wait <= 0 || err != nil {
		t.Errorf("what is left keeps the consumer busy: wait %v, %v", wait, err)
	}
}

// A statement that scans or sorts would slow down with the number of messages.
func TestQueriesUseIndexes(t *testing.T) {
	b := open(t, tempPath(t), Config{})
	queries := map[string]string{
		"selectTopic": selectTopic, "deleteUnowed": deleteUnowed, "deleteMessage": deleteMessage, "deleteDeliveries": deleteDeliveries,
		"moveCursor": moveCursor, "selectGroupDeliveries": selectGroupDeliveries, "selectIDsBetween": selectIDsBetween,
		"deleteDelivery": deleteDelivery, "deleteGroup": deleteGroup, "deleteUnusedTopic": deleteUnusedTopic,
		"selectNextID": selectNextID, "selectReadyTimes": selectReadyTimes, "selectPastCursor": selectPastCursor, "selectReady": selectReady,
		"claimPastCursor": claimPastCursor, "claimReady": claimReady, "copyDamaged": copyDamaged,
		"selectOwned": selectOwned, "extendOwned": extendOwned, "deleteOwned": deleteOwned,
		"releaseOwned": releaseOwned, "retryOwned": retryOwned, "buryOwned": buryOwned,
		"countAfter": countAfter, "countBetween": countBetween, "countReady": countReady, "countDead": countDead,
		"selectDead": selectDead, "redriveDead": redriveDead, "deleteDead": deleteDead,
		"selectVersion": selectVersion, "deleteTimer": deleteTimer, "selectPayload": selectPayload, "replaceMessage": replaceMessage,
		"deleteUnlessDead": deleteUnlessDead, "deleteCopy": deleteCopy, "flagCopy": flagCopy, "copyForDeliveries": copyForDeliveries,
		"copiesOfID": copiesOfID, "copiesOfTimer": copiesOfTimer, "redrivenCopies": redrivenCopies, "unflagDeadCopies": unflagDeadCopies,
		"deletePause": deletePause, "selectReservation": selectReservation, "selectStarts": selectStarts, "deleteStarts": deleteStarts,
		"countRetries": countRetries, "countConsumers": countConsumers, "deleteConsumer": deleteConsumer, "selectTopics": selectTopics,
		"listScheduled": listScheduled, "listMessage": listMessage, "listDeliveries": listDeliveries,
		"listDeliveriesOfID": listDeliveriesOfID, "listSoonestRetries": listSoonestRetries,
		"selectFurther": selectFurther, "deleteFurther": deleteFurther, "copiesBetween": copiesBetween, "deleteUnusedCopies": deleteUnusedCopies,
		"selectHistory": selectHistory, "selectStamps": selectStamps[1], "selectExpiredStamps": selectExpiredStamps, "deleteStamps": deleteStamps,
		"selectMessage": selectMessage, "selectShared": selectShared, "selectDeliveries": selectDeliveries, "countDeliveries": countDeliveries,
		"setOwner": setOwner, "restoreOwned": restoreOwned, "deleteExported": deleteExported, "releaseUpTo": releaseUpTo,
		"deleteClaimed": deleteClaimed, "deleteUnusedCopiesInRange": deleteUnusedCopiesInRange, "deleteUnowedInRange": deleteUnowedInRange,
	}
	// A page must seek to where the last one ended.
	seeks := map[string]string{"listDeliveries": "(id,grp)>(?,?)", "selectDeliveries": "(id,grp)>(?,?)", "listSoonestRetries": "(retry_at,id)>(?,?)"}
	// Each search narrows by an ID, a time or a group, not by the topic alone.
	for name, query := range queries {
		plan := b.db.file.writer.query("EXPLAIN QUERY PLAN "+query, slices.Repeat([]any{int64(2)}, 10)...)
		var steps []string
		for ; plan.row != nil; plan.next() {
			steps = append(steps, plan.row.text(3))
		}
		check(t, plan.close())
		text := strings.Join(steps, "; ")
		wholeTopic := strings.Contains(text, "(topic=?)") && name != "selectTopic" && name != "deleteUnusedTopic"
		if !strings.Contains(text, "SEARCH") || !strings.Contains(text, seeks[name]) || wholeTopic || regexp.MustCompile("SCAN|TEMP B-TREE|AUTOMATIC").MatchString(text) {
			t.Errorf("%s: %s", name, text)
		}
	}
}
