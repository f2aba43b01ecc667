package sqlite

import (
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"log/slog"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/payload"
)

// testTimeout is how long a test waits for what should come at once.
const testTimeout = time.Minute

var (
	quiet   = slog.New(slog.DiscardHandler)
	noLimit = driver.Limit{Records: batchSize, Bytes: 1 << 30}
)

// fataler is what testing.T and rapid.T share.
type fataler interface {
	Helper()
	Fatalf(format string, args ...any)
}

func check(t fataler, err error) {
	if err != nil {
		t.Helper()
		t.Fatalf("%v", err)
	}
}

func tempPath(t testing.TB) string { return filepath.Join(t.TempDir(), "test.db") }

func urlOf(path string) string { return "sqlite" + strings.TrimPrefix(fileURI(path), "file") }

func open(t testing.TB, path string, config Config) *backend {
	t.Helper()
	opened, err := New(t.Context(), path, config)
	check(t, err)
	t.Cleanup(func() { check(t, opened.Close()) })
	return opened.(*backend)
}

// openUnshared opens the file as another process would, sharing nothing with later backends.
func openUnshared(t testing.TB, path string) *backend {
	b := open(t, path, Config{})
	openFiles.Lock()
	defer openFiles.Unlock()
	openFiles.list = slices.DeleteFunc(openFiles.list, func(f *file) bool { return f == b.db.file })
	return b
}

func subscribe(t fataler, b *backend, topic, group string) *subscription {
	t.Helper()
	sub, err := b.Subscribe(context.Background(), topic, group)
	check(t, err)
	return sub.(*subscription)
}

// fetch waits for count claims.
func fetch(t testing.TB, sub *subscription, count int) (claims []*driver.Claim) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), testTimeout)
	defer cancel()
	for len(claims) < count {
		more, err := sub.Fetch(ctx, driver.Limit{Records: count - len(claims), Bytes: noLimit.Bytes})
		check(t, err)
		claims = append(claims, more...)
	}
	return claims
}

// claimNow returns what can be claimed now, without waiting.
func claimNow(t fataler, sub *subscription, limit driver.Limit) []*driver.Claim {
	t.Helper()
	claims, err := sub.claim(context.Background(), limit)
	check(t, err)
	return claims
}

func settle(t testing.TB, sub *subscription, outcome driver.Outcome, claims ...*driver.Claim) {
	t.Helper()
	outcomes := make([]driver.Outcome, len(claims))
	for i, claim := range claims {
		outcomes[i], outcomes[i].Claim = outcome, claim
	}
	check(t, sub.Settle(t.Context(), outcomes))
}

func newID(due time.Time) (id driver.ID) {
	copy(id[:], lastID(due))
	rand.Read(id[7:])
	id[6] = 0x70
	return id
}

func put(t testing.TB, b *backend, topic string, due time.Time, count int) []driver.Record {
	t.Helper()
	records := make([]driver.Record, count)
	for i := range records {
		records[i] = driver.Record{ID: newID(due), Payload: []byte("payload")}
	}
	check(t, b.Put(t.Context(), topic, records))
	return records
}

// timerVersion returns a version of the timer with that name, as the core would encode it.
func timerVersion(name string, id driver.ID, body string) driver.Record {
	return driver.Record{ID: id, Timer: payload.TimerID(name), Payload: payload.Content{Body: []byte(body)}.WithTimer(name).Encode()}
}

// setTimer sets the timer named "timer".
func setTimer(t testing.TB, b *backend, topic string, due time.Time) driver.Record {
	t.Helper()
	record := timerVersion("timer", newID(due), rand.Text())
	check(t, b.Put(t.Context(), topic, []driver.Record{record}))
	return record
}

// clock stands still until it is moved.
type clock struct{ millis atomic.Int64 }

func stopClock(b *backend, at time.Time) *clock {
	c := &clock{}
	c.millis.Store(at.UnixMilli())
	b.now = c.now
	return c
}

func (c *clock) now() time.Time          { return time.UnixMilli(c.millis.Load()) }
func (c *clock) advance(d time.Duration) { c.millis.Add(d.Milliseconds()) }

// openOutside opens the file as another program would.
func openOutside(path string) (*sql.DB, error) {
	return sql.Open("sqlite", fileURI(path)+"?_busy_timeout=60000&_txlock=immediate")
}

func outside(t testing.TB, path string) *sql.DB {
	t.Helper()
	db, err := openOutside(path)
	check(t, err)
	t.Cleanup(func() { check(t, db.Close()) })
	return db
}

func execOutside(t testing.TB, db *sql.DB, query string, args ...any) {
	t.Helper()
	_, err := db.Exec(query, args...)
	check(t, err)
}

func countRows(t fataler, b *backend, from string, args ...any) (count int64) {
	t.Helper()
	check(t, b.db.read(context.Background(), func(c *conn) error {
		found, err := c.first("SELECT count(*) FROM "+from, args...)
		if err == nil {
			count = found.int(0)
		}
		return err
	}))
	return count
}

func wantNothingLeft(t fataler, b *backend) {
	t.Helper()
	for _, table := range []string{"anydelay_messages", "anydelay_deliveries", "anydelay_timers", "anydelay_copies", "anydelay_versions", "anydelay_exports"} {
		if count := countRows(t, b, table); count != 0 {
			t.Fatalf("%d rows are left in %s", count, table)
		}
	}
}

func deadLetters(t testing.TB, b *backend, topic, group string) (letters []driver.DeadLetter) {
	t.Helper()
	for letter, err := range b.DeadLetters(t.Context(), topic, group) {
		check(t, err)
		letters = append(letters, letter)
	}
	return letters
}

func wantError(t testing.TB, err, kind error, text string) {
	t.Helper()
	if !errors.Is(err, kind) || !strings.Contains(err.Error(), text) {
		t.Errorf("got error %v, want %q with %q", err, kind, text)
	}
}

// logBuffer may be read while it is written.
type logBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *logBuffer) logger() *slog.Logger { return slog.New(slog.NewTextHandler(l, nil)) }

func (l *logBuffer) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *logBuffer) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}
