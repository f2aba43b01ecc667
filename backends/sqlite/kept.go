package sqlite

// While a topic has no group, Export has no deliveries by which to claim what is due. It notes in
// anydelay_exports how far it has read. A first group that appears meanwhile starts with all up to there
// claimed by that Export, so that its consumers do not get what is on its way to another broker.
const (
	upsertExport = "INSERT OR REPLACE INTO anydelay_exports VALUES (?, ?, ?, ?)"
	selectExport = "SELECT last_id, owner, expires_at FROM anydelay_exports WHERE topic = ?"
	deleteExport = "DELETE FROM anydelay_exports WHERE topic = ? AND owner = ? RETURNING last_id"
	releaseUpTo  = "UPDATE anydelay_deliveries SET owner = NULL, ready_at = ? WHERE topic = ? AND id <= ? AND owner = ?"
)

// addKept adds the messages that are due, while the topic has no group.
func (x *export) addKept(batch *exportBatch, c *conn, t topic, after row) error {
	if len(t.groups) > 0 {
		return nil
	}
	if err := batch.addShared(c, t, after, []byte{}, lastID(batch.now)); batch.last == nil || err != nil {
		return err
	}
	return c.exec(upsertExport, t.key, batch.last[0], x.owner, batch.leaseEnd())
}

// claimExported is for a topic's first group, as it is created.
func (b *backend) claimExported(c *conn, topicName, groupName string) error {
	t, g, err := b.findGroup(c, topicName, groupName)
	if err != nil {
		return err
	}
	found, err := c.first(selectExport, t.key)
	if found == nil || found.int(2) <= b.now().UnixMilli() {
		return err
	}
	return t.claimUpTo(c, g, found.bytes(0), found.int(1), found.int(2))
}

// releaseKept gives a first group what claimExported has claimed, and take has not taken.
func (x *export) releaseKept(c *conn, t topic) error {
	found, err := c.first(deleteExport, t.key, x.owner)
	if found == nil || err != nil {
		return err
	}
	return c.exec(releaseUpTo, x.backend.now().UnixMilli(), t.key, found[0], x.owner)
}
