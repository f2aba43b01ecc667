package conformance

import (
	"cmp"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/anydelay/anydelay/delay"
)

// history holds every call that the random run made, by ID.
type history struct {
	mu        sync.Mutex
	histories []*idHistory
}

// idHistory is the calls on one ID. The first is a Publish, and only the last, or a purge, may have failed.
type idHistory struct {
	id      delay.ID
	named   bool
	headers map[string]string
	steps   []step

	// A version of a timer has the timer's name. Whichever call withdrew it is its second step, as a Cancel.
	timer       string
	withdrawnBy string
	// successor is the version whose Publish replaced this one, or failed and may have.
	successor *idHistory
}

// step is one Publish or Cancel of an ID.
type step struct {
	span
	cancel, succeeded bool
	body              []byte
}

func (h *history) add(histories ...*idHistory) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.histories = append(h.histories, histories...)
}

// addPublisher adds the messages of a publisher that has ended.
func (h *history) addPublisher(p *publisher, life span) {
	for id, m := range p.tried {
		h.add(&idHistory{id: id, steps: []step{{span: life, succeeded: p.sent[id], body: m.Body}}})
	}
}

func (s *idHistory) last() step { return s.steps[len(s.steps)-1] }

// decided reports whether the contract says that the last call wins.
func (s *idHistory) decided() bool {
	last := s.last()
	return last.succeeded && (len(s.steps) == 1 || !s.named || s.id.Due().Sub(last.to) >= namedMargin)
}

func (s *idHistory) publication() (p publication) {
	for _, step := range s.steps {
		if step.cancel {
			continue
		}
		p.calls = append(p.calls, step.span)
		switch {
		case !step.succeeded:
			p.excuse = failedPublish
		case len(p.calls) > 1 && s.id.Due().Sub(step.to) < namedMargin:
			p.excuse = lateReplace
		}
	}
	return p
}

// mustArrive reports whether each group must get the message: it was published after
// every attempt to cancel it, and in time if that was not the first call.
func (s *idHistory) mustArrive() bool {
	for i, step := range slices.Backward(s.steps) {
		if step.cancel {
			break
		}
		if step.succeeded {
			return i == 0 || step.to.Before(s.id.Due())
		}
	}
	return false
}

// finished reports whether the scripted handler has made its final attempt.
func (s *idHistory) finished(calls []call) bool {
	return slices.ContainsFunc(calls, func(c call) bool { return c.Attempt > scriptedFailures(s.headers) && !isSnoozed(c.Delivery) })
}

// isMissing reports whether a group is still owed the message.
func (s *idHistory) isMissing(callsOf func(delay.ID) []call) bool {
	if s.successor != nil && !s.last().succeeded {
		// A replacement that failed leaves either version, but not neither.
		return !s.finished(callsOf(s.id)) && !s.successor.finished(callsOf(s.successor.id))
	}
	return s.mustArrive() && !s.finished(callsOf(s.id))
}

// allows reports whether a delivery is one that the ID's calls allow.
func (s *idHistory) allows(m delay.Message) bool {
	steps := s.steps
	if s.named && s.decided() {
		steps = steps[len(steps)-1:]
	}
	return slices.ContainsFunc(steps, func(step step) bool {
		return !step.cancel && difference(m, delay.Message{Headers: s.headers, Body: step.body, Timer: s.timer}) == ""
	})
}

// evaluate waits for the messages that must arrive, and checks each group's deliveries against the history.
func (r *run) evaluate() {
	r.traffic.stop()
	histories := r.history.histories
	for _, s := range histories {
		s.addPurge(r.purged)
	}
	r.evaluateListings(histories)
	found := map[*group]*findings{}
	for _, g := range r.checkedGroups {
		found[g] = &findings{}
		if r.isPoisoned(g) {
			r.supervisor.awaitContained(found[g], g, r.poisons)
		}
		pending := slices.Clone(histories)
		r.awaitProgress(func() int {
			pending = slices.DeleteFunc(pending, func(s *idHistory) bool { return !r.isOwed(g, s, g.callsOf) })
			return len(pending)
		})
	}
	for _, s := range histories {
		sleepUntil(s.id.Due().Add(extraListenTime))
		if s.steps[0].succeeded {
			r.result.count(s)
		}
	}

	for _, g := range r.checkedGroups {
		f := found[g]
		r.evaluateDeadLetters(f, g, histories)
		r.evaluateCalls(f, g, histories)
		if g == r.limitedGroup {
			r.result.rate, r.result.peak = r.rate, g.auditRate(f, r.rate, membersPerGroup*defaultConcurrency)
		}
		r.result.pauses += len(g.pauses)
		for o, ids := range *f {
			r.result.violations[o] += len(ids)
		}
		r.report(r.withSeed(g.String()), *f)
	}
	if r.supervisor != nil {
		r.result.poisons, r.result.deaths = len(r.poisons), int(r.supervisor.deaths.Load())
	}
	if r.result.violations[duplicated] > 0 {
		for _, i := range r.incidents.seenBy(r.checkedGroups[0]) {
			r.Logf("%s to %s: %s", clock(i.from), clock(i.to), i.name)
		}
	}
	r.Logf("result:\n%s%s", resultHeader, r.result.row())
	if r.soakReport != "" {
		r.must("write the report", r.result.appendTo(r.soakReport))
	}
}

