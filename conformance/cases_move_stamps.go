package conformance

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/payload"
)

// stampedCall is one of the calls of a driver.Mover on a key.
type stampedCall string

const (
	applyPut     stampedCall = "put"
	applyReplace stampedCall = "replace"
	applyCancel  stampedCall = "cancel"
	cancelByID   stampedCall = "cancel by ID" // of the other call's copy
	importShared stampedCall = "import"
	importRetry  stampedCall = "import a retry"
	importLetter stampedCall = "import a letter"
)

var (
	stampedChanges = []stampedCall{applyPut, applyReplace, applyCancel, cancelByID}
	stampedImports = []stampedCall{importShared, importRetry, importLetter}
)

// stampRace is two calls on one key. Each pair has the call with the lower stamp first.
type stampRace struct {
	calls [2]stampedCall
	msgs  [2]delay.Message
	// stays says which of the messages is there in the end.
	stays [2]bool
	// firstToArrive is an index of the pairs.
	firstToArrive int
}

// stampRaces returns every race whose outcome the contract decides, in both orders of arrival.
func stampRaces(due time.Time) (races []stampRace) {
	add := func(kind string, low, high stampedCall, stays [2]bool) {
		for first := range 2 {
			r := stampRace{calls: [2]stampedCall{low, high}, stays: stays, firstToArrive: first}
			label := fmt.Sprintf("%s < %s, %s %d", low, high, kind, first)
			name := fmt.Sprint(label, " at ", due.Unix())
			for i, call := range r.calls {
				body, due := fmt.Appendf(nil, "%d of %s", i+1, label), due
				if call == importRetry || call == importLetter {
					due = time.Now().Add(-time.Minute)
				}
				r.msgs[i] = map[string]delay.Message{
					"named": delay.Named(name, due, body), "timer": delay.Timer(name, due, body), "unnamed": delay.At(due, body),
				}[kind]
			}
			races = append(races, r)
		}
	}
	for _, high := range []stampedCall{applyPut, applyReplace, applyCancel} {
		for _, low := range []stampedCall{applyPut, applyReplace, applyCancel, importShared} {
			add("named", low, high, [2]bool{false, high == applyPut})
			add("timer", low, high, [2]bool{false, high == applyPut})
		}
		add("timer", importRetry, high, [2]bool{false, high == applyPut})
		add("timer", importLetter, high, [2]bool{high != applyCancel, high == applyPut})
	}
	for _, low := range []stampedCall{applyReplace, applyCancel} {
		add("named", low, importShared, [2]bool{false, true})
		for _, high := range stampedImports {
			add("timer", low, high, [2]bool{false, true})
		}
	}
	add("timer", applyPut, importShared, [2]bool{true, true}) // an import replaces no other version
	for _, call := range stampedImports {
		for _, kind := range []string{"unnamed", "timer"} {
			add(kind, call, cancelByID, [2]bool{})
			add(kind, cancelByID, call, [2]bool{})
		}
	}
	return races
}

func recordOf(m delay.Message) driver.Record {
	content := payload.Content{Key: m.Key, Headers: m.Headers, Body: m.Body}.WithTimer(m.Timer)
	r := driver.Record{ID: driver.ID(m.ID), Payload: content.Encode()}
	r.Timer = payload.TimerOf(r.Payload)
	return r
}

// stampRacer makes the calls of races through two connections, one for each stamp.
type stampRacer struct {
	c      *check
	group  *group
	movers [2]driver.Mover
	// repeats is set once an Import has been repeated.
	repeats bool
}

