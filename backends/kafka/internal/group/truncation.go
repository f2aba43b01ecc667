package group

// A partition that is truncated or recreated uses its offsets again. So a cursor
// keeps a history of anchors, and commits a sample of it. A cursor is verified while its
// fetches follow one another with no error, change of leader or pause. Otherwise its next
// fetch starts at its last anchor, and nothing is delivered until that has matched. An
// audit now and then covers paused cursors, and topics that were recreated between two
// fetches. A cursor whose anchor is gone is replaced by one that goes on after the last
// anchor that is left.

import (
	"context"
	"errors"
	"slices"
	"sort"
	"time"

	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
	"github.com/anydelay/anydelay/internal/shared/concur"
)

const (
	// maxFetchGap is longer than a cursor waits for its next fetch, and shorter than a broker's restart.
	maxFetchGap = time.Second

	auditInterval, auditStep = 10 * time.Second, 200 * time.Millisecond
	// idleAuditInterval is for a cursor that has read nothing new, and has the same leader.
	idleAuditInterval = 5 * time.Minute
)

// auditState is what a cursor's last audit found. Only the audit loop uses it.
type auditState struct {
	verified wire.Anchor
	epoch    int32
	at       time.Time
	// readTo is how far the cursor had read. The next audit verifies no later
	// anchor, since that could already be from a recreated topic.
	readTo int64
}

// verify checks a cursor against a read that began at its last anchor. It may replace the cursor.
func (m *Member) verify(ctx context.Context, c *Cursor, read *wire.Read) error {
	progress := c.progress.snapshot()
	var err error
	if last, ok := progress.history.last(); ok && (len(read.Records) == 0 || read.Records[0].Anchor() != last) {
		err = m.cluster.Verify(ctx, c.Partition, &last)
	}
	if end := progress.end(); err == nil && progress.history.end() < end {
		// These offsets come from a commit without anchors, or from a seek, and have to be trusted.
		var anchor wire.Anchor
		if anchor, err = m.cluster.AnchorAt(ctx, c.Partition, end-1); err == nil {
			c.update(func(p *Progress) { p.history = append(p.history, anchor) })
		}
	}
	if errors.Is(err, wire.ErrTruncated) {
		return m.rewind(ctx, c, progress.history.end()-1, err)
	}
	return err
}

// rewind replaces a cursor of a truncated partition. It trusts no anchor beyond an offset.
func (m *Member) rewind(ctx context.Context, c *Cursor, upTo int64, cause error) error {
	start, err := m.cluster.Offset(ctx, wire.Start, c.Partition)
	if err != nil {
		return err
	}
	intact, err := c.progress.snapshot().history.before(upTo+1).intact(ctx, m.cluster, c.Partition)
	if err != nil {
		return err
	}
	from := max(start, intact.end())

	m.mu.Lock()
	progress, owned := c.progress.snapshot(), c.Owned()
	end := progress.end()
	unhandled := progress.Unsettled(from, end)
	if owned {
		progress.truncate(from)
		m.addCursor(c.Partition, progress)
	}
	m.mu.Unlock()
	if owned {
		m.config.Logger.Error("a Kafka partition no longer has records that were read from it: its topic was deleted, or a broker lost them; "+
			"those that were unhandled or still unread are lost, and some earlier ones may come again; "+
			"see that topics have 3 replicas, and that unclean.leader.election.enable is false",
			"partition", c.String(), "offset", from, "read_to", end, "unhandled", unhandled, "error", cause)
	}
	return nil
}

// intact returns the anchors whose records a partition still has.
func (h history) intact(ctx context.Context, cluster *wire.Cluster, p wire.Partition) (_ history, err error) {
	count := sort.Search(len(h), func(i int) bool {
		if err != nil {
			return true
		}
		failure := cluster.Verify(ctx, p, &h[i])
		if !errors.Is(failure, wire.ErrTruncated) {
			err = failure
		}
		return failure != nil
	})
	return h[:count], err
}

func (m *Member) auditLoop(ctx context.Context) {
	// Members wake in small groups: one by one they would keep the process awake, and all at once need a connection each.
	offset := time.Duration(m.number) * auditStep % auditInterval
	for concur.Sleep(ctx, untilTick(auditInterval, offset)) {
		m.auditAll(ctx)
	}
}

// auditAll lets one cursor vouch for those of its topic that were audited no earlier than it
// and are being fetched, since all that they can miss is the recreation of the whole topic.
func (m *Member) auditAll(ctx context.Context) {
	cursors := m.allCursors()
	slices.SortFunc(cursors, func(a, b *Cursor) int { return a.audited.at.Compare(b.audited.at) })
	vouched := map[*Cursor]auditState{} // taken before the check, since what is read after it could be from a recreated topic
	m.mu.Lock()
	for _, c := range cursors {
		anchors := c.progress.snapshot().history
		if last, ok := anchors.last(); ok && !c.paused && !m.paused {
			vouched[c] = auditState{verified: last, epoch: c.audited.epoch, at: time.Now(), readTo: anchors.end()}
		}
	}
	m.mu.Unlock()

	intact := map[string]bool{}
	for _, c := range cursors {
		if state, ok := vouched[c]; ok && intact[c.Topic] {
			c.audited = state
			continue
		}
		before := c.audited
		// The next audit tries again, and fetches report a failure that lasts.
		if err := m.audit(ctx, c); err != nil && ctx.Err() == nil {
			m.config.Logger.Debug("could not check a Kafka partition for truncation", "partition", c.String(), "error", err)
		}
		// A first audit may have found an anchor from after the recreation.
		intact[c.Topic] = intact[c.Topic] || c.audited != before && before.readTo > 0
	}
}

func (m *Member) audit(ctx context.Context, c *Cursor) error {
	anchors := c.progress.snapshot().history
	last, ok := anchors.last()
	if !ok {
		return nil
	}
	topic, err := m.cluster.Topic(ctx, c.Topic)
	if err != nil {
		return err
	}
	_, epoch, _ := topic.Leader(c.Number) // with no leader, Verify waits for one
	previous := c.audited
	if previous.verified == last && previous.epoch == epoch && time.Since(previous.at) < idleAuditInterval {
		return nil
	}
	anchor, ok := anchors.before(previous.readTo).last()
	if !ok {
		anchor = anchors[0] // the last owner may have read on in a recreated topic, and stopped before its audit
	}
	if err = m.cluster.Verify(ctx, c.Partition, new(anchor)); errors.Is(err, wire.ErrTruncated) {
		return m.rewind(ctx, c, anchor.Offset, err)
	}
	if err == nil {
		c.audited = auditState{verified: anchor, epoch: epoch, at: time.Now(), readTo: anchors.end()}
	}
	return err
}
