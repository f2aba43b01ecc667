package driver

import (
	"context"
	"iter"
	"time"
)

// Lister is the optional interface for seeing what waits. Its methods change nothing, not even
// by creating a topic, and make no message late. Their memory does not follow the payloads listed.
type Lister interface {
	// Topics returns the topics that have a group or a record, in any order. It may add some that had.
	Topics(ctx context.Context) ([]string, error)

	// Waiting lists the records whose time is still ahead, even if a consumer has fetched them: once
	// each that is not yet due, and once for each group each that waits for a Retry. It leaves out what
	// was withdrawn before the call, and misses nothing that waits throughout it. There is no order.
	// The loop's body may call any other method. An error ends the sequence.
	Waiting(ctx context.Context, topic string, q Query) iter.Seq2[Pending, error]

	// Inspect reports what Waiting does not. Unlike Stats it may scan, and leaves out withdrawn records where it can.
	Inspect(ctx context.Context, topic string) (TopicState, error)
}

// Query says what a listing may leave out. The core filters and sorts what it gets.
type Query struct {
	// ID, unless zero, is the one record or timer that is wanted.
	ID ID
	// Soonest, unless 0, is how many of the soonest are wanted.
	Soonest int
	// NoPayloads says that the payloads are not needed.
	NoPayloads bool
}

// Pending is a record that waits for its due time or, in one group, for a Retry.
type Pending struct {
	Record
	At time.Time
	// The rest is empty before the first attempt, and otherwise the Retry's.
	Group    string
	Failures int
	Error    string
	Note     []byte
}

// TopicState is the result of [Lister.Inspect]. A count or duration is -1 if the broker cannot tell.
type TopicState struct {
	// Exists is true of each of [Lister.Topics], and of a topic that is known only when asked for by name.
	Exists bool
	// Unlisted counts the records that are not yet due, and that Waiting cannot see.
	Unlisted int64
	Kept     int64
	Groups   []GroupState // in any order
}

// GroupState is one group of a [TopicState].
type GroupState struct {
	Name string
	// Due counts the records whose time has come, and Late is how long ago it did for the
	// first of them, or 0. Both may leave out what consumers hold.
	Due  int64
	Late time.Duration
	Dead int64
	// Consumers counts the open subscriptions, busy or paused ones too. It may count a dead one for half a minute.
	Consumers int
	Paused    bool
}

// Purger is the optional interface for emptying a topic.
type Purger interface {
	// Purge withdraws, as Cancel would, every record that was put before the call began, in any state,
	// and none that is put after it has returned. Groups and their pauses stay. It makes no topic
	// appear, but a [Mover] remembers it even if the topic has nothing.
	// To allow for clocks that disagree by a second, it may wait for two.
	Purge(ctx context.Context, topic string) error
}
