//go:build unix

package sqlite

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

func init() {
	// Permissions mean nothing to root, so the child gives that up.
	roles["open unprivileged"] = func(ctx context.Context, path string) error {
		const nobody = 65534
		if os.Geteuid() == 0 {
			if err := syscall.Setuid(nobody); err != nil {
				return err
			}
		}
		_, err := New(ctx, path, Config{})
		fmt.Println(errors.Is(err, driver.ErrRefused), err)
		return nil
	}
}

func TestReadOnlyIsExplained(t *testing.T) {
	for _, c := range []struct {
		name         string
		file, folder os.FileMode
		want         string
	}{
		{"v1.db", 0o444, 0o777, "is read-only"},
		{"v1.db", 0o666, 0o555, "is read-only"},
		{"v1.db", 0o000, 0o777, "must be readable and writable"},
		{"new.db", 0o666, 0o555, "must be readable and writable"},
	} {
		fixture := copyFixture(t)
		folder := filepath.Dir(fixture)
		check(t, errors.Join(os.Chmod(fixture, c.file), os.Chmod(folder, c.folder), os.Chmod(filepath.Dir(folder), 0o755)))
		got, err := role(t, "open unprivileged", filepath.Join(folder, c.name)).Output()
		check(t, errors.Join(err, os.Chmod(folder, 0o700)))
		if !strings.HasPrefix(string(got), "true") || !strings.Contains(string(got), c.want) {
			t.Errorf("%+v: got %s", c, got)
		}
		// Files left by a user who cannot write could lock out the one who can.
		if files, err := os.ReadDir(folder); len(files) != 1 {
			t.Errorf("%+v: left %v, %v", c, files, err)
		}
	}
}

func TestSideFilesFollowTheRealFile(t *testing.T) {
	path, link := copyFixture(t), tempPath(t)
	check(t, errors.Join(os.Chmod(path, 0o666), os.Symlink(path, link)))
	put(t, open(t, link, Config{}), "topic", time.Now(), 1)
	if info, err := os.Stat(path + "-wake"); err != nil || info.Mode().Perm() != 0o666 {
		t.Errorf("got side file %v, %v", info, err)
	}
}

func TestDeletedFileAcknowledgesNothing(t *testing.T) {
	for _, suffix := range []string{"", "-wal"} {
		path := tempPath(t)
		b := open(t, path, Config{})
		sub := subscribe(t, b, "topic", "group")
		records := put(t, b, "topic", time.Now(), 1)
		check(t, os.Remove(path+suffix))

		wantError(t, b.Put(t.Context(), "topic", records), driver.ErrRefused, "test.db"+suffix+" was deleted")
		check(t, os.WriteFile(path+suffix, nil, 0o600))
		_, err := sub.Fetch(t.Context(), noLimit)
		wantError(t, err, driver.ErrRefused, "or replaced")
	}
}
