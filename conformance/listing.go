package conformance

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/anydelay/anydelay/delay"
)

// place is what a listing has once: a message that is not yet due, or one group's retry of it.
type place struct {
	id    delay.ID
	group string
}

func placeOf(p delay.Pending) place { return place{p.ID, p.Group} }

// notYetDue returns messages as a listing has them before their first attempt.
func notYetDue(msgs ...delay.Message) []delay.Pending {
	waiting := make([]delay.Pending, len(msgs))
	for i, m := range msgs {
		waiting[i] = delay.Pending{Message: m, At: m.ID.Due()}
	}
	return waiting
}

func soonestFirst(waiting []delay.Pending) []delay.Pending {
	return slices.SortedFunc(slices.Values(waiting), func(a, b delay.Pending) int {
		return cmp.Or(a.At.Compare(b.At), bytes.Compare(a.ID[:], b.ID[:]), cmp.Compare(a.Group, b.Group))
	})
}

func listWaiting(ctx context.Context, client client, topic string, f delay.Filter) (listed []delay.Pending, err error) {
	for p, err := range client.Waiting(ctx, topic, f) {
		if err != nil {
			return nil, err
		}
		listed = append(listed, p)
	}
	return listed, nil
}

func (t *topic) list(f delay.Filter) []delay.Pending {
	t.c.Helper()
	ctx, cancel := t.c.call()
	defer cancel()
	listed, err := listWaiting(ctx, t.client, t.name, f)
	t.c.must("Waiting", err)
	return listed
}

// checkListed ends the case unless a listing is exactly what is wanted. It does not try again, since no listing may lag.
func (t *topic) checkListed(when string, f delay.Filter, want ...delay.Pending) {
	t.c.Helper()
	t.c.must(when, compareListing(t.list(f), want).err(fmt.Sprintf("the listing of topic %q with %+v", t.name, f)))
}

func compareListing(listed, want []delay.Pending) (f findings) {
	found := map[place]delay.Pending{}
	for _, p := range listed {
		if _, again := found[placeOf(p)]; again {
			f.add(duplicated, p.ID, "%s is listed twice", describePending(p))
		}
		found[placeOf(p)] = p
	}
	for _, w := range want {
		if p, ok := found[placeOf(w)]; !ok {
			f.add(lost, w.ID, "%s is not listed", describePending(w))
		} else if diff := pendingDifference(p, w); diff != "" {
			f.add(altered, w.ID, "%s %s", describePending(w), diff)
		}
		delete(found, placeOf(w))
	}
	for _, p := range found {
		f.add(unwanted, p.ID, "%s is listed", describePending(p))
	}
	return f
}

func describePending(p delay.Pending) string {
	if p.Group == "" {
		return fmt.Sprintf("%.40q", p.Body)
	}
	return fmt.Sprintf("%.40q, for group %q,", p.Body, p.Group)
}

func pendingDifference(got, want delay.Pending) string {
	switch {
	case !got.At.Equal(want.At):
		return fmt.Sprintf("is to start at %v, want %v", got.At.UTC(), want.At.UTC())
	case got.Attempts != want.Attempts || !isError(got.Error, want.Error):
		return fmt.Sprintf("has %d attempts and the error %q, want %d and %q", got.Attempts, got.Error, want.Attempts, want.Error)
	}
	return difference(got.Message, want.Message)
}

// isError allows for what the core adds to a handler's error.
func isError(got, want string) bool {
	return strings.Contains(got, want) && (got == "") == (want == "")
}

// checkLookup checks that an ID finds the one that is wanted or, with none, ErrNotWaiting.
func (t *topic) checkLookup(id delay.ID, want ...delay.Pending) {
	t.c.Helper()
	ctx, cancel := t.c.call()
	defer cancel()
	var found []delay.Pending
	if p, err := t.client.Lookup(ctx, t.name, id); !errors.Is(err, delay.ErrNotWaiting) {
		t.c.must("Lookup", err)
		found = append(found, p)
	}
	t.c.report(fmt.Sprintf("the Lookup of %v on topic %q", id, t.name), compareListing(found, want))
}

func (t *topic) inspect() delay.Report {
	t.c.Helper()
	ctx, cancel := t.c.call()
	defer cancel()
	report, err := t.client.Inspect(ctx, t.name)
	t.c.must("Inspect", err)
	return report
}

// awaitReport waits for the counts to be right, since they may lag while messages move.
func (t *topic) awaitReport(when string, problem func(delay.Report) error) {
	t.c.Helper()
	t.c.eventually(reportInterval, func() error {
		report := t.inspect()
		if err := problem(report); err != nil {
			report.Histogram = nil
			return fmt.Errorf("%s, wrong report on topic %q: %+v: %w", when, t.name, report, err)
		}
		return nil
	})
}

// isCount reports whether a count is within bounds, or says that the broker cannot tell.
func isCount(count int64, least, most int) bool {
	return count == -1 || int64(least) <= count && count <= int64(most)
}

func (c *check) topicNames(client client) []string {
	c.Helper()
	ctx, cancel := c.call()
	defer cancel()
	names, err := client.Topics(ctx)
	c.must("Topics", err)
	return names
}
