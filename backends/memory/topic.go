package memory

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

type topic struct {
	scheduled *dueQueue // not yet due
	kept      *dueQueue // due while there was no group
	groups    map[string]*group
	timers    map[driver.ID]map[driver.ID]bool // each timer's versions that are somewhere in the topic
	history   history
	changed   chan struct{} // closed when a waiting Fetch should look again; nil if none waits
}

// group has each of its records in one of three states. Fetch moves a record from waiting
// to claimed. Settle moves it back, moves it to dead, or drops it, and Redrive moves it from
// dead to waiting. A cancel or a replacement drops it in any state. The backend's mu guards all three.
type group struct {
	waiting *dueQueue // due, or to be retried
	claimed map[driver.ID]*entry
	dead    map[driver.ID]driver.DeadLetter

	consumers     int
	paused        bool
	reservedUntil time.Time
	starts        map[string][]byte // by consumer
}

func newTopic() *topic {
	return &topic{scheduled: newQueue(), kept: newQueue(), groups: map[string]*group{}, timers: map[driver.ID]map[driver.ID]bool{}}
}

// distributeDue gives every group its own copy of what has come due.
func (t *topic) distributeDue(now time.Time) {
	for e := t.scheduled.popDue(now); e != nil; e = t.scheduled.popDue(now) {
		if len(t.groups) == 0 {
			t.kept.put(e)
		}
		for _, g := range t.groups {
			g.waiting.put(&entry{Record: e.Record, at: e.at})
		}
	}
}

func (t *topic) join(name string) *group {
	g := t.groups[name]
	if g == nil {
		// Nothing is kept while a group exists, so only a first group starts with anything.
		g = &group{waiting: t.kept, claimed: map[driver.ID]*entry{}, dead: map[driver.ID]driver.DeadLetter{}, starts: map[string][]byte{}}
		t.groups[name], t.kept = g, newQueue()
	}
	return g
}

// find returns a record that is somewhere in the topic.
func (t *topic) find(id driver.ID) (driver.Record, bool) {
	e := cmp.Or(t.scheduled.byID[id], t.kept.byID[id])
	for _, g := range t.groups {
		if letter, dead := g.dead[id]; dead {
			return letter.Record, true
		}
		e = cmp.Or(e, g.waiting.byID[id], g.claimed[id])
	}
	if e == nil {
		return driver.Record{}, false
	}
	return e.Record, true
}

// withdraw removes a record from everywhere but the dead letters.
func (t *topic) withdraw(id driver.ID) {
	t.scheduled.remove(id)
	t.kept.remove(id)
	for _, g := range t.groups {
		g.waiting.remove(id)
		delete(g.claimed, id)
	}
}

func (t *topic) remove(id driver.ID) {
	record, _ := t.find(id)
	t.withdraw(id)
	for _, g := range t.groups {
		delete(g.dead, id)
	}
	t.forgetIfGone(record)
}

func (t *topic) nextChange() <-chan struct{} {
	if t.changed == nil {
		t.changed = make(chan struct{})
	}
	return t.changed
}

func (t *topic) notify() {
	if t.changed != nil {
		close(t.changed)
		t.changed = nil
	}
}

func (g *group) deadLetters() []driver.DeadLetter {
	return slices.SortedFunc(maps.Values(g.dead), func(a, b driver.DeadLetter) int { return slices.Compare(a.ID[:], b.ID[:]) })
}

func (g *group) takeDead(ids []driver.ID) []driver.Record {
	var taken []driver.Record
	for _, id := range ids {
		if letter, ok := g.dead[id]; ok {
			delete(g.dead, id)
			taken = append(taken, letter.Record)
		}
	}
	return taken
}
