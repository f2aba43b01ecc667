package sqlite

import (
	"context"
	"fmt"
)

// migration adds tables or indexes to the schema. Earlier releases keep using the
// file without knowing of it, so it must follow the rules in docs/formats.md.
type migration struct {
	name string // recorded in the file, so never changed or reused
	sql  string
}

// migrations are applied in order. Add new ones at the end.
var migrations = []migration{
	{"timers", timerSchema},
	{"group state", groupStateSchema},
	{"listing", listingSchema},
	{"moving", moveSchema},
}

// Applied migrations are recorded apart from anydelay_format, since a higher version
// there stops earlier releases. A name that this release does not know is ignored.
const createMigrationsTable = "CREATE TABLE IF NOT EXISTS anydelay_migrations (name TEXT PRIMARY KEY) WITHOUT ROWID"

// migrate applies the migrations that the file lacks, all in one transaction.
// If it lacks none, that takes no write lock and no disk space.
func (db *database) migrate(ctx context.Context, all []migration) error {
	if len(all) == 0 {
		return nil
	}
	var pending []migration
	findPending := func(c *conn) (err error) {
		pending, err = pendingMigrations(c, all)
		return err
	}
	if err := db.read(ctx, findPending); err != nil || len(pending) == 0 {
		return err
	}
	return db.write(ctx, func(c *conn) error {
		// Another process may have applied them while this one waited for the lock.
		if err := findPending(c); err != nil || len(pending) == 0 {
			return err
		}
		before, err := usedBytes(c)
		if err != nil {
			return err
		}
		if err := applyMigrations(c, pending); err != nil {
			return err
		}
		after, err := usedBytes(c)
		if err != nil {
			return err
		}
		// A commit that fits in the WAL but not in the file as well could never be checkpointed, which
		// would stop every process. Half the reserve lets a small migration pass on a disk that Put has filled.
		return db.requireRoom(c, after-before+consumerReserve/2)
	})
}

func pendingMigrations(c *conn, all []migration) (pending []migration, err error) {
	if exists, err := tableExists(c, "anydelay_migrations"); !exists {
		return all, err
	}
	for _, m := range all {
		applied, err := c.first("SELECT 1 FROM anydelay_migrations WHERE name = ?", m.name)
		if err != nil {
			return nil, err
		}
		if applied == nil {
			pending = append(pending, m)
		}
	}
	return pending, nil
}

func applyMigrations(c *conn, pending []migration) error {
	if err := c.exec(createMigrationsTable); err != nil {
		return err
	}
	for _, m := range pending {
		if err := c.exec(m.sql); err != nil {
			return fmt.Errorf("migration %s: %w", m.name, err)
		}
		if err := c.exec("INSERT INTO anydelay_migrations VALUES (?)", m.name); err != nil {
			return err
		}
	}
	return nil
}
