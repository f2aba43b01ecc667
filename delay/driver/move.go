package driver

import (
	"cmp"
	"context"
	"time"
)

// Mover is the optional interface for moving to or from another broker while programs run.
// docs/moving.md has the protocol, and why each race is safe.
//
// A record's key is its timer's ID if it has one, and otherwise its own. While two brokers are in use, the calls on a
// key may reach them in any order, so each has a stamp, and the highest wins. A backend remembers for at least
// five minutes the highest stamps of each key's changes and cancels, and the stamp of each named or timer's record.
// One that has no stamp, or whose stamp is forgotten, is older than any.
type Mover interface {
	// Identity is equal for two backends if they are the same namespace on the same broker,
	// by whatever address, and otherwise differs. It may store a random name there.
	Identity(ctx context.Context) (string, error)

	// Groups returns a topic's groups, each with whether it is paused. It is cheap, and creates nothing.
	Groups(ctx context.Context, topic string) (paused map[string]bool, err error)

	// Apply returns once a change is stored. Repeating one, with the same stamp or a later, is safe.
	Apply(ctx context.Context, topic string, c Change) error

	// Import returns once each item is stored, or found to be withdrawn. It replaces no other
	// version of a timer, and leaves alone a copy of the same ID that has a higher stamp.
	//
	// An item is withdrawn, whether the change comes before or after it, by a change on its key with a higher
	// stamp, and by any cancel of its own ID if that is not named. Only a cancel withdraws a timer's dead letter.
	// Changes from before since may be ignored, and it does not matter that this backend once exported the same ID.
	//
	// It stores nothing and fails if since is over two minutes ago, or not 2 s after the end of the topic's last
	// Purge, or with [ErrNoGroup]. Importing an item again may repeat it. The batch is bounded as in Put.
	Import(ctx context.Context, topic string, since time.Time, items []Item) error

	// Export makes one pass over all that the topics hold, in paused groups and dead letters too, and
	// hands it to take in batches, up to four at a time. Once take has returned nil, it removes exactly those
	// copies: not another group's, and no later version. It stops at take's first error, and returns that.
	//
	// No consumer is given what has been handed over, unless take fails or takes over ten seconds, or the process
	// dies. So a pass may leave what consumers hold, or will fetch within half a minute. It delays none of that.
	//
	// It returns how many copies are left on each topic, in any state and in consumers' hands too, or -1 if it cannot
	// tell. It says 0 only if the broker's real queues, whatever an index says, hold nothing more to deliver or redrive.
	// With everything set, it also takes the topics that are not named, and counts them under their names or "".
	Export(ctx context.Context, topics []string, everything bool, take func(context.Context, Batch) error) (left map[string]int64, err error)
}

// Stamp orders the calls on one key.
type Stamp struct {
	// Clock is the caller's clock in Unix nanoseconds. Within a process it always rises.
	Clock int64
	// Origin is random, and the same throughout a process.
	Origin uint32
}

// Compare orders stamps by clock, and then by origin.
func (s Stamp) Compare(other Stamp) int {
	return cmp.Or(cmp.Compare(s.Clock, other.Clock), cmp.Compare(s.Origin, other.Origin))
}

// Change is a Put or a Cancel with a stamp. One of its lists is set. That has distinct keys, and is bounded as in those calls.
type Change struct {
	Stamp Stamp
	// Put has named records and timers' versions. Each replaces only copies with a lower stamp,
	// and is itself withdrawn by any change on its key that has a higher one. It outlives this process's earlier cancels.
	Put []Record
	// Replace has the keys of a Put on the other broker. It withdraws what that Put would here.
	Replace []ID
	// Cancel withdraws only copies with a lower stamp, but an ID that is neither named nor a timer's whatever its stamp.
	Cancel []ID
}

// Batch is items of one topic, bounded as in Put.
type Batch struct {
	Topic string
	// Checked is a time at which none of the items was withdrawn, by any call that had returned.
	Checked time.Time
	Items   []Item
}

// Item is one copy of a record, on its way between brokers. Its Timer is set for Import.
//
// With no Group it is for every group, as after a Put. With one it is for that group alone, and is
// claimed from At on with its Failures, Error and Note or, if FailedAt is set, is a dead letter.
type Item struct {
	Pending
	FailedAt time.Time
	// Stamp, from Export, is the copy's own or, if it has outlived a later change on its key, as a redriven
	// letter can, that change's. It may be zero. For Import it is higher than that, and not before since.
	Stamp Stamp
}
