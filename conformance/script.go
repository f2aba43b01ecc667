package conformance

import (
	"context"
	"strconv"
	"time"

	"github.com/anydelay/anydelay/delay"
)

// These headers tell the scripted handler what to do, in whichever process it runs.
const (
	failuresHeader  = "failures" // how many attempts fail
	permanentHeader = "doomed"   // the failure is permanent
	slowHeader      = "slow"     // how long each call takes
	snoozeHeader    = "snooze"   // until how long after its due time the message is snoozed
	poisonHeader    = "poison"   // it kills a process whose task says so
)

var scriptedBackoff = delay.Backoff(func(attempt int) time.Duration {
	if attempt == 1 {
		return 100 * time.Millisecond
	}
	return ladderDelay
})

func scripted(_ context.Context, d delay.Delivery) error {
	time.Sleep(scriptedDuration(d.Headers, slowHeader))
	switch {
	case d.Headers[permanentHeader] != "":
		return delay.Permanent(errRefusedByHandler)
	case d.Attempt <= scriptedFailures(d.Headers):
		return errRefusedByHandler
	case isSnoozed(d):
		return delay.Snooze(max(0, time.Until(snoozeEnd(d))))
	}
	return nil
}

func scriptedFailures(headers map[string]string) int {
	n, _ := strconv.Atoi(headers[failuresHeader]) // none if there is no header
	return n
}

func scriptedDuration(headers map[string]string, name string) time.Duration {
	d, _ := time.ParseDuration(headers[name]) // 0 if there is no header
	return d
}

func snoozeEnd(d delay.Delivery) time.Time {
	return d.ID.Due().Add(scriptedDuration(d.Headers, snoozeHeader))
}

// isSnoozed reports whether the scripted handler snoozes a delivery. Processes share no memory
// and a snooze leaves the attempt as it is, so only Delivery.At tells the two calls apart.
func isSnoozed(d delay.Delivery) bool {
	return d.Headers[snoozeHeader] != "" && d.At.Before(snoozeEnd(d))
}

// isAwake reports whether a delivery is the one that follows a scripted snooze.
func isAwake(d delay.Delivery) bool { return d.Headers[snoozeHeader] != "" && !isSnoozed(d) }
