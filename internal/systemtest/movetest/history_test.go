//go:build move

package movetest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/anydelay/anydelay/delay"
)

const (
	// cancelMargin is what the Cancel promise allows.
	cancelMargin = time.Second
	// settleTime is ample for a handler's outcome to be stored.
	settleTime = 10 * time.Second
	// repeatTime is ample for a second copy of a message to come, after a killed mover's claims have expired.
	repeatTime = 2 * time.Minute
)

// The ways in which a message can break the promises.
const (
	lost        = "lost"
	early       = "early"
	revived     = "delivered or listed after its cancel"
	altered     = "altered, or never published"
	inPause     = "delivered in a pause"
	listedTwice = "listed twice"
)

// history records every call that returned and every start of a handler. No call fails, since no broker does.
type history struct {
	// stalledFor returns the longest that the machine stood still between two times.
	stalledFor func(from, to time.Time) time.Duration

	mu      sync.Mutex // guards the rest, and the entries
	entries map[delay.ID]*entry
	// occurrences counts the runs of each schedule, by their Unix time.
	occurrences map[delay.ID]map[int64]int
	resumed     time.Time
	violations  map[string][]string
}

// entry is a message, or one version of a timer.
type entry struct {
	delay.Message
	topic string
	// withdrawn is when its cancel or replacement returned. A timer that was only replaced keeps its dead letter.
	withdrawn   time.Time
	keepsLetter bool
	calls       []call
}

type call struct {
	group   string
	attempt int
	began   time.Time
}

// holdings is what a broker lists at the end.
type holdings struct {
	waiting []delay.Pending
	dead    []delay.DeadLetter // of the running group
}

// tally is what a history had, besides violations.
type tally struct {
	published, withdrawn, calls, occurrences, waiting, retrying, dead int
	repeatedCalls, repeatedOccurrences, repeatedLetters               int
}

func newHistory(stalledFor func(from, to time.Time) time.Duration) *history {
	return &history{
		stalledFor: stalledFor, entries: map[delay.ID]*entry{}, occurrences: map[delay.ID]map[int64]int{}, violations: map[string][]string{},
	}
}

// violate needs mu.
func (h *history) violate(kind string, id delay.ID, format string, args ...any) {
	h.violations[kind] = append(h.violations[kind], fmt.Sprintf("%v, due at %s, ", id, clock(id.Due()))+fmt.Sprintf(format, args...))
}

func clock(t time.Time) string { return t.UTC().Format("Jan 2 15:04:05.000") }

// add comes before the Publish. A named message takes the place of the last one with its ID.
func (h *history) add(topic string, msgs ...delay.Message) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, m := range msgs {
		h.entries[m.ID] = &entry{Message: m, topic: topic}
	}
}

// withdraw comes after the call that cancelled or replaced the IDs.
func (h *history) withdraw(keepsLetter bool, ids ...delay.ID) {
	now := time.Now()
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, id := range ids {
		e := h.entries[id]
		if e.keepsLetter = keepsLetter && (e.keepsLetter || e.withdrawn.IsZero()); e.withdrawn.IsZero() {
			e.withdrawn = now
		}
	}
}

func (h *history) resume() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.resumed = time.Now()
}

func (h *history) handle(_ context.Context, d delay.Delivery) error {
	h.record(d, time.Now())
	return outcomeOf(d)
}

func (h *history) record(d delay.Delivery, began time.Time) {
	h.mu.Lock()
	defer h.mu.Unlock()
	e := h.entries[d.ID]
	if e == nil || e.topic != d.Topic || !isSame(d.Message, e.Message) {
		h.violate(altered, d.ID, "came on %s as %.40q", d.Topic, d.Body)
		return
	}
	c, f := call{d.Group, d.Attempt, began}, fateOf(d.Message, d.Group)
	first := slices.IndexFunc(e.calls, func(other call) bool { return other.group == d.Group })
	switch {
	case began.Before(d.ID.Due()), began.Before(d.At), d.Attempt > f.lastAttempt(),
		f == retries && d.Attempt == 2 && began.Before(retryAt(d.ID)),
		f == snoozes && first >= 0 && began.Sub(e.calls[first].began) > repeatTime:
		h.violate(early, d.ID, "with the fate %q, came as %v after %v", f, c, e.calls)
	case d.Group == pausedGroup && h.resumed.IsZero():
		h.violate(inPause, d.ID, "came as %v", c)
	}
	e.calls = append(e.calls, c)
}

