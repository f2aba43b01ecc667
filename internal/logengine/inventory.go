package logengine

import (
	"context"
	"time"

	"github.com/anydelay/anydelay/internal/logengine/envelope"
)

// Inventory is the part of a [Transport] that shows what the broker holds. But for DeclareTopic, its methods create
// and change nothing, and make no record late. They log and pass over a damaged record, and fail at a newer one.
type Inventory interface {
	// DeclareTopic has Topics name a topic, as Publish does. It is for one whose records
	// all travel on [CheckTopic], and asks the broker nothing once it has succeeded.
	DeclareTopic(ctx context.Context, topic string) error
	// Topics returns the topics that the broker can name, in any order, [CheckTopic] among them.
	Topics(ctx context.Context) ([]string, error)
	// Exists reports whether a topic was ever used, even if Topics cannot name it.
	Exists(ctx context.Context, topic string) (bool, error)

	// Scan passes on every record of those topics that has not reached a handler throughout the call, and that is on a
	// level, in a relay's hands or not yet due. Of CheckTopic it also passes what is due and unfinished. It may repeat
	// records, and add finished ones. A record for a deleted group is left out, or has an address that no group has.
	// It calls visit in the caller's goroutine, and outlasts a slow one.
	Scan(ctx context.Context, topics []string, visit RecordVisitor) error
	// Unlisted counts a topic's records that are not yet due, and that Scan cannot see. It may return -1.
	Unlisted(ctx context.Context, topic string) (int64, error)

	// Backlog reports what has left the ladder for one of a topic's groups or, for a nil one, is kept for its first.
	// A transport that can read those records in place counts only the ones that pass the filter.
	Backlog(ctx context.Context, topic string, g Group, filter RecordFilter) (Backlog, error)
}

// RecordVisitor takes up to 1,000 records, or about 1 MiB. It may keep and change them. An error ends the visits, and is returned.
type RecordVisitor func(ctx context.Context, page []envelope.Record) error

// RecordFilter is a [RecordVisitor] that says which records of the page still matter.
type RecordFilter func(ctx context.Context, page []envelope.Record) (keep []bool, err error)

// Backlog is the records that have left the ladder for a group, and are unfinished. A count is -1 if the broker cannot tell.
type Backlog struct {
	// Due counts those whose time has come. It may leave out what consumers hold.
	Due int64
	// Late is how long ago the first one's time came, or 0 if there is none, or -1.
	Late time.Duration
	// Unfinished counts them all, in consumers' hands too.
	Unfinished int64
	// Consumers counts the open receivers, busy or paused ones too, but no mover. It may count a dead one for half a minute.
	Consumers int
}

// Drainer is the part of a [Transport] that gives up records, to a purge or a move.
type Drainer interface {
	// DropDue deletes what has left the ladder for a topic's groups, or is kept for its first, as far as
	// the broker can. The engine has withdrawn it all, so only counts and disks depend on this.
	DropDue(ctx context.Context, topic string) error

	// StartRelay has the client relay until Close, as a consuming one does. What is nearly due, or overdue,
	// is moved only once it has left the ladder, and a mover may be the only client. It may be called again.
	// A transport whose Sweep relays need do nothing.
	StartRelay(ctx context.Context) error

	// JoinFirst is [Group.Join] for a mover, which gets the group's records in preference to
	// its consumers, from when this returns. Once it is closed they go on as before.
	JoinFirst(ctx context.Context, g Group) (Receiver, error)

	// Sweep makes one pass over the topics' records that Scan may not see, or that are kept for a first group. With everything,
	// it takes those of all topics. It passes them to the filter, in up to four calls at a time, and gives them to no consumer
	// meanwhile, as far as it can. It may delete what the filter does not keep, and leaves all else to come on time.
	//
	// The filter takes an overdue record for one that no group has had, and that none gets meanwhile.
	//
	// It returns how many of those topics' records the real queues may still hold that neither the filter, Scan nor Backlog
	// can see, or -1. That includes the overdue ones on a level or in a relay's hands, unless [Config.ScansLevels] is set.
	Sweep(ctx context.Context, topics []string, everything bool, filter RecordFilter) (unseen int64, err error)
}
