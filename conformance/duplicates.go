package conformance

import (
	"slices"
	"time"
)

// commitTime is how long after a handler's start, or a relay's move, the broker may still lack a durable
// record of it. An incident that comes later does not excuse a repeat.
const commitTime = 3 * time.Second

// publication is what the suite knows of the Publish calls on one ID.
type publication struct {
	calls []span
	// excuse, if set, says why the contract lets these calls leave several copies.
	excuse string
}

const (
	failedPublish = "Publish failed"
	lateReplace   = "named ID published too late"
)

// duplicateChecker decides which of a group's repeated calls NoDuplicates permits.
type duplicateChecker struct {
	namespace string
	incidents []incident
	stalls    *stallMeter
}

func (g *group) duplicateChecker() duplicateChecker {
	return duplicateChecker{g.c.namespace, g.c.incidents.seenBy(g), g.c.stalls}
}

// evaluate finds the calls on one ID that repeat an attempt, or follow the last that was
// needed. It returns the cause of the first of them, and false if any has no cause.
func (j duplicateChecker) evaluate(p publication, calls []call) (cause string, permitted bool) {
	calls = slices.Clone(calls)
	// A child reports a call as it ends, so they may be out of order.
	slices.SortStableFunc(calls, func(a, b call) int { return a.Began.Compare(b.Began) })
	needed := scriptedFailures(calls[0].Headers) + 1
	for n := range calls {
		calls[n].Attempt = min(calls[n].Attempt, needed)
		if isAwake(calls[n].Delivery) {
			calls[n].Attempt++ // the call after a snooze is a step further, as a retry is
		}
		first := slices.IndexFunc(calls, func(c call) bool { return c.Attempt == calls[n].Attempt })
		if first == n {
			continue
		}
		found := j.causeOf(calls[n], calls[first], calls[:n], p)
		if found == "" {
			return "", false
		}
		if cause == "" {
			cause = found
		}
	}
	return cause, true
}

// causeOf names what could have led to a repeat of the first call, or returns "".
func (j duplicateChecker) causeOf(repeat, first call, earlier []call, p publication) string {
	find := func(touches func(incident) bool) string {
		for _, i := range j.incidents {
			if !i.from.After(repeat.Began) && touches(i) {
				return i.name
			}
		}
		return ""
	}

	// Among earlier calls with the same attempt, only the latest counts, or one incident would excuse any
	// number of repeats. Every call with a lower attempt counts, since each may have stored a retry.
	foundLatest := false
	for _, c := range slices.Backward(earlier) {
		if c.Attempt > repeat.Attempt || c.Attempt == repeat.Attempt && foundLatest {
			continue
		}
		foundLatest = foundLatest || c.Attempt == repeat.Attempt
		uncommitted := span{c.Began, j.committed(c.Began)}
		if name := find(func(i incident) bool { return i.reachesConsumer(c.consumer) && i.overlaps(uncommitted) }); name != "" {
			return name + " during handling"
		}
	}
	if p.excuse != "" || len(p.calls) == 0 {
		return p.excuse
	}
	if name := find(func(i incident) bool { return i.cutsConnections && slices.ContainsFunc(p.calls, i.overlaps) }); name != "" {
		return name + " during Publish"
	}
	if waiting := (span{p.calls[0].from, j.committed(first.Began)}); first.Attempt > 1 || first.ID.Due().After(waiting.from) {
		if name := find(func(i incident) bool { return i.reachesWaiting(j.namespace) && i.overlaps(waiting) }); name != "" {
			return name + " during the delay"
		}
	}
	return ""
}

// committed returns the time by which the broker must have a durable record of work that started at began.
func (j duplicateChecker) committed(began time.Time) time.Time {
	usual := began.Add(commitTime)
	return usual.Add(2 * j.stalls.longest(began, usual))
}
