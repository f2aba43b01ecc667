package delay

import (
	"context"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/payload"
)

// DelayPublisher schedules and cancels messages. [Client] is one.
type DelayPublisher interface { //nolint:revive // the name is the product's vocabulary, also outside this package
	// Publish returns nil once the broker has stored every message. After an
	// error other than [ErrInvalid], any of them may be stored.
	Publish(ctx context.Context, topic string, msgs ...Message) error
	// Cancel withdraws messages: no handler starts for them later than one
	// second after it has returned. An unknown ID is no error.
	Cancel(ctx context.Context, topic string, ids ...ID) error
}

// DelayConsumer handles messages as they come due. [Client] is one.
type DelayConsumer interface { //nolint:revive // as for DelayPublisher
	// Consume calls h for each due message of the topic, until ctx ends.
	Consume(ctx context.Context, topic string, h Handler, opts ...ConsumeOption) error
}

// Handler handles one delivery. Returning nil settles the message; an error or
// a panic retries it, as [Backoff], [RetryAfter] and [Permanent] say. [Snooze] puts it off.
//
// Its context has the values of Consume's, and ends only at the [HandlerTimeout], when the
// drain time runs out, or when another consumer has been given the message. A handler that
// returns the error of Consume's own context, once that has ended, hands the
// message back: it is neither handled nor counted as a failure.
type Handler func(ctx context.Context, d Delivery) error

// Message is what is published and later delivered, byte for byte.
type Message struct {
	// ID carries the due time. A zero ID is an ErrInvalid.
	ID ID
	// Key is optional, and at most 1 KiB. It is the partition key when the
	// message is forwarded to Kafka.
	Key string
	// Headers are at most 64 entries and 16 KiB. Names are non-empty UTF-8.
	Headers map[string]string
	// Body is at most 512 KiB.
	Body []byte
	// Timer is the name of the timer that this message sets, if any: see [Timer].
	Timer string
}

// After returns a message with a new ID that is due d from now, at most ten years.
func After(d time.Duration, body []byte) Message { return At(time.Now().Add(d), body) }

// At returns a message with a new ID. One whose time is past comes due when it is published.
func At(due time.Time, body []byte) Message { return Message{ID: randomID(due), Body: body} }

// Named returns a message whose ID follows from its name and due time, which
// must be a whole second. Until 2 s before it is due, publishing that ID again
// replaces the message, cancelling removes it, and publishing after that brings
// it back. The same name with another due time is another message.
func Named(name string, due time.Time, body []byte) Message {
	return Message{ID: NamedID(name, due), Body: body}
}

// Timer returns a message that sets the timer of that name, which is 1 to 256 bytes of UTF-8.
// A topic has at most one: publishing it replaces any earlier version, even one that is overdue,
// retrying or snoozed, and leaves only that version's dead letters.
//
// The message's own ID is new, and addresses this version alone. [TimerID] addresses them all.
func Timer(name string, due time.Time, body []byte) Message {
	if name == "" {
		// An empty Timer field would make an ordinary message. Publish refuses this ID instead.
		return Message{ID: TimerID(name), Body: body}
	}
	return Message{ID: randomID(due), Body: body, Timer: name}
}

func (m Message) content() payload.Content {
	return payload.Content{Key: m.Key, Headers: m.Headers, Body: m.Body}.WithTimer(m.Timer)
}

func (m Message) record() driver.Record {
	record := driver.Record{ID: driver.ID(m.ID), Payload: m.content().Encode()}
	if m.Timer != "" {
		record.Timer = payload.TimerID(m.Timer)
	}
	return record
}

func messageOf(id ID, c payload.Content) Message {
	return Message{ID: id, Key: c.Key, Headers: c.Headers, Body: c.Body, Timer: c.Timer()}
}

// Delivery is a message as a handler gets it. The handler may keep and change it.
type Delivery struct {
	Message
	Topic, Group string
	// Attempt starts at 1. It counts failures, and may count crashes of a
	// consumer that held the message, but never a snooze or a hand-back.
	Attempt int
	// At is when the handler was to start: the due time, or that of the retry, snooze or redrive.
	At time.Time
}
