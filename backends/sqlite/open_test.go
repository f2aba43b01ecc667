package sqlite

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/anydelay/anydelay/delay/driver"
)

func TestURLNamesTheFile(t *testing.T) {
	folder := t.TempDir()
	t.Chdir(folder)
	rooted := strings.TrimPrefix(fileURI(folder), "file://")
	files := map[string]string{
		"sqlite:relative.db":                            "relative.db",
		"SQLite:./dotted.db?lease=2s":                   "dotted.db",
		"sqlite:" + rooted + "/one.db":                  "one.db",
		"sqlite://" + rooted + "/three.db":              "three.db",
		"sqlite:file:prefix.db":                         "prefix.db",
		"sqlite:file://" + rooted + "/uri.db":           "uri.db",
		"sqlite:file://localhost" + rooted + "/host.db": "host.db",
		"sqlite:with space.db":                          "with space.db",
		"sqlite:with%20escape%23%2541.db":               "with escape#%41.db",
		"sqlite:bare#hash+é@.db?lease=1h0m":             "bare#hash+é@.db",
	}
	if runtime.GOOS != "windows" {
		files["sqlite:what%3Fmode=memory"] = "what?mode=memory"
	}
	for url, name := range files {
		b, err := driver.Open(t.Context(), url, nil)
		check(t, err)
		check(t, b.Close())
		if info, err := os.Stat(filepath.Join(folder, name)); err != nil || info.Size() == 0 {
			t.Errorf("%s did not write %q: %v", url, name, err)
		}
	}
}

func TestURLParameters(t *testing.T) {
	for params, want := range map[string]Config{
		"":                          {Namespace: "anydelay", Lease: 15 * time.Second},
		"?namespace=shop&lease=90s": {Namespace: "shop", Lease: 90 * time.Second},
	} {
		opened, err := driver.Open(t.Context(), urlOf(tempPath(t))+params, nil)
		check(t, err)
		if b := opened.(*backend); b.namespace != want.Namespace || b.lease != want.Lease {
			t.Errorf("%q gives namespace %q and lease %v", params, b.namespace, b.lease)
		}
		check(t, opened.Close())
	}
}

func TestWrongURLIsExplained(t *testing.T) {
	t.Chdir(t.TempDir())
	notes := strings.Repeat("These are not the tables you are looking for.\n", 50)
	check(t, os.WriteFile("notes.txt", []byte(notes), 0o600))
	check(t, os.Mkdir("folder", 0o700))
	for url, text := range map[string]string{
		"sqlite:":                   "path is empty",
		"sqlite://":                 "path is empty",
		"sqlite:?lease=5s":          "path is empty",
		"sqlite::memory:":           `use the broker URL "memory:"`,
		"sqlite:///:memory:":        `use the broker URL "memory:"`,
		"sqlite:file::memory:":      `use the broker URL "memory:"`,
		"sqlite:file:":              "path is empty",
		"sqlite://a.db":             "has no host",
		"sqlite://data/a.db":        "has no host",
		"sqlite:missing/a.db":       "does not exist",
		"sqlite:folder":             "names a folder",
		"sqlite:new/":               "names a folder",
		"sqlite:notes.txt":          "is not a SQLite database",
		"sqlite:100%.db":            "write it as %25",
		"sqlite:nul%00.db":          "unusable",
		"sqlite:a.db?mode=ro":       "known parameters: lease, namespace",
		"sqlite:a.db?lease=1ms":     "not a duration from 2s",
		"sqlite:a.db?namespace=a/b": "namespace",
	} {
		_, err := driver.Open(t.Context(), url, nil)
		wantError(t, err, driver.ErrInvalid, text)
	}
	for text, config := range map[string]Config{"lease": {Lease: -time.Second}, "namespace": {Namespace: "a b"}} {
		_, err := New(t.Context(), "a.db", config)
		wantError(t, err, driver.ErrInvalid, text)
	}

	files, err := os.ReadDir(".")
	check(t, err)
	if after, err := os.ReadFile("notes.txt"); len(files) != 2 || string(after) != notes {
		t.Errorf("a refused URL left its mark: %v, %v", files, err)
	}
}

func TestTruncatedFileIsExplained(t *testing.T) {
	path := copyFixture(t)
	check(t, os.Truncate(path, 1024))
	_, err := New(t.Context(), path, Config{})
	wantError(t, err, driver.ErrRefused, "is damaged")
}

func TestSharesAFileWithOtherTables(t *testing.T) {
	path := tempPath(t)
	own := outside(t, path)
	execOutside(t, own, `PRAGMA user_version = 7;
		CREATE TABLE messages (id INTEGER PRIMARY KEY AUTOINCREMENT, body); INSERT INTO messages (body) VALUES ('mine')`)

	b := open(t, path, Config{})
	put(t, b, "topic", time.Now(), 3)
	execOutside(t, own, "ANALYZE; VACUUM") // renumbers rows, and changes the schema under prepared statements
	sub := subscribe(t, b, "topic", "group")
	settle(t, sub, driver.Outcome{Action: driver.Done}, fetch(t, sub, 3)...)
	wantNothingLeft(t, b)

	var body string
	var version int
	check(t, own.QueryRow("SELECT body, user_version FROM messages, pragma_user_version").Scan(&body, &version))
	others := countRows(t, b, `sqlite_schema WHERE tbl_name NOT GLOB 'anydelay_*' AND tbl_name NOT GLOB 'sqlite_*'`)
	if body != "mine" || version != 7 || others != 1 {
		t.Errorf("got body %q, user_version %d, and %d tables without the prefix", body, version, others)
	}
}

