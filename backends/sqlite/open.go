package sqlite

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	sqlite3 "modernc.org/sqlite/lib"

	"github.com/anydelay/anydelay/delay/driver"
)

// writerSettings turn off SQLite's automatic checkpoints and its sync on commit.
// database.sync and database.checkpoint do that work.
//
// The cache is small on purpose. Most commits that split index pages end with SQLite walking
// through the whole cache. In a large one that costs more than reading pages from the system's.
var writerSettings = fmt.Sprintf(`
	PRAGMA synchronous = NORMAL;
	PRAGMA checkpoint_fullfsync = ON;
	PRAGMA wal_autocheckpoint = 0;
	PRAGMA journal_size_limit = %d;
	PRAGMA cache_size = -2048;
	PRAGMA temp_store = MEMORY`, walLimit)

func openDatabase(ctx context.Context, path string, migrations []migration, logger *slog.Logger) (*database, error) {
	path, err := checkPath(path)
	if err != nil {
		return nil, invalid(err)
	}
	own := newFile(path)
	db := &database{file: own, logger: logger}
	hasTables, err := db.open(ctx)
	if err == nil {
		if db.file = own.share(); db.file != own {
			err = own.release()
		}
	}
	if err == nil && !hasTables {
		err = db.transact(ctx, createTables)
	}
	if err == nil {
		err = db.migrate(ctx, migrations)
	}
	if err != nil {
		return nil, errors.Join(err, db.close())
	}
	return db, nil
}

// checkPath makes the path absolute, since connections may be opened after the
// program has changed its working directory. Only SQLite may open the file itself: closing
// any descriptor of it would drop this process's locks.
func checkPath(path string) (string, error) {
	switch {
	case strings.TrimSpace(path) == "":
		return "", errors.New("the SQLite path is empty: name a file, as in sqlite:anydelay.db")
	case strings.EqualFold(strings.TrimPrefix(path, "/"), ":memory:"):
		return "", errors.New(`SQLite's :memory: would store nothing: name a file, or use the broker URL "memory:"`)
	case os.IsPathSeparator(path[len(path)-1]):
		return "", fmt.Errorf("the SQLite path %q names a folder, not a file", path)
	}
	if rest := strings.TrimPrefix(path, "/"); filepath.VolumeName(rest) != "" && filepath.IsAbs(rest) {
		path = rest // sqlite:///C:/anydelay.db
	}
	path, err := filepath.Abs(path)
	if err != nil {
		return "", err
	}
	if _, err := os.Stat(filepath.Dir(path)); errors.Is(err, fs.ErrNotExist) {
		return "", fmt.Errorf("the SQLite file's folder %q does not exist", filepath.Dir(path))
	}
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, fs.ErrPermission):
		return path, nil
	case err != nil:
		return "", fmt.Errorf("the SQLite path is unusable: %w", err)
	case info.IsDir():
		return "", fmt.Errorf("the SQLite path %q names a folder, not a file", path)
	case !info.Mode().IsRegular():
		return "", fmt.Errorf("the SQLite path %q is not a regular file", path)
	}
	return path, nil
}

// fileURI escapes an absolute path, so that ? # and % in it mean nothing to SQLite.
func fileURI(path string) string {
	return "file://" + (&url.URL{Path: "/" + strings.TrimPrefix(filepath.ToSlash(path), "/")}).EscapedPath()
}

func (db *database) open(ctx context.Context) (hasTables bool, err error) {
	if err := checkStaleWAL(db.file.path); err != nil {
		return false, db.wrapError(err)
	}
	if db.file.writer, err = connect(fileURI(db.file.path)); err != nil {
		return false, db.wrapError(err)
	}
	var realPath string
	err = db.retryWhileBusy(ctx, func() (err error) {
		if hasTables, err = checkUsable(db.file.writer); err != nil {
			return err
		}
		realPath, err = enableWAL(db.file.writer)
		return err
	})
	if err == nil {
		err = db.file.openSideFiles(realPath)
	}
	if err == nil && isMountPoint(realPath) {
		db.logger.Warn("the SQLite file is mounted by itself, so its log is lost with the container, and recent messages with it: "+
			"mount its folder instead", "path", db.file.path)
	}
	return hasTables, db.wrapError(err)
}

