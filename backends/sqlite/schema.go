package sqlite

import (
	"encoding/binary"
	"fmt"
	"math"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

// formatVersion must not rise, since that stops every earlier release. Add a migration instead.
const formatVersion = 1

// schema stores a message once, however many groups there are. IDs sort by due
// time, and each group walks through its topic's IDs with a cursor.
//
// A group is owed a message exactly if the ID is past its cursor or it has a
// delivery for it. A message is deleted as soon as no group is owed it, but is
// kept while its topic has no group. Times are Unix milliseconds.
//
// A delivery is in one of three states. It is waiting if it has no owner, and can be
// claimed at ready_at. It is claimed if it has an owner, and ready_at is then the end
// of the lease, after which another consumer may take it over. It is dead if ready_at
// is NULL. Renewing and settling match on the owner, so a stale claim changes nothing.
// Until a delivery is dead, failed_at holds its attemptState.
const schema = `
CREATE TABLE anydelay_format (version INTEGER NOT NULL);
INSERT INTO anydelay_format VALUES (1);

CREATE TABLE anydelay_topics (
	topic     INTEGER PRIMARY KEY AUTOINCREMENT,
	namespace TEXT NOT NULL,
	name      TEXT NOT NULL,
	UNIQUE (namespace, name)
);

CREATE TABLE anydelay_groups (
	grp    INTEGER PRIMARY KEY AUTOINCREMENT,
	topic  INTEGER NOT NULL,
	name   TEXT NOT NULL,
	cursor BLOB NOT NULL, -- the group has yet to take every ID above this
	UNIQUE (topic, name)
);

CREATE TABLE anydelay_messages (
	topic   INTEGER,
	id      BLOB,
	payload BLOB
);
CREATE UNIQUE INDEX anydelay_messages_by_id ON anydelay_messages (topic, id);

CREATE TABLE anydelay_deliveries (
	topic     INTEGER,
	id        BLOB,
	grp       INTEGER,
	ready_at  INTEGER, -- when it is due or its lease ends; NULL for a dead letter
	owner     INTEGER, -- the claim that holds it
	failures  INTEGER,
	retry_at  INTEGER,
	failed_at INTEGER,
	error     TEXT,
	PRIMARY KEY (topic, id, grp)
) WITHOUT ROWID;
CREATE INDEX anydelay_deliveries_by_time ON anydelay_deliveries (grp, ready_at);

CREATE TABLE anydelay_damaged (topic INTEGER, id, payload);

-- Numbering starts at 2: SQLite plans a query again when a parameter changes to or from 0 or 1.
INSERT INTO sqlite_sequence VALUES ('anydelay_topics', 1), ('anydelay_groups', 1)`

// timerSchema is described in timers.go and copies.go.
const timerSchema = `
CREATE TABLE anydelay_timers (
	topic INTEGER,
	timer BLOB,
	id    BLOB, -- the current version
	PRIMARY KEY (topic, timer)
) WITHOUT ROWID;

CREATE TABLE anydelay_copies (
	topic    INTEGER,
	id       BLOB,
	grp      INTEGER,
	timer    BLOB,
	redriven INTEGER DEFAULT 0,
	payload  BLOB
);
CREATE UNIQUE INDEX anydelay_copies_by_id ON anydelay_copies (topic, id, grp);
CREATE INDEX anydelay_copies_by_timer ON anydelay_copies (topic, timer, redriven)`

// groupStateSchema can hold rows of a group that the first release has deleted. They are
// harmless, since a group's number is never used again.
const groupStateSchema = `
CREATE TABLE anydelay_pauses (topic INTEGER, grp INTEGER, PRIMARY KEY (topic, grp)) WITHOUT ROWID;

CREATE TABLE anydelay_rates (
	topic          INTEGER,
	grp            INTEGER,
	reserved_until INTEGER, -- Unix microseconds
	PRIMARY KEY (topic, grp)
) WITHOUT ROWID;

CREATE TABLE anydelay_starts (
	topic    INTEGER,
	grp      INTEGER,
	consumer TEXT,
	saved_at INTEGER,
	entry    BLOB,
	PRIMARY KEY (topic, grp, consumer)
) WITHOUT ROWID`

// listingSchema is described in listing.go and consumers.go. Only retries are in the
// index, so it costs other messages nothing. Its order is not that of ready_at, which a claim changes.
const listingSchema = `
CREATE INDEX anydelay_retries ON anydelay_deliveries (grp, retry_at, id) WHERE retry_at IS NOT NULL AND ready_at IS NOT NULL;

CREATE TABLE anydelay_consumers (
	namespace  TEXT,
	topic_name TEXT,
	group_name TEXT,
	consumer   INTEGER,
	seen_at    INTEGER,
	PRIMARY KEY (namespace, topic_name, group_name, consumer)
) WITHOUT ROWID`

// moveSchema is described in history.go, timers.go and kept.go.
const moveSchema = `
CREATE TABLE anydelay_histories (
	history    INTEGER PRIMARY KEY AUTOINCREMENT,
	namespace  TEXT NOT NULL,
	topic_name TEXT NOT NULL,
	purged_at  INTEGER NOT NULL DEFAULT 0,
	UNIQUE (namespace, topic_name)
);
INSERT INTO sqlite_sequence VALUES ('anydelay_histories', 1);

CREATE TABLE anydelay_stamps (
	history   INTEGER,
	id        BLOB,
	changed   BLOB,
	cancelled BLOB,
	stored    BLOB,
	saved_at  INTEGER,
	PRIMARY KEY (history, id)
) WITHOUT ROWID;
CREATE INDEX anydelay_stamps_by_time ON anydelay_stamps (saved_at);

CREATE TABLE anydelay_versions (topic INTEGER, timer BLOB, id BLOB, PRIMARY KEY (topic, timer, id)) WITHOUT ROWID;

CREATE TABLE anydelay_exports (topic INTEGER PRIMARY KEY, last_id BLOB, owner INTEGER, expires_at INTEGER)`

var (
	// groupStateTables have rows that go with their group.
	groupStateTables = []string{"anydelay_pauses", "anydelay_rates", "anydelay_starts"}
	// addedTables have rows that go with their topic, and the first release does not know them.
	addedTables = append([]string{"anydelay_timers", "anydelay_copies", "anydelay_versions", "anydelay_exports"}, groupStateTables...)
)

func createTables(c *conn) error {
	if exist, err := tablesExist(c); exist || err != nil {
		return err
	}
	return c.exec(schema)
}

// tablesExist reports whether the file has the schema. It fails if this release cannot read its version.
func tablesExist(c *conn) (bool, error) {
	if exists, err := tableExists(c, "anydelay_format"); !exists {
		return false, err
	}
	return true, checkVersion(c)
}

func tableExists(c *conn, name string) (bool, error) {
	found, err := c.first("SELECT 1 FROM sqlite_schema WHERE name = ?", name)
	return found != nil, err
}

func checkVersion(c *conn) error {
	format, err := c.first("SELECT version FROM anydelay_format")
	switch {
	case err != nil:
		return err
	case format == nil || format.int(0) < 1:
		return fmt.Errorf("%w: its table anydelay_format holds no version", driver.ErrRefused)
	case format.int(0) > formatVersion:
		return fmt.Errorf("%w: it has the newer format %d, and this program reads up to %d: upgrade anydelay",
			driver.ErrRefused, format.int(0), formatVersion)
	}
	return nil
}

// lastID returns the highest ID that is due by t.
func lastID(t time.Time) []byte {
	id := binary.BigEndian.AppendUint64(make([]byte, 0, len(driver.ID{})), uint64(t.UnixMilli())<<16|math.MaxUint16)
	return binary.BigEndian.AppendUint64(id, math.MaxUint64)
}

// id reads the ID in a row's first column. A damaged one is cut or padded to 16 bytes.
func (r row) id() (id driver.ID, intact bool) {
	blob, _ := r[0].([]byte)
	copy(id[:], blob)
	return id, len(blob) == len(id)
}

// redeliveredFlag is a bit in the first byte of an attemptState.
const redeliveredFlag = 1

// attemptState encodes what a delivery's next claim must know: a byte of flags and the note, or NULL
// if there is nothing. It is stored in failed_at, which the first release reads only from dead letters and
// resets when it buries, redrives or replaces. A row in an added table could outlive its delivery.
func attemptState(note []byte, redelivered bool) any {
	switch {
	case redelivered:
		return append([]byte{redeliveredFlag}, note...)
	case len(note) > 0:
		return append([]byte{0}, note...)
	}
	return nil
}

func (r row) attemptState(column int) (note []byte, redelivered bool) {
	state := r.bytes(column)
	if len(state) > 1 {
		note = state[1:]
	}
	return note, len(state) > 0 && state[0]&redeliveredFlag != 0
}
