package conformance

import (
	"fmt"
	"time"

	"github.com/anydelay/anydelay/delay"
)

// series returns n messages, due a step apart, whose bodies say what they are.
func series(label string, n int, first time.Time, step time.Duration) []delay.Message {
	msgs := make([]delay.Message, n)
	for i := range msgs {
		msgs[i] = delay.At(first.Add(time.Duration(i)*step), fmt.Appendf(nil, "%s %d", label, i))
	}
	return msgs
}

// dueNow returns n messages that are due at once.
func dueNow(label string, n int) []delay.Message { return series(label, n, time.Now(), 0) }

// mixedDelays returns n messages due over the next few seconds, some of which pass
// through a log backend's levels and some not.
func mixedDelays(label string, n int) []delay.Message {
	return series(label, n, time.Now(), (ladderDelay+time.Second/2)/time.Duration(n))
}

// timers returns a new version of each of n timers, which are named after the label.
func timers(label string, n int, due time.Time, version string) []delay.Message {
	msgs := make([]delay.Message, n)
	for i := range msgs {
		name := fmt.Sprint(label, " ", i)
		msgs[i] = delay.Timer(name, due, []byte(version+": "+name))
	}
	return msgs
}

func namesOf(msgs ...delay.Message) []string {
	names := make([]string, len(msgs))
	for i, m := range msgs {
		names[i] = m.Timer
	}
	return names
}

// withHeaders gives all the messages the same headers.
func withHeaders(headers map[string]string, msgs ...delay.Message) []delay.Message {
	for i := range msgs {
		msgs[i].Headers = headers
	}
	return msgs
}

func idsOf(msgs ...delay.Message) []delay.ID {
	ids := make([]delay.ID, len(msgs))
	for i, m := range msgs {
		ids[i] = m.ID
	}
	return ids
}
