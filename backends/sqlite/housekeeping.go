package sqlite

import (
	"context"
	"fmt"

	"github.com/anydelay/anydelay/delay/driver"
)

// Ping reads the file's version, so it fails if the file is gone, damaged or too new.
func (b *backend) Ping(ctx context.Context) error { return b.db.read(ctx, checkVersion) }

func (b *backend) Describe(ctx context.Context) (d driver.Description, err error) {
	err = b.db.read(ctx, func(c *conn) error {
		found, err := c.first("SELECT sqlite_version(), journal_mode FROM pragma_journal_mode")
		if found != nil {
			d = driver.Description{Product: "SQLite", Version: found.text(0), Durability: []driver.Setting{
				{Name: "journal_mode", Value: found.text(1)},
				{Name: "fsync", Value: "every publish and cancel"},
			}}
		}
		return err
	})
	return d, err
}

const inNamespace = " WHERE topic IN (SELECT topic FROM anydelay_topics WHERE namespace = ?)"

// removals each delete a bounded part, so that other namespaces' writes are not held up.
var removals = []string{
	"DELETE FROM anydelay_groups" + inNamespace,
	batchRemoval("anydelay_deliveries", "topic, id"),
	batchRemoval("anydelay_messages", "rowid"),
	batchRemoval("anydelay_timers", "topic, timer"),
	batchRemoval("anydelay_copies", "rowid"),
	batchRemoval("anydelay_versions", "topic, timer, id"),
	"DELETE FROM anydelay_exports" + inNamespace,
	"DELETE FROM anydelay_pauses" + inNamespace,
	"DELETE FROM anydelay_rates" + inNamespace,
	"DELETE FROM anydelay_starts" + inNamespace,
	"DELETE FROM anydelay_damaged" + inNamespace,
	"DELETE FROM anydelay_topics WHERE namespace = ?",
	fmt.Sprintf(`DELETE FROM anydelay_stamps WHERE (history, id) IN (
		SELECT history, id FROM anydelay_histories JOIN anydelay_stamps USING (history) WHERE namespace = ? LIMIT %d)`, deleteBatchSize),
	"DELETE FROM anydelay_histories WHERE namespace = ?",
	"DELETE FROM anydelay_consumers WHERE namespace = ?",
}

func batchRemoval(table, key string) string {
	return fmt.Sprintf("DELETE FROM %[1]s WHERE (%[2]s) IN (SELECT %[2]s FROM %[1]s %[3]s LIMIT %[4]d)", table, key, inNamespace, deleteBatchSize)
}

func (b *backend) RemoveNamespace(ctx context.Context, _ driver.Usage) error {
	for _, removal := range removals {
		for removed := int64(1); removed > 0; {
			err := b.db.write(ctx, func(c *conn) (err error) {
				removed, err = c.change(removal, b.namespace)
				return err
			})
			if err != nil {
				return err
			}
		}
	}
	return b.db.sync()
}