func TestBackupCanBeOpened(t *testing.T) {
	path, backup := tempPath(t), tempPath(t)
	put(t, open(t, path, Config{}), "topic", time.Now(), 3)
	execOutside(t, outside(t, path), "VACUUM INTO ?", backup)
	fetch(t, subscribe(t, open(t, backup, Config{}), "topic", "group"), 3)
}

// No test can cut the power. This one checks that the file synced is the WAL
// that SQLite writes, and that no durable call succeeds without the sync.
func TestDurableCallsSyncTheWAL(t *testing.T) {
	path := tempPath(t)
	b := open(t, path, Config{})
	sub := subscribe(t, b, "topic", "group")
	before, err := b.db.file.wal.Stat()
	check(t, err)
	records := put(t, b, "topic", time.Now(), 1)
	if after, err := b.db.file.wal.Stat(); err != nil || after.Size() <= before.Size() {
		t.Fatalf("a commit did not go to the file that is synced: %v", err)
	}

	log := b.db.file.wal
	defer func() { b.db.file.wal = log }()
	b.db.file.wal, err = os.Open(log.Name())
	check(t, err)
	check(t, b.db.file.wal.Close())
	ctx := t.Context()
	last := func(_ any, err error) error { return err }
	for _, err := range []error{
		b.Put(ctx, "topic", records),
		b.Cancel(ctx, "topic", []driver.ID{newID(time.Now())}),
		last(b.Subscribe(ctx, "topic", "other")),
		b.SetPaused(ctx, "topic", "other", true),
		last(b.Redrive(ctx, "topic", "group", nil)),
		last(b.Discard(ctx, "topic", "group", nil)),
		sub.Close(ctx),
		b.DeleteGroup(ctx, "topic", "group"),
	} {
		wantError(t, err, fs.ErrClosed, "sync")
	}
}

func TestCloseLeavesNothingRunning(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	path := tempPath(t)
	b := open(t, path, Config{})
	put(t, b, "topic", time.Now(), 1)
	fetch(t, subscribe(t, b, "topic", "group"), 1)
	check(t, b.Close())

	if _, err := os.Stat(path + "-wal"); err == nil {
		t.Error("the WAL is still there, so a connection is still open")
	}
	_, err := b.Stats(context.Background(), "topic")
	wantError(t, err, fs.ErrClosed, path)
}

func TestFileNamedWithThePrefixStillOpens(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("a name cannot hold a colon")
	}
	t.Chdir(t.TempDir())
	put(t, open(t, "file:shop.db", Config{}), "topic", time.Now(), 1)
	for _, bothExist := range []bool{false, true} {
		var log logBuffer
		b, err := driver.Open(t.Context(), "sqlite:file:shop.db", log.logger())
		check(t, err)
		if count := countRows(t, b.(*backend), "anydelay_messages"); count != 1 || (log.String() != "") != bothExist {
			t.Errorf("found %d messages, and logged %q", count, &log)
		}
		check(t, b.Close())
		check(t, os.WriteFile("shop.db", nil, 0o600))
	}
}

func TestPutWhoseSyncFailedIsNotStoredAgain(t *testing.T) {
	b := open(t, tempPath(t), Config{})
	sub := subscribe(t, b, "topic", "group")
	log := b.db.file.wal
	closed, err := os.Open(log.Name())
	check(t, errors.Join(err, closed.Close()))
	b.db.file.wal = closed
	err = b.Put(t.Context(), "topic", []driver.Record{{ID: newID(time.Now())}})
	b.db.file.wal = log
	partial, ok := errors.AsType[*driver.PartialError](err)
	if !ok {
		t.Fatalf("got %v, want a PartialError", err)
	}
	settle(t, sub, driver.Outcome{Action: driver.Done}, fetch(t, sub, 1)...)
	check(t, partial.Resume(t.Context(), 0, 1))
	wantNothingLeft(t, b)
}

func TestRepeatedSettleRevivesNothing(t *testing.T) {
	b := open(t, tempPath(t), Config{})
	sub, other := subscribe(t, b, "topic", "group"), subscribe(t, b, "topic", "group")
	put(t, b, "topic", time.Now(), 2)
	claims := fetch(t, sub, 2)
	retry := driver.Outcome{Action: driver.Retry, At: time.Now(), Failures: 1}
	settle(t, sub, retry, claims...)
	settle(t, other, driver.Outcome{Action: driver.Done}, fetch(t, other, 2)[0])
	settle(t, sub, retry, claims...)
	if again := claimNow(t, sub, noLimit); len(again) > 0 {
		t.Errorf("%d messages came again", len(again))
	}
}
