// Package driver is what a backend implements. Programs that publish and
// consume use package delay instead.
//
// A backend only stores and moves records, in batches. Package delay, called
// "the core" here, validates input, encodes messages, merges concurrent calls,
// holds a claim until its millisecond, runs handlers, decides on retries and
// dead letters, and tries again after an outage. Package conformance checks
// that a backend and the core together keep the contract.
//
// These rules hold for every method:
//
//   - Topic and group names are 1 to 64 of A-Z a-z 0-9 . _ - and names that
//     differ in any byte are different.
//   - A method returns soon after its context ends, even if the broker is silent.
//   - When the broker is down or refuses for now, a method returns an error that
//     names the cause, and does not wait for it to recover. The core calls again
//     after a pause, and that call reconnects. An error that wraps [ErrRefused],
//     [ErrInvalid] or [ErrNoGroup] is final.
//   - A write that failed may have taken effect, so each is safe to repeat. Only
//     what was not stored is sent again: see [PartialError] and [Subscription.Settle].
//   - Slices belong to the caller. Payloads are never modified, so either side may keep them.
//   - No error or log line shows a password.
//
// The interfaces never gain methods. A new call comes as an optional interface,
// which [As] finds, and gives [errors.ErrUnsupported] on a backend that lacks it.
package driver

import (
	"context"
	"errors"
	"iter"
)

var (
	// ErrInvalid marks a mistake in what the user asked for, such as a wrong URL.
	// It is the same value as delay.ErrInvalid.
	ErrInvalid = errors.New("invalid argument")

	// ErrNoGroup marks a call on a group that does not exist.
	// It is the same value as delay.ErrNoGroup.
	ErrNoGroup = errors.New("no such group")

	// ErrRefused marks a failure that lasts until an operator acts: a missing
	// permission, a conflicting setting, or data in a newer format.
	// It is the same value as delay.ErrRefused.
	ErrRefused = errors.New("refused")

	// ErrPaused is what Fetch returns while its group is paused: see [Pauser].
	ErrPaused = errors.New("the group is paused")
)

// PartialError is the error of a Put that has stored some of its records, or may
// yet store them, where repeating the Put would deliver those twice.
type PartialError struct {
	// Err is the cause.
	Err error
	// Resume goes on with records[from:to] of that Put, and returns nil once they
	// are all stored. It sends again only what failed, and otherwise follows Put's
	// rules. The core calls it in place of Put, until it succeeds or the caller gives
	// up. Each range is one caller's, so calls for different ranges run concurrently.
	Resume func(ctx context.Context, from, to int) error
}

func (e *PartialError) Error() string { return e.Err.Error() }

// Unwrap returns the cause.
func (e *PartialError) Unwrap() error { return e.Err }

// Backend is one namespace on one broker. It is safe for concurrent use.
type Backend interface {
	// Put returns once the broker has stored every record. A record comes due
	// at its ID's due time or now, whichever is later. It then goes to each group
	// that exists at that time or, if there is none, to the next one created.
	//
	// A record with a named ID replaces any that is waiting under that ID, and
	// undoes an earlier Cancel. A batch holds at most 1,000 records, and at most
	// 1 MiB of payloads. It may repeat an ID; the later record wins.
	//
	// A Put that can fail for only some of its records returns a [PartialError] then.
	Put(ctx context.Context, topic string, records []Record) error

	// Cancel withdraws up to 1,000 IDs from every group, whether they are waiting,
	// claimed, between retries or dead. A Fetch or Renew that asks the broker
	// after Cancel has returned sees it. An unknown ID is not an error.
	Cancel(ctx context.Context, topic string, ids []ID) error

	// Subscribe creates the group if it does not exist, and joins it.
	// The context bounds this call only.
	Subscribe(ctx context.Context, topic, group string) (Subscription, error)

	// Stats counts a topic's records. A topic that was never used has none,
	// and asking does not create it.
	Stats(ctx context.Context, topic string) (Stats, error)

	// DeadLetters lists a group's dead letters without holding them all in memory.
	// The loop's body may call any other method. An error ends the sequence.
	DeadLetters(ctx context.Context, topic, group string) iter.Seq2[DeadLetter, error]

	// Redrive makes dead letters claimable at once, by that group alone and with
	// no failures. It returns how many of the IDs were dead letters. The IDs are
	// distinct; there may be none or very many.
	Redrive(ctx context.Context, topic, group string, ids []ID) (int, error)

	// Discard deletes dead letters. IDs and result are as for Redrive.
	Discard(ctx context.Context, topic, group string, ids []ID) (int, error)

	// DeleteGroup removes a group, its dead letters, and its share of everything
	// that has come due so far. The group has no open subscription.
	DeleteGroup(ctx context.Context, topic, group string) error

	// Close ends every goroutine and connection that the backend started.
	// The core calls it once, after it has closed all subscriptions.
	Close() error
}

// Subscription is one consumer's membership of a group. It outlives outages:
// after an error the core calls the same Subscription again.
//
// The core has at most one Fetch, one Renew and one Settle under way, and the
// three run concurrently. A Renew may name a claim that is being settled.
type Subscription interface {
	// Fetch waits for records and claims them, so that no other subscription of
	// the group gets them until they are settled or this one is gone. It claims
	// what is available and does not wait to fill the limit. It may return none.
	//
	// Fetch should return records a little before they are due, up to about two
	// seconds, because the core can then start them on their millisecond.
	//
	// The core ends the context whenever it wants no more for now. That
	// interrupts the waiting, but must not abandon claims: if a request to claim
	// has already been sent, Fetch finishes it and returns the claims.
	Fetch(ctx context.Context, limit Limit) ([]*Claim, error)

	// Renew keeps claims from expiring, and returns the status of each, in order,
	// as of no earlier than the start of the call. The core renews each unsettled
	// claim about twice a second, and starts a handler only on a claim that was
	// checked in the last second; that is all it takes to keep the Cancel promise.
	// A backend with leases need not extend one that has most of its time left.
	Renew(ctx context.Context, claims []*Claim) ([]Status, error)

	// Settle ends up to 1,000 claims. The core settles every claim, whatever Renew
	// said of it, and repeats the batch after an error: skip the outcomes that have
	// taken effect. An outcome must neither disturb the new holder of a lost claim
	// nor revive a withdrawn record.
	Settle(ctx context.Context, outcomes []Outcome) error

	// Close leaves the group, once what was settled is safe with the broker or the
	// context has ended. Claims that are still unsettled go to other subscriptions,
	// at once or when they expire. No other call is under way.
	Close(ctx context.Context) error
}
