//go:build upgrade

package upgradetest

import (
	"testing"
	"time"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/internal/systemtest/upgradetest/agent"
)

// The topics of everyState. The first has the groups "running" and "stopped", and the last the group "worker".
const groupedTopic, ungroupedTopic, abandonedTopic = "orders", "ungrouped", "abandoned"

// everyState is what a release has left on a broker, apart from what it cancelled or replaced.
type everyState struct {
	due time.Time

	// These are in the backlog of "stopped". Their names say what became of them in "running". The retry is at due.
	done, dead, retrying delay.Message
	// These wait for about due, or for nine years. The last three are named.
	plain, large, distant, untouched, replaced, revived delay.Message

	kept    delay.Message // on ungroupedTopic
	claimed delay.Message // on abandonedTopic, by a process that was killed
}

// storeEveryState runs a release until it has stored messages in every state. It also cancels the name "d".
func storeEveryState(t *testing.T, url, released string, lead time.Duration) (s everyState) {
	const topic = groupedTopic
	now := func(state string, headers ...string) delay.Message {
		return message(state, idAt(time.Now()), headers...)
	}

	// This process is killed before the other starts, so that its relay has no other messages to duplicate.
	killed := start(t, released, url)
	s.claimed = now("claimed", agent.HangHeader, "yes")
	killed.join(abandonedTopic, "worker")
	killed.publish(abandonedTopic, s.claimed)
	killed.awaitAttempts(abandonedTopic, "worker", s.claimed)
	killed.kill()

	old := start(t, released, url)
	for _, group := range []string{"running", "stopped", "deleted"} {
		old.join(topic, group)
	}
	old.do("Stop", agent.Call{Topic: topic, Group: "stopped"})
	old.do("Stop", agent.Call{Topic: topic, Group: "deleted"})
	old.do("DeleteGroup", agent.Call{Topic: topic, Group: "deleted"})

	s.done, s.dead = now("done"), now("dead", agent.DeadLetterHeader, "card declined")
	old.publish(topic, s.done, s.dead)
	old.awaitAttempts(topic, "running", s.done, s.dead)
	s.due = wholeSecondIn(lead)
	retryAt := s.due.Format(time.RFC3339)
	s.retrying = now("retrying", agent.RetryAtHeader, retryAt)
	cancelledRetry := now("cancelled retry", agent.RetryAtHeader, retryAt)
	old.publish(topic, s.retrying, cancelledRetry)
	old.awaitAttempts(topic, "running", s.retrying, cancelledRetry)

	named := func(name, state string) delay.Message { return message(state, delay.NamedID(name, s.due)) }
	cancelled := message("cancelled", idAt(s.due))
	s.plain, s.distant = message("plain", idAt(s.due)), message("distant", idAt(s.due.AddDate(9, 0, 0)))
	s.large = message("large", idAt(s.due.Add(-1234*time.Millisecond)))
	s.large.Body = make([]byte, 512<<10)
	s.replaced, s.untouched, s.revived = named("a", "replaced"), named("b", "untouched"), named("c", "revived")
	s.kept = now("kept")
	old.publish(ungroupedTopic, s.kept)
	old.publish(topic, s.large, s.distant, cancelled, s.plain, named("a", "first"), s.untouched, named("c", "first"), named("d", "first"))
	old.cancel(topic, cancelled, cancelledRetry, s.revived, named("d", "first"))
	old.publish(topic, s.replaced, s.revived)
	old.do("Close", agent.Call{})
	return s
}

func (s everyState) waiting() []delay.Message {
	return []delay.Message{s.plain, s.large, s.distant, s.untouched, s.replaced, s.revived}
}
