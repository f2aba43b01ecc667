package conformance

import (
	"context"
	"fmt"
	"time"

	"github.com/anydelay/anydelay/delay"
)

// cancelTarget is what a planned cancel of a timer names.
type cancelTarget int

const (
	byName cancelTarget = iota
	latestVersion
	firstVersion // which may have been replaced
	cancelTargets
)

// drawTimerCalls plans calls that are far enough apart to find a version waiting, overdue, retrying or snoozed.
func (t *traffic) drawTimerCalls(client int) []plannedCall {
	calls := []plannedCall{{client: client, delay: t.drawDelay()}}
	for range t.random.IntN(4) {
		after := t.upTo(2500 * time.Millisecond)
		if after > clockMargin { // any sooner, and either client's call could win
			client = t.random.IntN(len(t.clients))
		}
		calls = append(calls, plannedCall{
			after: after, client: client, delay: t.drawDelay(),
			cancel: t.random.IntN(5) < 2, target: cancelTarget(t.random.IntN(int(cancelTargets))),
		})
	}
	if len(calls) == 2 && !calls[1].cancel { // the rarest of the sequences would otherwise be missing from a short run
		calls = append(calls, plannedCall{client: client, cancel: true, target: firstVersion})
	}
	return calls
}

// playTimers makes a scenario's calls on a batch of timers, up to the first that fails or the
// end of the context. It returns the history of each version.
func (t *traffic) playTimers(ctx context.Context, p scenario, firstSerial int) (versions []*idHistory) {
	var present []*idHistory // none after a cancel
	for n, a := range p.plannedCalls {
		if time.Sleep(a.after); n > 0 && ctx.Err() != nil {
			break
		}
		due, msgs := time.Now().Add(a.delay), make([]delay.Message, p.size)
		for i := range msgs {
			name := fmt.Sprint("timer ", firstSerial+i)
			switch {
			case !a.cancel:
				msgs[i] = delay.Timer(name, due, fmt.Appendf(nil, "%s, call %d", name, n+1))
				msgs[i].Headers = p.headers
			case a.target == byName:
				msgs[i].ID = delay.TimerID(name)
			case a.target == firstVersion:
				msgs[i].ID = versions[i].id
			default:
				msgs[i].ID = versions[len(versions)-p.size+i].id
			}
		}
		made := t.call(a, msgs)

		withdrawal := step{span: made.span, cancel: true, succeeded: made.succeeded}
		switch {
		case !a.cancel:
			for i, m := range msgs {
				made.body = m.Body
				version := &idHistory{id: m.ID, timer: m.Timer, headers: p.headers, steps: []step{made}}
				if versions = append(versions, version); present != nil {
					present[i].withdraw(withdrawal, "replaced")
					present[i].successor = version
				}
			}
			if present = versions[len(versions)-p.size:]; made.succeeded {
				t.published.Add(int64(p.size))
			}
		case a.target == byName:
			for _, version := range present {
				version.withdraw(withdrawal, "cancelled by name")
			}
			present = nil
		case present != nil && present[0].id == msgs[0].ID:
			for _, version := range present {
				version.withdraw(withdrawal, "cancelled by ID")
			}
			present = nil
		}
		if !made.succeeded {
			break
		}
	}
	return versions
}

func (s *idHistory) withdraw(by step, how string) { s.steps, s.withdrawnBy = append(s.steps, by), how }
