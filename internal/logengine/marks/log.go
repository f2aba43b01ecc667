package marks

import (
	"context"
	"errors"
	"time"

	"github.com/anydelay/anydelay/internal/shared/limits"
)

// Tiers is the number of logs that a topic has, numbered from 0. Each is totally ordered.
const Tiers = 5

const (
	nearTier = 0
	farTier  = 3
	lateTier = 4

	// skewMargin allows for clocks that disagree, wherever a wide margin costs little.
	skewMargin = 10 * time.Minute
	// lateWithin is the time left below which a cancel may come after the first attempt.
	lateWithin = 10 * time.Second
)

// maxTimeLeft is, for each tier, the longest that a mark's ID can be from due when it is written.
// For the late tier it is the longest retry.
var maxTimeLeft = [Tiers]time.Duration{time.Minute, 2 * time.Hour, 8 * 24 * time.Hour, limits.Delay, limits.Delay}

// Retention returns how long a tier's log must keep a record,
// for cancels to hold until keep past the due time.
func Retention(tier int, keep time.Duration) time.Duration {
	return maxTimeLeft[tier] + keep + skewMargin
}

// Log is one topic's logs.
type Log interface {
	Appender
	Source
}

// Appender writes to one topic's logs. It is safe for concurrent use.
type Appender interface {
	// Append returns once the broker has stored the record, which is
	// under 32 KiB, with the present time as its timestamp.
	Append(ctx context.Context, tier int, record []byte) error
}

// Source reads one topic's logs for one [Reader]. It is safe for concurrent use.
type Source interface {
	// Read visits, in order, the records from a position to where the log ended when
	// the call began, and returns the offset to go on from. It may begin sooner or
	// end later, and offsets may have gaps. Visit does not keep the record; if it
	// returns false, Read stops and returns 0 and nil.
	//
	// A log that does not exist is empty, and ends at offset 0.
	// For an offset that a log does not have, the error wraps [ErrGone].
	Read(ctx context.Context, tier int, from Position, visit func(offset int64, record []byte) bool) (next int64, err error)
}

// Position is a place in a log: the first record stored at or after Time
// or, if that is zero, the first at or after Offset.
type Position struct {
	Time   time.Time
	Offset int64
}

// ErrGone marks an offset that was lost to retention, or with its whole log.
var ErrGone = errors.New("the offset is no longer in the log")

// Labelled finds logs by their label: a topic, alone or with a suffix such as [TimersSuffix].
type Labelled interface {
	Marks(label string) Log
}

// Logs is a namespace's logs. Each tier is split into partitions, which topics share.
type Logs interface {
	Labelled
	// MarksPartition returns the partition that has a topic's records, in every tier, and those with [TimersSuffix].
	MarksPartition(topic string) int
	// FollowMarks returns a follower that has read nothing yet.
	FollowMarks(Following) Follower
}

// Following says what a [Follower] reads.
type Following struct {
	Tier, Partition int
	// Topics must be followed. Others may be.
	Topics []string
	// HasTimers, if set, reports whether the log is now checked as often as tier 0, and must be as exact.
	HasTimers func() bool
	// Since is the time of the first records to read.
	Since time.Time
	// Sink takes each record once, in order, and does not keep it. The topic is empty for
	// one that is of no followed topic. If it returns false, Check fails with [ErrBehind].
	Sink func(topic string, offset int64, record []byte) bool
}

// Follower reads one partition of one tier, for many topics.
type Follower interface {
	// Check returns once Sink has had the records up to where the log ended when the call began,
	// with the offset after them. It should take one round trip. Calls after the first may overlap,
	// and go on after a failure, unless that wraps [ErrGone] or [ErrBehind].
	Check(ctx context.Context) (next int64, err error)
	// Follows reports whether Sink gets a topic's records. The answer never changes.
	Follows(topic string) bool
	// Live reports whether the broker now pushes records to Sink between checks.
	Live() bool
	// Close follows the last Check.
	Close()
}

// ErrBehind says that a [Follower] has so much to read that it is quicker to start again at the log's end.
var ErrBehind = errors.New("too far behind the end of the cancel marks")