func (c call) String() string {
	return fmt.Sprintf("attempt %d in %s at %s", c.attempt, c.group, clock(c.began))
}

func isSame(a, b delay.Message) bool {
	return bytes.Equal(a.Body, b.Body) && a.Key == b.Key && a.Timer == b.Timer && maps.Equal(a.Headers, b.Headers)
}

func (h *history) addSchedule(id delay.ID) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.occurrences[id] = map[int64]int{}
}

func (h *history) runOccurrence(_ context.Context, d delay.Delivery, occurrence time.Time) error {
	began := time.Now()
	h.mu.Lock()
	defer h.mu.Unlock()
	if began.Before(occurrence) {
		h.violate(early, d.ID, "ran the occurrence of %s at %s", clock(occurrence), clock(began))
	}
	h.occurrences[d.ID][occurrence.Unix()]++
	return nil
}

func (e *entry) outlastsTheTest() bool { return time.Until(e.ID.Due()) > longWait/3 }

// lastCall returns a group's first start of the last attempt.
func (e *entry) lastCall(group string) (_ call, made bool) {
	i := slices.IndexFunc(e.calls, func(c call) bool { return c.group == group && c.attempt == fateOf(e.Message, group).lastAttempt() })
	if i < 0 {
		return call{}, false
	}
	return e.calls[i], true
}

// owedTo returns the groups that have yet to make their last attempt.
func (e *entry) owedTo() (groups []string) {
	for _, group := range groupsOf[e.topic] {
		if _, made := e.lastCall(group); !made && e.withdrawn.IsZero() && !e.outlastsTheTest() {
			groups = append(groups, group)
		}
	}
	return groups
}

// skipped returns a schedule's occurrences before then that have not run. It needs mu.
func (h *history) skipped(id delay.ID, before time.Time) (skipped []time.Time) {
	for at := id.Due(); at.Before(before); at = at.Add(schedulePeriod) {
		if h.occurrences[id][at.Unix()] == 0 {
			skipped = append(skipped, at)
		}
	}
	return skipped
}

// count returns how many entries match.
func (h *history) count(match func(*entry) bool) (n int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, e := range h.entries {
		if match(e) {
			n++
		}
	}
	return n
}

// owed counts what has yet to come, with the occurrences before end.
func (h *history) owed(end time.Time) int {
	n := h.count(func(e *entry) bool { return len(e.owedTo()) > 0 })
	h.mu.Lock()
	defer h.mu.Unlock()
	for id := range h.occurrences {
		n += len(h.skipped(id, end))
	}
	return n
}

// check returns the violations of the whole history. Consumers have stopped, and schedules had to run until end.
func (h *history) check(held holdings, end time.Time) (tally, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	var t tally
	for _, e := range h.entries {
		h.checkCalls(&t, e)
	}
	for id, runs := range h.occurrences {
		if skipped := h.skipped(id, end); len(skipped) > 0 {
			h.violate(lost, id, "is a schedule that skipped %d occurrences, from %s", len(skipped), clock(skipped[0]))
		}
		for _, n := range runs {
			t.occurrences, t.repeatedOccurrences = t.occurrences+1, t.repeatedOccurrences+n-1
		}
	}
	h.checkWaiting(&t, held.waiting)
	h.checkDead(&t, held.dead)

	var errs []error
	for _, kind := range slices.Sorted(maps.Keys(h.violations)) {
		const shown = 10
		found := slices.Sorted(slices.Values(h.violations[kind]))
		errs = append(errs, fmt.Errorf("%d %s:\n  %s", len(found), kind, strings.Join(found[:min(shown, len(found))], "\n  ")))
	}
	return t, errors.Join(errs...)
}