func (r *run) withSeed(where string) string {
	return fmt.Sprintf("%s, with ANYDELAY_CONFORMANCE_SEED=%d", where, r.seed)
}

// isOwed reports whether a group's handler has yet to finish a message.
func (r *run) isOwed(g *group, s *idHistory, callsOf func(delay.ID) []call) bool {
	if r.isPoisoned(g) && s.headers[poisonHeader] != "" {
		return false
	}
	return s.isMissing(callsOf)
}

func (r *run) evaluateDeadLetters(f *findings, g *group, histories []*idHistory) {
	missing, purged := map[delay.ID]bool{}, map[delay.ID]bool{}
	for _, s := range histories {
		if s.withdrawnBy == purgedLabel {
			purged[s.id] = true
		} else if s.headers[permanentHeader] != "" && s.mustArrive() {
			missing[s.id] = true
		}
	}
	var listErr error
	r.awaitProgress(func() int {
		ctx, cancel := r.call()
		defer cancel()
		for letter, err := range r.topic.client.DeadLetters(ctx, r.topic.name, g.name) {
			listErr = err
			delete(missing, letter.ID)
			if purged[letter.ID] {
				f.add(unwanted, letter.ID, "%.40q is a dead letter after it was purged", letter.Body)
			} else if err == nil && letter.Headers[permanentHeader] == "" && (letter.Headers[poisonHeader] == "" || !r.isPoisoned(g)) {
				f.add(unwanted, letter.ID, "%.40q is a dead letter: %s", letter.Body, letter.Error)
			}
		}
		if len(missing) > 0 {
			time.Sleep(time.Second)
		}
		return len(missing)
	})
	for id := range missing {
		f.add(lost, id, "is not among the dead letters (error from listing them: %v)", listErr)
	}
}

func (r *run) evaluateCalls(f *findings, g *group, histories []*idHistory) {
	g.mu.Lock()
	defer g.mu.Unlock()
	r.result.calls += g.total
	repeats := g.duplicateChecker()
	var mostCalls []call
	known := make(map[delay.ID]bool, len(histories))
	for _, s := range histories {
		known[s.id] = true
		calls, last := g.calls[s.id], s.last()
		// A child reports a call as it ends, so they may be out of order.
		slices.SortFunc(calls, func(a, b call) int { return a.Began.Compare(b.Began) })
		g.auditEach(f, calls)
		r.evaluateSnoozes(f, calls, repeats.incidents)
		if r.isOwed(g, s, func(id delay.ID) []call { return g.calls[id] }) {
			f.add(lost, s.id, "was published at %s and came %d times", clock(s.steps[0].to), len(calls))
		}
		for _, c := range calls {
			if last.cancel && last.succeeded && r.afterCancel(c.Began, last.to) {
				f.add(unwanted, s.id, "began %v after it was %s", c.Began.Sub(last.to), cmp.Or(s.withdrawnBy, "cancelled"))
			} else if !s.allows(c.Message) {
				f.add(unwanted, s.id, "came as %.40q with the headers %q, after %d calls", c.Body, c.Headers, len(s.steps))
			}
		}
		if len(calls) < 2 {
			continue
		}
		if cause, permitted := repeats.evaluate(s.publication(), calls); !permitted {
			f.add(duplicated, s.id, "was published at %s and came as %s", clock(s.steps[0].to), describe(calls))
		} else if cause != "" {
			r.result.excused[cause]++
			if len(calls) > len(mostCalls) {
				mostCalls = calls
			}
		}
	}
	if mostCalls != nil {
		r.Logf("%v had %d calls; the most repeated message, %q, came %d times: %.400s", g, g.total, mostCalls[0].Headers, len(mostCalls), describe(mostCalls))
	}
	for id, calls := range g.calls {
		if !known[id] {
			f.add(unwanted, id, "%.40q was never published", calls[0].Body)
		}
	}
}

// evaluateSnoozes counts the snoozes among one ID's calls, and checks that none changed the attempt. A crash may.
func (r *run) evaluateSnoozes(f *findings, calls []call, incidents []incident) {
	for i, c := range calls {
		if !isSnoozed(c.Delivery) {
			continue
		}
		r.result.snoozes++
		if i+1 < len(calls) && calls[i+1].Attempt != c.Attempt && !slices.ContainsFunc(incidents, func(in incident) bool {
			return in.reachesConsumer(c.consumer) && in.overlaps(span{c.Began, calls[i+1].Began})
		}) {
			f.add(miscounted, c.ID, "was snoozed, and came as %s", describe(calls))
		}
	}
}
