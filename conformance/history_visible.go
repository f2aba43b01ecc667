package conformance

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
)

// listInterval is the pause between the random run's listings.
const listInterval = 1500 * time.Millisecond

// listing is a call of Waiting that succeeded.
type listing struct {
	span
	// found has each ID that was listed, with how often that was for no group.
	found map[delay.ID]int
}

// keepListing lists the topic while there is traffic. A listing may fail in an outage, but must not be wrong.
func (t *traffic) keepListing(ctx context.Context) {
	for n := 0; ctx.Err() == nil; n++ {
		select {
		case <-ctx.Done():
		case <-time.After(listInterval):
		}
		if t.rate.Load() == 0 {
			continue
		}
		l := listing{span: span{from: time.Now()}, found: map[delay.ID]int{}}
		listed, err := listWaiting(ctx, t.clients[n%len(t.clients)], t.topic, delay.Filter{})
		if l.to = time.Now(); err != nil {
			continue
		}
		for _, p := range listed {
			switch {
			case p.Key == probeKey:
			case p.Group == "":
				l.found[p.ID]++
			default:
				l.found[p.ID] += 0
			}
		}
		t.listings = append(t.listings, l)
	}
}

// settledDuring returns the call that decides what a listing has of the ID, unless one failed or was under way.
func (s *idHistory) settledDuring(l span) (_ step, settled bool) {
	before := s.stepsBefore(l.to)
	if len(before) == 0 || slices.ContainsFunc(before, func(st step) bool { return !st.succeeded || !st.to.Before(l.from) }) {
		return step{}, false
	}
	last := before[len(before)-1]
	return last, !s.named || len(before) == 1 || s.id.Due().Sub(last.to) >= namedMargin
}

// stepsBefore returns those that had begun by then.
func (s *idHistory) stepsBefore(then time.Time) []step {
	if i := slices.IndexFunc(s.steps, func(st step) bool { return st.from.After(then) }); i >= 0 {
		return s.steps[:i]
	}
	return s.steps
}

func (r *run) evaluateListings(histories []*idHistory) {
	var f findings
	for _, l := range r.traffic.listings {
		if l.overlaps(r.purged) { // which may have reached any message, or none
			continue
		}
		for _, s := range histories {
			count, listed := l.found[s.id]
			waited := s.id.Due().Sub(l.to) > clockMargin
			if !listed && !waited {
				continue
			}
			delete(l.found, s.id)
			switch last, settled := s.settledDuring(l.span); {
			case !settled:
			case last.cancel && listed:
				f.add(unwanted, s.id, "was listed at %s, after it was %s", clock(l.from), cmp.Or(s.withdrawnBy, "cancelled"))
			case !last.cancel && waited && count == 0:
				f.add(lost, s.id, "was not listed at %s, though it waited from %s to %s", clock(l.from), clock(last.to), clock(s.id.Due()))
			case count > 1:
				f.add(duplicated, s.id, "was listed %d times at %s", count, clock(l.from))
			}
		}
		for id := range l.found {
			f.add(unwanted, id, "was listed at %s, and never published", clock(l.from))
		}
	}
	r.result.listings = len(r.traffic.listings)
	for _, ids := range f {
		r.result.listedWrongly += len(ids)
	}
	r.report(r.withSeed("the listings"), f)
}

// purge purges the topic amid the traffic. It must come before any poison message, which has to become a dead letter.
func (r *run) purge() {
	if hasOptional[driver.Purger](r.check) {
		began := time.Now()
		r.purged = span{began, r.topic.purge()}
	}
}

// addPurge makes a purge one of the ID's calls: a Cancel, which counts as failed unless every Publish had returned before it.
func (s *idHistory) addPurge(purge span) {
	before := s.stepsBefore(purge.to)
	if len(before) == 0 {
		return
	}
	s.successor = nil // the purge may have left neither version
	if last := before[len(before)-1]; last.cancel && last.succeeded {
		return
	}
	certain := !slices.ContainsFunc(before, func(st step) bool { return !st.cancel && (!st.succeeded || !st.to.Before(purge.from)) })
	if s.steps = slices.Insert(s.steps, len(before), step{span: purge, cancel: true, succeeded: certain}); certain && s.last().span == purge {
		s.withdrawnBy = purgedLabel
	}
}

const purgedLabel = "purged"
