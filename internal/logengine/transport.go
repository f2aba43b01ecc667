package logengine

import (
	"context"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine/control"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/logengine/marks"
)

// Transport is one namespace on one broker. It and the interfaces below follow
// package driver's rules, and are safe for concurrent use.
type Transport interface {
	driver.Housekeeper
	driver.Pinger
	marks.Logs
	control.Logs
	Inventory
	Drainer
	// Publish starts records on their way to every group of the topic. It returns
	// the write of each, or an error if it sent none.
	Publish(ctx context.Context, topic string, records []envelope.Record) ([]Write, error)
	// Groups returns a topic's groups, by name.
	Groups(ctx context.Context, topic string) (map[string]Group, error)
	// AddGroup records a group that begins at a time. Of several with one name, the first counts.
	AddGroup(ctx context.Context, topic, name string, since time.Time) error
	// Stats need not count dead letters, unless [Config.HoldsLetters] is set.
	Stats(ctx context.Context, topic string) (driver.Stats, error)
	Close() error
}

// Write is one attempt to store a record. Records that travel together may share one.
type Write interface {
	// Wait returns nil once the broker has stored the record. If it returns an error
	// while the write has not failed, the outcome is still open, and Wait may be called again.
	Wait(ctx context.Context) error
	// Failed reports that the write is over without an acknowledgement.
	Failed() bool
}

// FinishedWrite is a write whose outcome is known. It was stored if Err is nil.
type FinishedWrite struct{ Err error }

// Wait implements [Write].
func (w FinishedWrite) Wait(context.Context) error { return w.Err }

// Failed implements [Write].
func (w FinishedWrite) Failed() bool { return w.Err != nil }

// Group is a group from its creation to its deletion. A later one of its name is another.
type Group interface {
	// ID is the group's key in the control logs. No other group of the namespace has it, even later.
	ID() string
	// Declare makes all that the group needs to collect what comes due. Join does that too.
	Declare(ctx context.Context) error
	// Address is the envelope's Group in the records for this group alone.
	Address() string
	// Send starts records on their way to this group. Its results are as for Publish.
	Send(ctx context.Context, records []envelope.Record) ([]Write, error)
	// Bury starts to store dead letters. Its results are as for Publish.
	Bury(ctx context.Context, records []envelope.Record) ([]Write, error)
	// Join makes a consumer of the group.
	Join(ctx context.Context) (Receiver, error)
	// Browse passes pages of dead letters to visit, until that wants no more or fails.
	Browse(ctx context.Context, selection Selection, visit PageVisitor) error
	// Delete removes the group's record last, so that a call which failed can be repeated.
	Delete(ctx context.Context) error
}

// Receiver is one consumer of a group. Like a [driver.Subscription] it outlives outages.
type Receiver interface {
	// Group returns the group that the receiver is now part of.
	Group() Group
	// Receive waits for records that are due or nearly so, and may return none.
	Receive(ctx context.Context, limit driver.Limit) ([]Delivery, error)
	// Ack removes deliveries from the group, even lost ones if it can. It takes
	// effect whether or not it returns early because ctx has ended.
	Ack(ctx context.Context, deliveries []Delivery) error
	// Release hands deliveries back.
	Release(deliveries []Delivery)
	// Close returns once the broker has every Ack.
	Close(ctx context.Context) error
}

// FetchObserver is a [Receiver] that times the gaps between fetches, and so must know when one is over.
type FetchObserver interface {
	// FetchDone follows each Receive that succeeded, once its deliveries have been checked against the marks.
	FetchDone()
}

// PauseObserver is a [Receiver] that reads ahead even while nothing is fetched, which it should not do in a paused group.
type PauseObserver interface {
	// SetPaused is called between fetches. No Receive follows until the pause has ended.
	SetPaused(paused bool)
}

// RateObserver is a [Receiver] that hands back what is not fetched soon, which is wasted while the group's rate holds it back anyway.
type RateObserver interface {
	// RateReached says that the group's rate is used up until a time.
	RateReached(until time.Time)
}

// Delivery is a record in a consumer's hands. It ends with one Ack or Release.
type Delivery interface {
	Record() *envelope.Record
	State() State
	// Redelivered returns [driver.Claim.Redelivered] and [driver.Claim.MaybeReleased].
	Redelivered() (redelivered, maybeReleased bool)
}

// State says whose a delivery is. It only ever moves down this list.
type State int

const (
	// Held is this consumer's.
	Held State = iota
	// Revoking is about to be another's, but can still be settled.
	Revoking
	// Lost is another's, or will be.
	Lost
)

// Selection says what a Browse may leave out.
type Selection struct {
	// IDs, unless nil, has a key for each letter that is wanted.
	IDs map[driver.ID]bool
	// Contents is false if a letter's Copy is all that is needed.
	Contents bool
}

// Letter is a dead letter, with the transport's own means to remove it.
type Letter struct {
	envelope.Record
	Receipt any
}

// PageVisitor takes a page of letters, and a function that deletes some of them.
type PageVisitor func(ctx context.Context, page []Letter, remove func([]Letter) error) (more bool, err error)
