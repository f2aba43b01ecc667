package driver

import (
	"encoding/binary"
	"time"
)

// ID identifies a record within its topic. IDs sort bytewise by due time.
type ID [16]byte

// Due returns the due time, a whole millisecond.
func (id ID) Due() time.Time {
	return time.UnixMilli(int64(binary.BigEndian.Uint64(id[:8]) >> 16))
}

// Named reports whether the ID was derived from a name, so that publishing it
// again replaces the record.
func (id ID) Named() bool { return id[6]>>4 == 8 && !id.IsTimer() }

// IsTimer reports whether the ID stands for a timer's name, and so for all its versions.
// Such an ID has no due time, and is never a record's own.
func (id ID) IsTimer() bool { return id[0] == 0xfe && id[6]>>4 == 8 }

// Record is a message as a backend sees it.
type Record struct {
	ID ID
	// Payload is the key, headers and body in the core's versioned, checksummed
	// encoding: opaque, and under 540 KiB. A backend passes on a payload that
	// is damaged or missing as it finds it, and the core makes it a dead letter.
	Payload []byte
	// Timer is the ID of the timer that this record is a version of, or zero. Only
	// a [TimerKeeper] is given one. It need not be set in what a backend returns.
	Timer ID
}

// Limit bounds one Fetch. Both fields are positive.
type Limit struct {
	Records int
	// Bytes is the room for payloads. The record that fills it may overflow it.
	Bytes int
}

// Claim is one subscription's hold on a record. The core hands the same pointer
// back to Renew and Settle, and modifies nothing in it.
type Claim struct {
	Record
	// NotBefore is the time of a retry or a redrive. The handler starts no earlier than
	// this and no earlier than the ID's due time. It may be zero for a first attempt.
	NotBefore time.Time
	// Failures is the number of attempts that have failed in this group.
	Failures int
	// Error and Note are those of the Retry that this claim follows. A redrive has neither.
	Error string
	Note  []byte
	// Redelivered says that a consumer may have died while it held the record, since its
	// last Retry or redrive. A Release does not clear it. It may be set without need,
	// which costs two calls of the [StartKeeper] for each batch of such claims.
	Redelivered bool
	// MaybeReleased says that the broker cannot tell the cause of Redelivered from a Release.
	// The core then waits for one more death before it runs the record alone.
	MaybeReleased bool
	// Checked is a reading of time.Now at which the record was known not to be cancelled
	// or replaced, nor its group paused, by any call that had returned. Usually it is when
	// the request to claim was sent. If it is zero or old, the core renews first.
	Checked time.Time
	// Receipt is for the backend's own use, such as a delivery tag or an offset.
	Receipt any
}

// Status is what Renew found of a claim.
type Status int

const (
	// Held means that the subscription still holds the claim.
	Held Status = iota
	// Withdrawn means that the record was cancelled or replaced. The core lets a
	// running handler go on, and otherwise settles the claim as Done.
	Withdrawn
	// Lost means that another subscription has the record or will get it. The core
	// ends a running handler's context, and otherwise settles the claim as Release.
	Lost
	// Paused is Held, in a group that is paused: see [Pauser]. The core lets a running
	// handler go on, and otherwise settles the claim as Release.
	Paused
)

// Action is what becomes of a settled claim's record, in its group alone.
type Action int

const (
	// Done removes the record.
	Done Action = iota
	// Release hands the record back unchanged. Waiting subscriptions of the group,
	// this one included, can fetch it at once.
	Release
	// Retry delivers the record again at Outcome.At, up to ten years ahead.
	// A snooze is a Retry whose Failures have not risen.
	Retry
	// Bury makes the record a dead letter.
	Bury
)

// Outcome ends a claim.
type Outcome struct {
	Claim  *Claim
	Action Action
	// At is the next claim's NotBefore for Retry, and the dead letter's FailedAt
	// for Bury. It is a whole millisecond.
	At time.Time
	// Failures is the next claim's Failures for Retry, and the dead letter's for Bury.
	Failures int
	// Error is the last failure, for Retry and Bury: valid UTF-8, at most 4 KiB.
	Error string
	// Note is what the core remembers from a Retry to the next claim: opaque, at most
	// 256 bytes, and usually empty. Only a [TimerKeeper] must keep it.
	// It is a string, though not text, so that an Outcome is comparable.
	Note string
	// Letter, with Retry, is a dead letter to add for this group alone: an occurrence that
	// a schedule gave up on. It is a further version of the claim's timer, with an ID of
	// its own that is due, and replaces nothing but a letter with that ID. It is stored no
	// later than the retry, and not for a claim that is lost. Only a [TimerKeeper] is given one.
	Letter *DeadLetter
}

// DeadLetter is a record that a group gave up on.
type DeadLetter struct {
	Record
	Failures int
	Error    string
	FailedAt time.Time
}

// Stats counts a topic's records. The fields are those of delay.Stats.
type Stats struct {
	Scheduled int64
	Ladder    int64
	Kept      int64
	Groups    []GroupStats // in any order
}

// GroupStats counts one group's records. The fields are those of delay.GroupStats.
type GroupStats struct {
	Name      string
	Due, Dead int64
	Retrying  int64 // -1 if it cannot be told at once; ignored unless the backend is a [Lister]
}
