package logengine

import (
	"context"
	"slices"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
)

// fetchMarksAge is how old a reading of the marks may be to serve a Fetch.
const fetchMarksAge = 250 * time.Millisecond

type subscription struct {
	topic        string
	timers       *timers
	receiver     Receiver
	withdrawals  withdrawals
	releaseMarks func()
	repeats      repeats
}

// receipt is a claim's state. A claim that is done or released is settled at once. One that has
// failed first gets a replacement, its retry or dead letter, and is settled once the broker has that.
// A letter that comes with a retry is stored before that is sent, and a snooze's mark after it.
// The core repeats a Settle that fails, and never runs two at once, so the state needs no lock.
type receipt struct {
	Delivery
	letter, replacement Write
	snooze              *envelope.Copy // of the replacement, if that is a snooze of a timer
	buriedTimer         bool           // a timer's dead letter has been sent
	settled             bool
	repeats             []Delivery
}

func receiptOf(claim *driver.Claim) *receipt { return claim.Receipt.(*receipt) }

func (b *Backend) newSubscription(topic string, receiver Receiver) *subscription {
	b.CheckTimers()
	reader, release := b.readers.Acquire(topic)
	return &subscription{topic: topic, timers: b.timers, receiver: receiver, withdrawals: withdrawals{topic, reader, b.pauses}, releaseMarks: release}
}

// Fetch drops what is withdrawn or repeated. If the marks cannot be read it leaves
// the claims unchecked, and the Renew that the core then makes reports why.
func (s *subscription) Fetch(ctx context.Context, limit driver.Limit) ([]*driver.Claim, error) {
	deliveries, err := s.receiver.Receive(ctx, limit)
	if err != nil {
		return nil, err
	}
	if observer, ok := s.receiver.(FetchObserver); ok {
		defer observer.FetchDone()
	}
	for _, d := range deliveries {
		d.Record().FindTimer()
	}
	withdrawn, checked, err := s.withdrawals.ofRecords(ctx, recordsOf(deliveries), fetchMarksAge)
	var dropped []Delivery
	standing := make([]Delivery, 0, len(deliveries))
	for i, d := range deliveries {
		if err == nil && withdrawn[i] {
			dropped = append(dropped, d)
		} else {
			standing = append(standing, d)
		}
	}
	receipts, finished := s.repeats.admit(standing)
	claims := make([]*driver.Claim, len(receipts))
	for i, r := range receipts {
		claims[i] = r.Record().Claim(checked, r)
		claims[i].Redelivered, claims[i].MaybeReleased = r.Redelivered()
	}
	_ = s.receiver.Ack(ctx, append(dropped, finished...)) // one that comes again is dropped again
	return claims, nil
}

func recordsOf(deliveries []Delivery) []*envelope.Record {
	records := make([]*envelope.Record, len(deliveries))
	for i, d := range deliveries {
		records[i] = d.Record()
	}
	return records
}

// Renew reads the marks to their end. A log has no lease to extend.
func (s *subscription) Renew(ctx context.Context, claims []*driver.Claim) ([]driver.Status, error) {
	deliveries := make([]Delivery, len(claims))
	for i, claim := range claims {
		deliveries[i] = receiptOf(claim).Delivery
	}
	anyHeld := func() bool {
		return slices.ContainsFunc(deliveries, func(d Delivery) bool { return d.State() == Held })
	}
	var withdrawn []bool
	if anyHeld() { // the loss of claims is reported even while the broker is away
		var err error
		if withdrawn, _, err = s.withdrawals.ofRecords(ctx, recordsOf(deliveries), 0); err != nil && anyHeld() {
			return nil, err
		}
	}
	statuses := make([]driver.Status, len(claims))
	for i, d := range deliveries {
		if withdrawn == nil || d.State() != Held {
			statuses[i] = driver.Lost
		} else if withdrawn[i] {
			statuses[i] = driver.Withdrawn
		}
	}
	return statuses, nil
}

func (s *subscription) Close(ctx context.Context) error {
	defer s.releaseMarks()
	return s.receiver.Close(ctx)
}
