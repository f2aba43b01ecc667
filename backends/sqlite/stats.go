package sqlite

import (
	"context"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

const (
	countAfter   = "SELECT count(*) FROM anydelay_messages WHERE topic = ? AND id > ?"
	countBetween = "SELECT count(*) FROM anydelay_messages WHERE topic = ? AND id > ? AND id <= ?"
	countReady   = "SELECT count(*) FROM anydelay_deliveries INDEXED BY anydelay_deliveries_by_time WHERE grp = ? AND ready_at <= ?"
	countDead    = "SELECT count(*) FROM anydelay_deliveries INDEXED BY anydelay_deliveries_by_time WHERE grp = ? AND ready_at IS NULL"
	countRetries = "SELECT count(*) FROM anydelay_deliveries INDEXED BY anydelay_retries WHERE grp = ? AND retry_at > ? AND ready_at IS NOT NULL"
)

// counter counts a topic's rows in one snapshot. After an error it counts 0.
type counter struct {
	ctx   context.Context
	conn  *conn
	topic topic
	now   time.Time
	err   error
}

// count runs use, maybe more than once, and returns the first error of its queries.
func (b *backend) count(ctx context.Context, topicName string, use func(*counter)) error {
	return b.db.read(ctx, func(c *conn) error {
		n := &counter{ctx: ctx, conn: c}
		n.topic, n.err = b.findTopic(c, topicName)
		n.now = b.now()
		use(n)
		return n.err
	})
}

func (n *counter) first(query string, args ...any) (found row) {
	if n.err == nil {
		n.err = n.ctx.Err()
	}
	if n.err == nil {
		found, n.err = n.conn.first(query, args...)
	}
	return found
}

func (n *counter) count(query string, args ...any) int64 {
	if found := n.first(query, args...); found != nil {
		return found.int(0)
	}
	return 0
}

func (n *counter) scheduled() int64 { return n.count(countAfter, n.topic.key, lastID(n.now)) }

func (n *counter) kept() int64 {
	if len(n.topic.groups) > 0 {
		return 0
	}
	return n.count(countBetween, n.topic.key, []byte{}, lastID(n.now))
}

// backlog counts what is due and past the group's cursor.
func (n *counter) backlog(g group) int64 {
	return n.count(countBetween, n.topic.key, g.cursor, lastID(n.now))
}

func (n *counter) due(g group) int64 {
	return n.backlog(g) + n.count(countReady, g.key, n.now.UnixMilli())
}

// late returns how long ago the first of the group's due records became so.
func (n *counter) late(g group) (late time.Duration) {
	if found := n.first(selectNextID, n.topic.key, g.cursor); found != nil {
		id, _ := found.id()
		late = max(late, n.now.Sub(id.Due()))
	}
	if found := n.first(selectReadyTimes, g.key, n.topic.key, n.now.UnixMilli()); found != nil {
		late = max(late, n.now.Sub(time.UnixMilli(found.int(0))))
	}
	return late
}

func (b *backend) Stats(ctx context.Context, topicName string) (stats driver.Stats, err error) {
	err = b.count(ctx, topicName, func(n *counter) {
		stats = driver.Stats{Scheduled: n.scheduled(), Kept: n.kept()}
		for _, g := range n.topic.groups {
			stats.Groups = append(stats.Groups, driver.GroupStats{
				Name: g.name, Due: n.due(g), Dead: n.count(countDead, g.key), Retrying: n.count(countRetries, g.key, n.now.UnixMilli()),
			})
		}
	})
	return stats, err
}

func (b *backend) Inspect(ctx context.Context, topicName string) (state driver.TopicState, err error) {
	err = b.count(ctx, topicName, func(n *counter) {
		state = driver.TopicState{Exists: n.topic.key != 0, Kept: n.kept()}
		for _, g := range n.topic.groups {
			state.Groups = append(state.Groups, driver.GroupState{
				Name: g.name, Due: n.due(g), Late: n.late(g), Dead: n.count(countDead, g.key), Paused: g.paused,
				Consumers: int(n.count(countConsumers, b.namespace, topicName, g.name, time.Now().Add(-consumerTimeout).UnixMilli())),
			})
		}
	})
	return state, err
}
