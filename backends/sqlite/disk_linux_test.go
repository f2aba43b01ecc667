package sqlite

import (
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

const namespaceVariable = "ANYDELAY_TEST_SQLITE_OWN_MOUNTS"

// inMountNamespace runs a test in a copy of the test binary, whose mounts nobody else sees.
func inMountNamespace(t *testing.T, test func()) {
	if os.Getenv(namespaceVariable) != "" {
		test()
		return
	}
	if testing.Short() {
		t.Skip("starts a process that mounts file systems")
	}
	t.Parallel()
	self, err := os.Executable()
	check(t, err)
	cmd := exec.CommandContext(t.Context(), self, "-test.v", "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), namespaceVariable+"=1", "GORACE=atexit_sleep_ms=0")
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	output, err := cmd.CombinedOutput()
	switch {
	case errors.Is(err, os.ErrPermission), strings.Contains(string(output), "--- SKIP"):
		t.Skipf("a private mount namespace is not permitted here: %v %s", err, output)
	case err != nil, !strings.Contains(string(output), "--- PASS"):
		t.Fatalf("%v\n%s", err, output)
	}
}

func mount(t *testing.T, source, target, kind string, flags uintptr, options string) {
	t.Helper()
	err := syscall.Mount(source, target, kind, flags, options)
	if errors.Is(err, os.ErrPermission) {
		t.Skip(err)
	}
	check(t, err)
	t.Cleanup(func() { check(t, syscall.Unmount(target, syscall.MNT_DETACH)) })
}

// smallDisk returns the path of a database on a file system of its own.
func smallDisk(t *testing.T, size string) string {
	path := tempPath(t)
	mount(t, "tmpfs", filepath.Dir(path), "tmpfs", 0, "size="+size)
	return path
}

// fillDisk takes all the room beside a database.
func fillDisk(t *testing.T, path string) {
	if err := os.WriteFile(path+".filler", make([]byte, 24<<20), 0o600); !errors.Is(err, syscall.ENOSPC) {
		t.Fatalf("filling the disk: %v", err)
	}
}

func drain(t *testing.T, sub *subscription, count int) {
	t.Helper()
	for count > 0 {
		claims := fetch(t, sub, min(count, batchSize))
		settle(t, sub, driver.Outcome{Action: driver.Done}, claims...)
		count -= len(claims)
	}
	wantNothingLeft(t, sub.backend)
}

func TestBacklogThatFillsTheDiskDrains(t *testing.T) {
	inMountNamespace(t, func() {
		path := smallDisk(t, "6m")
		b := open(t, path, Config{})
		subscribe(t, b, "topic", "group")
		stored := 0
		var err error
		for ; err == nil; stored += 10 {
			records := make([]driver.Record, 10)
			for i := range records {
				records[i] = driver.Record{ID: newID(time.Now()), Payload: make([]byte, 2000)}
			}
			err = b.Put(t.Context(), "topic", records)
		}
		if stored -= 10; stored < 500 || !strings.Contains(err.Error(), "disk is full") || errors.Is(err, driver.ErrRefused) {
			t.Fatalf("after %d messages: %v, want a passing failure that names the cause", stored, err)
		}
		drain(t, subscribe(t, open(t, path, Config{}), "topic", "group"), stored)
		put(t, b, "topic", time.Now(), 10)
	})
}

func TestTimersThatFillTheDiskCanBeCancelledAndDrained(t *testing.T) {
	inMountNamespace(t, func() {
		b, ctx := open(t, smallDisk(t, "4m"), Config{}), t.Context()
		sub := subscribe(t, b, "topic", "group")
		var timers []driver.ID
		for {
			record := timerVersion(strconv.Itoa(len(timers)), newID(time.Now()), strings.Repeat("x", 8000))
			if err := b.Put(ctx, "topic", []driver.Record{record}); err != nil {
				wantError(t, err, errDiskFull, "disk is full")
				break
			}
			timers = append(timers, record.Timer)
		}
		wantError(t, b.Put(ctx, "topic", []driver.Record{timerVersion("0", newID(time.Now()), strings.Repeat("x", 80_000))}), errDiskFull, "full")
		wantRowsInEach(t, b, []string{"anydelay_messages", "anydelay_timers"}, int64(len(timers)))

		_, err := b.Reserve(ctx, "topic", "group", driver.Reservation{From: fixtureTime, Latest: fixtureTime})
		check(t, errors.Join(err, b.SetPaused(ctx, "topic", "group", true), b.SetPaused(ctx, "topic", "group", false),
			b.SaveStarts(ctx, "topic", "group", "consumer", make([]byte, 8<<10)), b.Cancel(ctx, "topic", timers[:100])))
		drain(t, sub, len(timers)-100)
	})
}

func TestVersion1OpensOnADiskThatItsPublishersFilled(t *testing.T) {
	inMountNamespace(t, func() {
		path := filepath.Join(filepath.Dir(smallDisk(t, "1m")), "v1.db") // about what Put leaves free
		check(t, os.CopyFS(filepath.Dir(path), os.DirFS("testdata")))
		wantFixtureContents(t, open(t, path, Config{}))
	})
}

func TestDrainsWhenOthersFillTheDisk(t *testing.T) {
	inMountNamespace(t, func() {
		drainAfterFilling(t, smallDisk(t, "8m")) // low on space from the start
		if log := drainAfterFilling(t, smallDisk(t, "24m")); strings.Count(log, "\n") != 1 || !strings.Contains(log, "disk is full") {
			t.Errorf("want one warning that names the cause, got %q", log)
		}
	})
}

func drainAfterFilling(t *testing.T, path string) (logged string) {
	// A backlog has come and gone, so the file has free pages.
	earlier := open(t, path, Config{})
	sub := subscribe(t, earlier, "topic", "group")
	put(t, earlier, "topic", time.Now(), 3000)
	drain(t, sub, 3000)
	records := put(t, earlier, "topic", time.Now().Add(time.Second/2), 1000)
	check(t, earlier.Close())

	var log logBuffer
	b := open(t, path, Config{Logger: log.logger()})
	sub = subscribe(t, b, "topic", "group")
	for _, record := range records[:10] {
		check(t, b.Cancel(t.Context(), "topic", []driver.ID{record.ID})) // the WAL gets less room than a batch takes
	}
	fillDisk(t, path)
	check(t, b.Cancel(t.Context(), "topic", []driver.ID{records[10].ID}))
	drain(t, sub, len(records)-11)
	return log.String()
}

func TestLowSpaceIsNoticedOnceTheWALHasItsFullSize(t *testing.T) {
	inMountNamespace(t, func() {
		b := open(t, smallDisk(t, "56m"), Config{})
		large := make([]byte, 512<<10)
		for free := int64(lowSpace); free >= lowSpace; free, _ = freeSpace(b.db.file.wal) {
			check(t, b.Put(t.Context(), "topic", []driver.Record{{ID: newID(time.Now()), Payload: large}}))
		}
		put(t, b, "topic", time.Now(), 1)
		if !b.db.file.space.low {
			t.Error("commits are not checkpointed on a nearly full disk")
		}
	})
}

func TestOpeningOnAFullDiskSaysSo(t *testing.T) {
	inMountNamespace(t, func() {
		path := smallDisk(t, "1m")
		check(t, open(t, path, Config{}).Close())
		fillDisk(t, path)
		for _, path := range []string{path, path + ".new"} {
			if _, err := New(context.Background(), path, Config{}); err == nil || !strings.Contains(err.Error(), "disk is full") {
				t.Errorf("got %v, want a full disk", err)
			}
		}
	})
}

func TestMigrationOnAFullDisk(t *testing.T) {
	inMountNamespace(t, func() {
		// An index of 1,000 messages fits in the WAL, but not in the file as well. One of 2,000 fits in neither.
		for _, count := range []int{1000, 2000} {
			path := smallDisk(t, "6m")
			b := openUnshared(t, path)
			sub := subscribe(t, b, "topic", "group")
			for range count / 10 {
				records := make([]driver.Record, 10)
				for i := range records {
					records[i] = driver.Record{ID: newID(time.Now()), Payload: make([]byte, 950)}
				}
				check(t, b.Put(t.Context(), "topic", records))
			}
			large := migration{"large", "CREATE INDEX anydelay_large ON anydelay_messages (payload, payload)"}
			err := migrateFile(t.Context(), path, testMigrations[0], large)
			if err == nil || !strings.Contains(err.Error(), "disk is full") || errors.Is(err, driver.ErrRefused) {
				t.Fatalf("with %d messages: %v, want a passing failure that names the cause", count, err)
			}
			wantNotMigrated(t, b)
			drain(t, sub, count)
			put(t, b, "topic", time.Now(), 10)
			check(t, migrateFile(t.Context(), path, testMigrations...))
			wantMigrated(t, b)
		}
	})
}

func TestFileMountedAloneIsWarnedOf(t *testing.T) {
	inMountNamespace(t, func() {
		host, inside := tempPath(t), t.TempDir()
		alone, link := filepath.Join(inside, `a lone\.db`), filepath.Join(inside, "link.db")
		check(t, errors.Join(os.WriteFile(host, nil, 0o600), os.WriteFile(alone, nil, 0o600), os.Symlink(alone, link)))
		mount(t, host, alone, "", syscall.MS_BIND, "")
		for path, want := range map[string]bool{alone: true, link: true, smallDisk(t, "1m"): false} {
			var log logBuffer
			check(t, open(t, path, Config{Logger: log.logger()}).Close())
			if got := strings.Contains(log.String(), "mount its folder"); got != want {
				t.Errorf("opening %s logged %q", path, &log)
			}
		}
	})
}

func TestBacklogThatFillsTheDiskCanBePurgedOrMovedAway(t *testing.T) {
	inMountNamespace(t, func() {
		for _, empty := range []func(*backend){
			func(b *backend) { check(t, b.Purge(t.Context(), "topic")) },
			func(b *backend) { exportAll(t, b, "topic", nil) },
		} {
			b := open(t, smallDisk(t, "5m"), Config{Logger: quiet})
			check(t, b.CreateGroup(t.Context(), "topic", "group"))
			var err error
			for err == nil {
				items := make([]driver.Item, 20)
				for i := range items { // scattered, so that each deletion changes another page
					due := time.Now().Add(time.Duration(1-i%2*3)*time.Hour + rand.N(time.Hour))
					items[i] = forAll(driver.Record{ID: newID(due), Payload: make([]byte, 1000)})
				}
				err = b.Import(t.Context(), "topic", time.Now(), items)
			}
			wantError(t, err, errDiskFull, "disk is full")
			empty(b)
			wantNothingLeft(t, b)
		}
	})
}