// checkUsable refuses a file that is read-only or has a newer format. It writes nothing.
func checkUsable(c *conn) (hasTables bool, err error) {
	// This comes first, since even a read leaves side files that the owner could not write.
	if readOnly, err := c.raw.(interface{ IsReadOnly(string) (bool, error) }).IsReadOnly("main"); readOnly || err != nil {
		return false, cmp.Or(err, errReadOnly)
	}
	return tablesExist(c)
}

// enableWAL puts the file in WAL mode. It returns the file's path with symlinks
// resolved, from which SQLite derives the WAL's name.
func enableWAL(c *conn) (string, error) {
	mode, err := c.first("PRAGMA journal_mode = WAL")
	if err != nil {
		return "", err
	}
	if mode.text(0) != "wal" {
		return "", fmt.Errorf("%w: its file system does not support WAL mode", driver.ErrRefused)
	}
	if err := c.exec(writerSettings); err != nil {
		return "", err
	}
	// Being a read, this also creates the WAL, which then lasts as long as c.
	file, err := c.first("SELECT file, (SELECT count(*) FROM sqlite_schema) FROM pragma_database_list WHERE name = 'main'")
	if err != nil {
		return "", err
	}
	return file.text(0), nil
}

func (f *file) openSideFiles(realPath string) (err error) {
	if f.identity, err = os.Stat(realPath); err != nil {
		return err
	}
	if f.wal, err = os.OpenFile(realPath+"-wal", os.O_RDWR, 0); err != nil {
		return err
	}
	wal, err := f.wal.Stat()
	if err != nil {
		return err
	}
	f.inUse = map[string]fs.FileInfo{realPath: f.identity, f.wal.Name(): wal}
	if f.wakeFile, err = openShared(realPath+"-wake", f.identity); err != nil {
		return err
	}
	f.notifier = newNotifier(f.wakeFile)
	return nil
}

// openShared opens or creates a file for everyone who may open the database.
func openShared(path string, database fs.FileInfo) (*os.File, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, database.Mode().Perm())
	if errors.Is(err, fs.ErrExist) {
		return os.OpenFile(path, os.O_RDWR, 0)
	}
	if err != nil {
		return nil, err
	}
	// As SQLite does for its WAL, undo the umask and copy the database's owner where that is allowed.
	_ = file.Chmod(database.Mode().Perm())
	copyOwner(file, database)
	return file, nil
}

var errReadOnly = errors.New("attempt to write a readonly database")

// wrapError names the file in err, and marks the errors that a retry cannot fix.
func (db *database) wrapError(err error) error {
	switch code := resultCode(err); {
	case err == nil, errors.Is(err, driver.ErrNoGroup), errors.Is(err, driver.ErrPaused):
		return err
	case code == sqlite3.SQLITE_NOTADB:
		return fmt.Errorf("%w: %q is not a SQLite database", driver.ErrInvalid, db.file.path)
	case code == sqlite3.SQLITE_READONLY, errors.Is(err, errReadOnly):
		return fmt.Errorf("%w: the SQLite file %q or its folder is read-only", driver.ErrRefused, db.file.path)
	case isFull(err) && code != sqlite3.SQLITE_FULL: // the text of SQLITE_FULL already says so
		return fmt.Errorf("SQLite file %q: %w, or a quota is used up: %w", db.file.path, errDiskFull, err)
	case code == sqlite3.SQLITE_CORRUPT:
		return fmt.Errorf("%w: the SQLite file %q is damaged: %w", driver.ErrRefused, db.file.path, err)
	case code == sqlite3.SQLITE_CANTOPEN && db.file.notifier == nil, errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("%w: the SQLite file %q and its folder must be readable and writable: %w", driver.ErrRefused, db.file.path, err)
	default:
		return fmt.Errorf("SQLite file %q: %w", db.file.path, err)
	}
}
