package ledger

import (
	"slices"
	"testing"
	"time"

	"github.com/anydelay/anydelay/bench/internal/job"
	"github.com/anydelay/anydelay/delay"
)

var (
	due                       = time.Unix(2_000_000_000, 0)
	kept, cancelled, stranger = delay.At(due, nil).ID, delay.At(due, nil).ID, delay.At(due, nil).ID
)

func event(id delay.ID, group string, late time.Duration) job.Event {
	return job.Event{ID: id, Group: group, UnixNano: due.Add(late).UnixNano()}
}

func TestEveryBrokenPromiseFails(t *testing.T) {
	for name, test := range map[string]struct {
		events            []job.Event
		duplicatesAllowed bool
		fails             bool
	}{
		"on time":             {[]job.Event{event(kept, "b", 0)}, false, false},
		"lost in one group":   {nil, true, true},
		"twice in the other":  {[]job.Event{event(kept, "a", 0)}, true, true},
		"early":               {[]job.Event{event(kept, "b", -1)}, true, true},
		"duplicated":          {[]job.Event{event(kept, "b", 0), event(kept, "b", 1)}, false, true},
		"duplicated by right": {[]job.Event{event(kept, "b", 0), event(kept, "b", 1)}, true, false},
		"cancelled too late":  {[]job.Event{event(kept, "b", 0), event(cancelled, "b", time.Second-1)}, false, false},
		"after its cancel":    {[]job.Event{event(kept, "b", 0), event(cancelled, "b", time.Second)}, true, true},
		"never published":     {[]job.Event{event(kept, "b", 0), event(stranger, "b", 0)}, true, true},
	} {
		l := New(2)
		l.Expect(kept, cancelled)
		l.Cancelled(due, cancelled)
		l.Add(job.Progress{Handled: append(test.events, event(kept, "a", 0))})
		if err := l.Check(test.duplicatesAllowed); (err != nil) != test.fails {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestADuplicateLeavesTheLatenessAlone(t *testing.T) {
	l := New(1)
	l.Expect(kept, cancelled)
	l.Add(job.Progress{Handled: []job.Event{event(kept, "a", 5), event(kept, "a", 9)}, Fired: []job.Event{event(kept, "", 2)}})
	handlers, timers := l.Lateness([]delay.ID{kept, cancelled})
	if !slices.Equal(handlers, []time.Duration{5}) || !slices.Equal(timers, []time.Duration{2}) || l.Duplicates() != 1 {
		t.Errorf("got %v, timers %v and %d duplicates; want 5ns, 2ns and 1", handlers, timers, l.Duplicates())
	}
}

func TestReplacedVersionMayComeOnlyIfItWasReplacedLate(t *testing.T) {
	due := time.Now().Truncate(time.Second)
	for ahead, allowed := range map[time.Duration]bool{time.Second: false, time.Second / 2: true, -time.Second: true} {
		old, l := delay.At(due, nil).ID, New(1)
		l.Replaced(due.Add(-ahead), old)
		if err := l.Check(false); err != nil {
			t.Errorf("replaced %s ahead, and not handled: %v", ahead, err)
		}
		l.Add(job.Progress{Handled: []job.Event{{ID: old, UnixNano: due.UnixNano()}}})
		if err := l.Check(false); (err == nil) != allowed || l.Handled() != 1 {
			t.Errorf("replaced %s ahead, and handled %d times: %v", ahead, l.Handled(), err)
		}
	}
}