func (h *history) checkCalls(t *tally, e *entry) {
	t.published, t.calls = t.published+1, t.calls+len(e.calls)
	if !e.withdrawn.IsZero() {
		t.withdrawn++
	}
	if groups := e.owedTo(); len(groups) > 0 {
		h.violate(lost, e.ID, "%.40q, is owed to %v after %v", e.Body, groups, e.calls)
	}
	for i, c := range e.calls {
		if !e.withdrawn.IsZero() && c.began.Sub(e.withdrawn) > cancelMargin+h.stalledFor(e.withdrawn, c.began) {
			h.violate(revived, e.ID, "%.40q, was withdrawn at %s and came as %v", e.Body, clock(e.withdrawn), c)
		}
		if slices.ContainsFunc(e.calls[:i], func(other call) bool { return other.group == c.group && other.attempt == c.attempt }) {
			t.repeatedCalls++
		}
	}
}

// pending returns how the entry must be listed at the end.
func (e *entry) pending() (_ delay.Pending, waits bool) {
	p := delay.Pending{Message: e.Message, At: parkedUntil(e.ID), Group: runningGroup}
	switch f := fateOf(e.Message, runningGroup); {
	case !e.withdrawn.IsZero():
		return p, false
	case e.outlastsTheTest():
		p.At, p.Group = e.ID.Due(), ""
	case f == keepsOn:
		p.Attempts, p.Error = f.lastAttempt(), errDeclined.Error()
	case f != snoozes:
		return p, false
	}
	return p, true
}

func (h *history) checkWaiting(t *tally, waiting []delay.Pending) {
	listed := map[delay.ID]bool{}
	for _, got := range waiting {
		e := h.entries[got.ID]
		if e == nil {
			h.violate(altered, got.ID, "is listed as %.40q", got.Body)
			continue
		}
		want, waits := e.pending()
		// A retry's time is counted from a moment after the handler's.
		late := got.At.Sub(want.At)
		switch {
		case !e.withdrawn.IsZero():
			h.violate(revived, e.ID, "%.40q, was withdrawn at %s and is listed", got.Body, clock(e.withdrawn))
		case listed[got.ID]:
			h.violate(listedTwice, e.ID, "%.40q", got.Body)
		case !waits || !isSame(got.Message, want.Message) || got.Group != want.Group || got.Attempts != want.Attempts || got.Error != want.Error ||
			late < 0 || late > settleTime || late > 0 && got.Group == "":
			h.violate(altered, e.ID, "%.40q, is listed as %.40q for %q at %s, with %d attempts and the error %q",
				e.Body, got.Body, got.Group, clock(got.At), got.Attempts, got.Error)
		case got.Group == "":
			t.waiting++
		default:
			t.retrying++
		}
		listed[got.ID] = true
	}
	for id, e := range h.entries {
		if _, waits := e.pending(); waits && !listed[id] {
			h.violate(lost, id, "%.40q, is not listed after %v", e.Body, e.calls)
		}
	}
}

func (h *history) checkDead(t *tally, letters []delay.DeadLetter) {
	listed := map[delay.ID]bool{}
	for _, got := range letters {
		switch e := h.entries[got.ID]; {
		case e == nil || !isSame(got.Message, e.Message) || fateOf(e.Message, runningGroup) != dies ||
			got.Attempts != dies.lastAttempt() || got.Error != errDeclined.Error():
			h.violate(altered, got.ID, "is a dead letter as %.40q, with %d attempts and the error %q", got.Body, got.Attempts, got.Error)
		case !e.withdrawn.IsZero() && !e.keepsLetter:
			h.violate(revived, e.ID, "%.40q, was withdrawn at %s and is a dead letter", got.Body, clock(e.withdrawn))
		case listed[got.ID]:
			t.repeatedLetters++
		default:
			t.dead++
		}
		listed[got.ID] = true
	}
	for id, e := range h.entries {
		last, made := e.lastCall(runningGroup)
		stays := e.withdrawn.IsZero() || e.keepsLetter && e.withdrawn.Sub(last.began) > settleTime
		if fateOf(e.Message, runningGroup) == dies && made && stays && !listed[id] {
			h.violate(lost, id, "%.40q, is no dead letter after %v", e.Body, e.calls)
		}
	}
}
