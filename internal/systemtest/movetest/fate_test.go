//go:build move

package movetest

import (
	"errors"
	"time"

	"github.com/anydelay/anydelay/delay"
)

// fate is what the running group's handler does with a message. It travels in a header. Other groups succeed.
type fate string

const (
	succeeds  fate = ""
	retries   fate = "retries"  // fails once, and succeeds at retryAt
	keepsOn   fate = "keeps on" // fails twice, and waits until parkedUntil
	snoozes   fate = "snoozes"  // until parkedUntil
	dies      fate = "dies"     // fails once, and then for good
	fateField      = "fate"
)

const (
	// shortWait is the longest that the test waits for a live message. It is beyond what a mover leaves to come due.
	shortWait = 30 * time.Second
	// longWait is the least by which a message outlasts the test.
	longWait = 3 * time.Hour
)

var errDeclined = errors.New("the card was declined")

func fateOf(m delay.Message, group string) fate {
	if group != runningGroup {
		return succeeds
	}
	return fate(m.Headers[fateField])
}

// lastAttempt returns the last that is made during the test.
func (f fate) lastAttempt() int {
	if f == succeeds || f == snoozes {
		return 1
	}
	return 2
}

func retryAt(id delay.ID) time.Time { return id.Due().Add(shortWait) }

// parkedUntil is over 25 h ahead for half of the IDs, where a log keeps a timer in another way.
func parkedUntil(id delay.ID) time.Time {
	return id.Due().Add(longWait + time.Duration(id[15]%2)*24*time.Hour)
}

func outcomeOf(d delay.Delivery) error {
	switch f := fateOf(d.Message, d.Group); {
	case f == snoozes:
		return delay.Snooze(time.Until(parkedUntil(d.ID)))
	case f == retries && d.Attempt == 1:
		return delay.RetryAfter(max(0, time.Until(retryAt(d.ID))), errDeclined)
	case f == succeeds || f == retries:
		return nil
	case d.Attempt == 1:
		return delay.RetryAfter(0, errDeclined)
	case f == dies:
		return delay.Permanent(errDeclined)
	}
	return delay.RetryAfter(time.Until(parkedUntil(d.ID)), errDeclined)
}