// run returns what should then wait or be due, and the dead letters.
func (s *stampRacer) run(due time.Time, stamps [2]driver.Stamp) (waiting []delay.Pending, dead []delay.Message) {
	races := stampRaces(due)
	for turn := range 2 {
		for i, stamp := range stamps {
			for _, call := range slices.Concat(stampedChanges, stampedImports) {
				var msgs []delay.Message
				for _, r := range races {
					if r.calls[i] == call && (r.firstToArrive == i) == (turn == 0) {
						if msgs = append(msgs, r.msgs[i]); call == cancelByID {
							msgs[len(msgs)-1] = delay.Message{ID: r.msgs[1-i].ID}
						}
					}
				}
				if len(msgs) > 0 {
					s.call(s.movers[i], call, stamp, due, msgs)
				}
			}
		}
	}
	for _, r := range races {
		for i, m := range r.msgs {
			switch {
			case !r.stays[i]:
			case r.calls[i] == importLetter:
				dead = append(dead, m)
			case r.calls[i] == importRetry:
				waiting = append(waiting, delay.Pending{Message: m, At: due, Group: s.group.name, Attempts: 1, Error: errRefusedByHandler.Error()})
			default:
				waiting = append(waiting, notYetDue(m)...)
			}
		}
	}
	return waiting, dead
}

func (s *stampRacer) call(mover driver.Mover, call stampedCall, stamp driver.Stamp, due time.Time, msgs []delay.Message) {
	t, began := s.group.topic, time.Now()
	defer func() { t.recordPublish(span{began, time.Now()}, msgs) }()
	change := driver.Change{Stamp: stamp}
	var items []driver.Item
	for _, m := range msgs {
		record := recordOf(m)
		key, item := record.ID, driver.Item{Pending: driver.Pending{Record: record, At: due}, Stamp: stamp}
		if m.Timer != "" {
			key = record.Timer
		}
		switch call {
		case applyPut:
			change.Put = append(change.Put, record)
		case applyReplace:
			change.Replace = append(change.Replace, key)
		case applyCancel, cancelByID:
			change.Cancel = append(change.Cancel, key)
		case importLetter:
			item.At, item.FailedAt = m.ID.Due(), m.ID.Due()
			fallthrough
		case importRetry:
			item.Group, item.Failures, item.Error = s.group.name, 1, errRefusedByHandler.Error()
			fallthrough
		case importShared:
			items = append(items, item)
		}
	}
	if len(items) > 0 {
		s.repeats = s.c.importItems(mover, t.name, time.Unix(0, stamp.Clock).Add(-stampWindow), items) || s.repeats
		return
	}
	s.c.mustEventually("Apply", func(ctx context.Context) error { return mover.Apply(ctx, t.name, change) })
}

// highestStampWins runs the races twice, to see the outcome in a listing and in deliveries. The stamps differ as little as they can.
func highestStampWins(c *check) {
	needsOptional[driver.Lister](c)
	needsOptional[driver.TimerKeeper](c)
	t := c.newTopic()
	g := t.group("g")
	s := &stampRacer{c: c, group: g, movers: twoOptionals[driver.Mover](c)}
	g.create()

	now := time.Now()
	waiting, dead := s.run(now.Add(time.Hour).Truncate(time.Second), [2]driver.Stamp{{Clock: now.UnixNano(), Origin: 7}, {Clock: now.UnixNano(), Origin: 8}})
	t.checkListed("after calls whose stamps differ in their origin", delay.Filter{}, waiting...)
	g.awaitDead(dead...)

	// A cancel holds only until the same process publishes the version again.
	again := delay.Timer("published again", now.Add(time.Hour), []byte("published after its cancel"))
	for i, call := range []stampedCall{applyPut, cancelByID, applyPut} {
		m := again
		if call == cancelByID {
			m.Timer = ""
		}
		s.call(s.movers[0], call, driver.Stamp{Clock: now.UnixNano() + int64(i), Origin: 7}, m.ID.Due(), []delay.Message{m})
	}
	t.checkLookup(again.ID, notYetDue(again)...)

	c.beforeDue(namedMargin, func(due time.Time) {
		now := time.Now().UnixNano()
		waiting, _ = s.run(due, [2]driver.Stamp{{Clock: now - 1, Origin: 8}, {Clock: now, Origin: 7}})
	}, t)
	for _, p := range waiting {
		g.expect(attempts(p.Attempts+1).orMoreIf(s.repeats), p.Message)
	}
	g.start(succeed)
}
