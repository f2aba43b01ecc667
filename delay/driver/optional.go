package driver

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"time"
)

// Wrapper is implemented by a [Backend] that wraps another. [As] then finds the
// inner backend's optional interfaces, unless the wrapper implements them itself.
// Calls on an inner interface bypass the wrapper, so one that changes records or
// topic names should leave out Unwrap, and implement each interface that it supports.
type Wrapper interface {
	Unwrap() Backend
}

// As returns a backend's optional interface, such as [Housekeeper]. It tries b
// first, and then each backend that a [Wrapper] unwraps to. If none implements the
// interface, the error wraps [errors.ErrUnsupported].
func As[Optional any](b Backend) (optional Optional, err error) {
	for inner := b; inner != nil; {
		if found, ok := inner.(Optional); ok {
			return found, nil
		}
		wrapper, ok := inner.(Wrapper)
		if !ok {
			break
		}
		inner = wrapper.Unwrap()
	}
	return optional, fmt.Errorf("%w: the backend %T does not implement %s", errors.ErrUnsupported, b, reflect.TypeFor[Optional]())
}

// TimerKeeper is the optional interface of a backend whose Put, Cancel and Settle know timers.
//
// A timer's versions are the records with its ID as their Timer. Their own IDs are not named.
// Putting a version withdraws all others, as Cancel would, but leaves their dead letters, which can
// still be redriven. Of two in one batch the later wins, and putting one again replaces it.
// Cancelling the timer's ID withdraws every version, dead letters too. Cancelling a version's own ID
// withdraws that one, and brings back no other. What is kept for a timer goes with its last version.
type TimerKeeper interface {
	// KeepsTimers is never called.
	KeepsTimers()
}

// GroupCreator is the optional interface for creating a group without joining it.
type GroupCreator interface {
	// CreateGroup creates a group as Subscribe would, unless it exists.
	CreateGroup(ctx context.Context, topic, group string) error
}

// Pauser is the optional interface for pausing groups.
type Pauser interface {
	// SetPaused stores whether a group is paused, until the next call or the group's deletion.
	//
	// A Fetch or Renew that asks the broker after it has returned sees that, at no further round trip.
	// Since the promise allows 2 s, their answer may instead be up to 900 ms older than [Claim.Checked].
	// While the group is paused, Renew says [Paused] for [Held], and Fetch claims nothing and returns
	// [ErrPaused], at the latest when it would have claimed. The core then fetches twice a second.
	SetPaused(ctx context.Context, topic, group string, paused bool) error
}

// RateKeeper is the optional interface that lets a group's consumers share a rate.
// They do so by reserving spans of time that do not overlap.
type RateKeeper interface {
	// Reserve returns the end of the group's last reservation if that is between r.From and r.StaleAfter,
	// and otherwise r.From. Unless that time is after r.Latest, it also reserves r.Span from then on, as one
	// atomic step. It never reads a clock to decide. A reservation may be forgotten two minutes after its end.
	Reserve(ctx context.Context, topic, group string, r Reservation) (start time.Time, err error)
}

// Reservation asks for a span of time. Its fields are whole microseconds.
type Reservation struct {
	From   time.Time     // at most a minute ago
	Latest time.Time     // not before From
	Span   time.Duration // at most a day and two minutes
	// StaleAfter is after Latest, or zero for never. A reservation that ends later still was made
	// at a slower rate, or by a wrong clock, and must not hold up the group.
	StaleAfter time.Time
}

// StartKeeper is the optional interface by which the core finds a message that kills its consumers.
// A consumer writes down which [Claim.Redelivered] claims it starts, so that its entry outlives it.
// A backend that has this interface must set that field.
type StartKeeper interface {
	// SaveStarts replaces a consumer's entry, or with no bytes deletes it. Any client may do either.
	// A consumer's name has the characters of a group's. An entry is opaque and at most 8 KiB.
	// It is kept for at least an hour, and goes with its group or in about a day.
	SaveStarts(ctx context.Context, topic, group, consumer string, entry []byte) error
	// LoadStarts returns a group's entries, by consumer, with every save that had returned.
	LoadStarts(ctx context.Context, topic, group string) (map[string][]byte, error)
}

// Pinger is the optional interface for asking whether the broker is up.
type Pinger interface {
	// Ping makes one cheap round trip, and changes nothing.
	Ping(ctx context.Context) error
}

// Housekeeper is an optional interface for tools that work in a namespace
// of their own and remove it afterwards, as anydelay compare does.
type Housekeeper interface {
	// Describe reports what the broker lets this account see. A setting that
	// it may not read is left out, without an error.
	Describe(ctx context.Context) (Description, error)

	// RemoveNamespace deletes all that the backend's namespace has on the broker,
	// waiting messages too. Nothing else uses the namespace by then, and only
	// Close follows. It is not an error if some of it is already gone.
	RemoveNamespace(ctx context.Context, used Usage) error
}

// Description says what a broker is, and how well it keeps what it has acknowledged.
type Description struct {
	Product    string    `json:"product"` // such as "Redis" or "Valkey"
	Version    string    `json:"version"` // empty if the broker does not tell
	Durability []Setting `json:"durability"`
}

// Setting is one of a broker's settings, under the broker's own name, such as appendfsync.
type Setting struct {
	Name  string `json:"name"`
	Value string `json:"value"`
}

// Usage lists what may have been created in a namespace, for brokers that cannot list it themselves.
type Usage struct {
	Topics []string
	Groups []string // each may exist on any of the topics
}
