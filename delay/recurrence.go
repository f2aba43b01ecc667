package delay

import (
	"context"
	"crypto/sha256"
	"maps"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/handling"
	"github.com/anydelay/anydelay/internal/shared/payload"
)

// withRecurrence lets cron.Repeat learn which occurrence the attempt is for, and name the next.
func (a *attempt) withRecurrence(ctx context.Context) context.Context {
	return handling.WithRecurrence(ctx, handling.Recurrence{
		Occurrence: a.note.occurrence,
		Begin: func(occurrence, next time.Time) {
			if a.note.occurrence, a.next = occurrence, next; a.onNext != nil {
				a.onNext(occurrence, next)
			}
		},
	})
}

// advance snoozes a schedule to its next occurrence, which starts afresh.
func (a *attempt) advance() driver.Outcome {
	a.note = note{occurrence: a.next}
	return a.retryAt(0, a.next, "")
}

// occurrenceRecord returns a schedule's occurrence as a message that runs once. Its ID is due at the occurrence,
// and is the same each time, so that giving up again after a crash makes no second dead letter.
func (a *attempt) occurrenceRecord(group string) driver.Record {
	content, _ := payload.Decode(a.claim.Payload) // it has been delivered
	msg := messageOf(ID(a.claim.ID), content)
	sum := sha256.Sum256(append(msg.ID[:], group...))
	msg.Headers = map[string]string{handling.ScheduleIDHeader: msg.ID.String()}
	maps.Copy(msg.Headers, content.Headers)
	delete(msg.Headers, handling.SpecHeader)
	msg.ID = newID(a.note.occurrence, randomVersion, [10]byte(sum[:10]))
	return msg.record()
}
