package sqlite

import (
	"testing"
	"time"

	sqlite3 "modernc.org/sqlite/lib"

	"github.com/anydelay/anydelay/delay/driver"
)

func TestDeleteGroupDeletesALongBacklog(t *testing.T) {
	b := open(t, tempPath(t), Config{})
	sub := subscribe(t, b, "topic", "old")
	for range deleteBatchSize/batchSize + 1 {
		put(t, b, "topic", time.Now(), batchSize)
	}
	fetch(t, sub, 10)
	put(t, b, "topic", time.Now().Add(time.Hour), 1)

	// What an interrupted deletion leaves is still the old group's.
	check(t, b.db.write(t.Context(), func(c *conn) error {
		topic, g, err := b.findGroup(c, "topic", "old")
		check(t, err)
		gone, err := topic.deleteGroupBatch(c, g, time.Now())
		if gone {
			t.Error("one transaction deleted more than its bound")
		}
		return err
	}))
	if stats, err := b.Stats(t.Context(), "topic"); err != nil || stats.Kept != 0 || stats.Groups[0].Due != batchSize {
		t.Errorf("halfway, got %+v, %v", stats, err)
	}

	check(t, b.DeleteGroup(t.Context(), "topic", "old"))
	if claims := claimNow(t, subscribe(t, b, "topic", "new"), noLimit); len(claims) != 0 {
		t.Errorf("a new first group got %d of the old one's messages", len(claims))
	}
	if count := countRows(t, b, "anydelay_messages"); count != 1 {
		t.Errorf("%d messages are left, want the one that is not due", count)
	}
}

func TestDeletingTheLastGroupLeavesNoRow(t *testing.T) {
	b := open(t, tempPath(t), Config{})
	sub := subscribe(t, b, "topic", "group")
	put(t, b, "topic", time.Now(), 2)
	claims := fetch(t, sub, 1)
	check(t, b.DeleteGroup(t.Context(), "topic", "group"))
	wantNothingLeft(t, b)
	if count := countRows(t, b, "anydelay_topics"); count != 0 {
		t.Errorf("%d topics are left", count)
	}

	// A consumer that was not stopped first learns why it gets no more.
	settle(t, sub, driver.Outcome{Action: driver.Retry, At: time.Now()}, claims...)
	_, err := sub.Fetch(t.Context(), noLimit)
	wantError(t, err, driver.ErrNoGroup, `"group"`)
	wantNothingLeft(t, b)
}

func TestDeadLettersSpanPagesAndBatches(t *testing.T) {
	b := open(t, tempPath(t), Config{})
	sub := subscribe(t, b, "topic", "group")
	for range 2 {
		put(t, b, "topic", time.Now(), pageRows+1)
		settle(t, sub, driver.Outcome{Action: driver.Bury}, fetch(t, sub, pageRows+1)...)
	}
	var ids []driver.ID
	for _, letter := range deadLetters(t, b, "topic", "group") {
		ids = append(ids, letter.ID)
	}
	count, err := b.Discard(t.Context(), "topic", "group", ids)
	if want := 2 * (pageRows + 1); len(ids) != want || count != want || err != nil {
		t.Errorf("listed %d and discarded %d of %d: %v", len(ids), count, want, err)
	}
	wantNothingLeft(t, b)
}

func TestRetriesAndFirstAttemptsComeInOrderOfTime(t *testing.T) {
	b := open(t, tempPath(t), Config{})
	clock := stopClock(b, time.Now())
	sub := subscribe(t, b, "topic", "group")
	retried := put(t, b, "topic", clock.now(), 1)
	settle(t, sub, driver.Outcome{Action: driver.Retry, At: clock.now().Add(2 * time.Second)}, fetch(t, sub, 1)...)
	before := put(t, b, "topic", clock.now().Add(time.Second), 1)
	after := put(t, b, "topic", clock.now().Add(3*time.Second), 1)

	clock.advance(time.Minute)
	for i, want := range []driver.ID{before[0].ID, retried[0].ID, after[0].ID} {
		if fetch(t, sub, 1)[0].ID != want {
			t.Errorf("claim %d is out of order", i)
		}
	}
}

func TestFullDiskFailsWholeAndRecovers(t *testing.T) {
	b := open(t, tempPath(t), Config{Logger: quiet})
	records := []driver.Record{{ID: newID(time.Now())}, {ID: newID(time.Now().Add(time.Millisecond)), Payload: make([]byte, 100<<10)}}
	check(t, b.db.file.writer.exec("PRAGMA max_page_count = 20"))
	if err := b.Put(t.Context(), "topic", records); resultCode(err) != sqlite3.SQLITE_FULL {
		t.Fatalf("got %v, want a full disk", err)
	}
	wantNothingLeft(t, b)

	check(t, b.db.file.writer.exec("PRAGMA max_page_count = 1000"))
	check(t, b.Put(t.Context(), "topic", records))
	fetch(t, subscribe(t, b, "topic", "group"), 2)
}
