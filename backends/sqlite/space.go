package sqlite

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"modernc.org/sqlite"
	sqlite3 "modernc.org/sqlite/lib"

	"github.com/anydelay/anydelay/delay/driver"
)

// Consuming also writes, and on a full disk it can use only the space that the WAL already
// has. A checkpoint lets that space be reused, but only if the file has room for every page
// in the WAL. So on a nearly full disk every commit is checkpointed, and Put fails while some
// room is left. Any other write that finds the disk full checkpoints, and retries in smaller parts.
const (
	// lowSpace is room for a whole WAL, and for its pages in the file.
	lowSpace = 2 * walLimit
	// consumerReserve is the room that Put leaves for claims.
	consumerReserve = 1 << 20
	// walReserve is preallocated for the WAL, in case other programs fill the disk.
	walReserve = 256 << 10
	// lowSpaceBatchSize is about as many deletions as fit in walReserve.
	lowSpaceBatchSize = 32
	// fullWarningInterval is how often a disk that stays full is logged.
	fullWarningInterval = 30 * time.Second
)

var errDiskFull = errors.New("the disk is full")

// spaceState is what the writer last saw of the disk.
type spaceState struct {
	walSize int64
	low     bool
	warned  time.Time
}

// lowOnSpace asks the system again only when the WAL's size has changed, or while the answer is yes.
// It must see every size: a WAL in steady use changes only as it passes walLimit and is cut back.
// The caller holds db.file.writing.
func (db *database) lowOnSpace(walSize int64) bool {
	if s := &db.file.space; s.low || walSize != s.walSize {
		free, known := freeSpace(db.file.wal)
		low := known && free < lowSpace
		if low && !s.low {
			preallocate(db.file.wal, walReserve) // checkpoints will now keep the WAL from growing that far
		}
		s.walSize, s.low = walSize, low
	}
	return db.file.space.low
}

// nearlyFull is lowOnSpace for a caller that does not hold db.file.writing.
func (db *database) nearlyFull() bool {
	free, known := freeSpace(db.file.wal)
	return known && free < lowSpace
}

// deletionLimit returns how many messages a purge or an export may delete at once. Each can change a page of its
// own. A WAL that has grown into the consumers' reserve keeps that space, and then the file cannot grow.
func (db *database) deletionLimit() int {
	if db.nearlyFull() {
		return lowSpaceBatchSize
	}
	return batchSize
}

// isFull includes the failure to grow the WAL's index, which is the error of opening on a full disk.
func isFull(err error) bool {
	failure, ok := errors.AsType[*sqlite.Error](err)
	return ok && (failure.Code() == sqlite3.SQLITE_FULL || failure.Code() == sqlite3.SQLITE_IOERR_SHMSIZE)
}

// checkRoom fails if storing the records would leave consumers no room to work.
func (db *database) checkRoom(ctx context.Context, records []driver.Record) error {
	need := int64(consumerReserve)
	for _, record := range records {
		need += 3 * int64(len(record.Payload)+100) // in the WAL, in the file, and the slack in their pages
	}
	if free, known := freeSpace(db.file.wal); !known || free > need+lowSpace {
		return nil
	}
	if err := db.acquire(ctx, db.file.writing); err != nil {
		return err
	}
	defer db.file.writing.Release()
	return db.wrapError(db.requireRoom(db.file.writer, need))
}

// requireRoom fails unless that many bytes would be free after a checkpoint. Pages
// that are only in the WAL count as used, and free pages in the file as room.
func (db *database) requireRoom(c *conn, need int64) error {
	used, err := usedBytes(c)
	if err != nil {
		return err
	}
	file, err := os.Stat(db.file.path)
	if err != nil {
		return cmp.Or(db.file.checkNotReplaced(), err)
	}
	if free, known := freeSpace(db.file.wal); known && free+file.Size()-used < need {
		return fmt.Errorf("%w, apart from the room that consumers need to empty the file", errDiskFull)
	}
	return nil
}

// usedBytes returns the size of the pages that hold data.
func usedBytes(c *conn) (int64, error) {
	size, err := c.first("SELECT page_size * (page_count - freelist_count) FROM pragma_page_size, pragma_page_count, pragma_freelist_count")
	if err != nil {
		return 0, err
	}
	return size.int(0), nil
}

// reuseWAL lets the next transaction overwrite the WAL, after one that found the disk full.
// The caller holds db.file.writing.
func (db *database) reuseWAL() {
	if db.restartWAL() == nil && time.Since(db.file.space.warned) > fullWarningInterval {
		db.file.space.warned = time.Now()
		db.logger.Warn("the disk is full: going on in the space that SQLite's log already has", "path", db.file.path)
	}
}

// splitWhenFull applies an idempotent write to the items, and on a full disk to ever smaller parts of them.
func splitWhenFull[T any](items []T, write func([]T) error) error {
	err := write(items)
	switch {
	case !isFull(err):
		return err
	case len(items) <= 1:
		return write(items)
	}
	half := len(items) / 2
	if err := splitWhenFull(items[:half], write); err != nil {
		return err
	}
	return splitWhenFull(items[half:], write)
}
