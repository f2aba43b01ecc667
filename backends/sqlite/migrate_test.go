package sqlite

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
)

// Neither can be applied twice, and the second needs the first.
var testMigrations = []migration{
	{"notes", "CREATE TABLE anydelay_notes (id BLOB); INSERT INTO anydelay_notes VALUES (x'00')"},
	{"indexes", "CREATE INDEX anydelay_notes_by_id ON anydelay_notes (id); CREATE INDEX anydelay_by_payload ON anydelay_messages (payload)"},
}

// migrateFile opens and closes a file, as a release with these migrations would.
func migrateFile(ctx context.Context, path string, all ...migration) error {
	db, err := openDatabase(ctx, path, all, quiet)
	if err != nil {
		return err
	}
	return db.close()
}

func wantMigrated(t *testing.T, b *backend) {
	t.Helper()
	for from, want := range map[string]int64{
		"anydelay_notes": 1,
		"anydelay_migrations WHERE name IN ('notes', 'indexes')": 2,
		"sqlite_schema WHERE name = 'anydelay_by_payload'":       1,
		"anydelay_format WHERE version = 1":                      1,
	} {
		if got := countRows(t, b, from); got != want {
			t.Errorf("%s has %d rows, want %d", from, got, want)
		}
	}
}

func wantNotMigrated(t *testing.T, b *backend) {
	t.Helper()
	if countRows(t, b, "sqlite_schema WHERE name = 'anydelay_notes'") != 0 {
		t.Error("a part of the migrations was applied")
	}
}

func TestVersion1GainsTimersAndGroupState(t *testing.T) {
	path := copyFixture(t)
	b := open(t, path, Config{})
	useEverything(t, b, "new")
	check(t, b.Close())

	b = open(t, path, Config{})
	wantRowsInEach(t, b, addedTables, 1)
	wantRowsInEach(t, b, []string{"anydelay_format WHERE version = 1"}, 1)
	wantFixtureContents(t, b)
}

func TestMigratesVersion1ReleaseByRelease(t *testing.T) {
	path := copyFixture(t)
	// Each upgrade is followed by a rollback, to a release that finds more migrations than it knows.
	for _, known := range []int{1, 0, 2, 1, 2} {
		check(t, migrateFile(t.Context(), path, testMigrations[:known]...))
	}
	b := open(t, path, Config{})
	wantMigrated(t, b)
	wantFixtureContents(t, b)
}

func TestConcurrentOpenersMigrateOnce(t *testing.T) {
	for _, path := range []string{copyFixture(t), tempPath(t)} {
		var openers errgroup.Group
		for range 8 {
			openers.Go(func() error { return migrateFile(t.Context(), path, testMigrations...) })
		}
		check(t, openers.Wait())
		wantMigrated(t, open(t, path, Config{}))
	}
}

func TestMigrationAppliedWhileWaitingForTheLockIsSkipped(t *testing.T) {
	path := copyFixture(t)
	first, second := openUnshared(t, path), openUnshared(t, path)
	var waiter errgroup.Group
	check(t, first.db.write(t.Context(), func(c *conn) error {
		waiter.Go(func() error { return second.db.migrate(t.Context(), testMigrations) })
		for began := time.Now(); first.db.readWaiter() == (lockWaiter{}); time.Sleep(time.Millisecond) {
			if time.Since(began) > testTimeout {
				return errors.New("the second opener never asked for the lock")
			}
		}
		return applyMigrations(c, testMigrations)
	}))
	check(t, waiter.Wait())
	wantMigrated(t, second)
}

func TestFailedMigrationChangesNothing(t *testing.T) {
	path := copyFixture(t)
	err := migrateFile(t.Context(), path, testMigrations[0], migration{"broken", "CREATE INDEX anydelay_broken ON missing (id)"})
	if err == nil || !strings.Contains(err.Error(), "migration broken") {
		t.Errorf("got %v", err)
	}
	b := open(t, path, Config{})
	wantNotMigrated(t, b)
	check(t, migrateFile(t.Context(), path, testMigrations...))
	wantMigrated(t, b)
}

func TestOnlyPendingMigrationsNeedTheWriteLock(t *testing.T) {
	path := copyFixture(t)
	check(t, migrateFile(t.Context(), path, testMigrations[0]))
	lock, err := outside(t, path).Begin()
	check(t, err)
	defer func() { check(t, lock.Rollback()) }()

	check(t, migrateFile(t.Context(), path, testMigrations[0]))
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	if err := migrateFile(ctx, path, testMigrations...); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v, want the deadline", err)
	}
}
