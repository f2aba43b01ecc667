package sqlite

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"pgregory.net/rapid"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/lease"
	"github.com/anydelay/anydelay/internal/shared/payload"
	_ "github.com/anydelay/anydelay/internal/testkit/seeded"
)

// model is the contract in its plainest form, with no cursor: each group has its
// own copy of every message. It runs in step with a backend, on a stopped clock.
type model struct {
	b     *backend
	clock *clock
	ids   []driver.ID
	puts  int

	timerOf           map[driver.ID]string // the name of each version's timer
	versions, letters []driver.ID

	pending map[driver.ID][]byte // not yet due, or kept
	groups  map[string]*modelGroup
}

type modelGroup struct {
	subs   [2]*subscription
	copies map[driver.ID]*modelCopy
	claims []*modelClaim
	paused bool
}

type modelCopy struct {
	payload  []byte
	failures int
	retryAt  time.Time
	dead     bool
	holder   *modelClaim

	lastError, note string
	redelivered     bool
	replaced        bool // or a letter: no other group may get it
}

type modelClaim struct {
	*driver.Claim
	sub     *subscription
	expires time.Time
	gone    driver.Status
}

const modelTopic = "topic"

var modelGroups = rapid.SampledFrom([]string{"a", "b", "A"})

var modelTimers = []string{"x", "y"}

func TestBackendFollowsModel(t *testing.T) {
	b := open(t, tempPath(t), Config{Lease: lease.Min})
	rapid.Check(t, func(t *rapid.T) {
		check(t, b.db.write(context.Background(), func(c *conn) error {
			return c.exec(`DELETE FROM anydelay_messages; DELETE FROM anydelay_deliveries; DELETE FROM anydelay_groups;
				DELETE FROM anydelay_timers; DELETE FROM anydelay_copies; DELETE FROM anydelay_pauses`)
		}))
		start := time.UnixMilli(1_800_000_000_000)
		m := &model{b: b, clock: stopClock(b, start), pending: map[driver.ID][]byte{}, groups: map[string]*modelGroup{}}
		// Few IDs, so that calls collide on them.
		for i, millis := range []int{-5000, 0, 100, 100, 300, 1000, 2500, 6000} {
			id := driver.ID(lastID(start.Add(time.Duration(millis) * time.Millisecond)))
			id[6], id[15] = 0x80, byte(i)
			m.ids = append(m.ids, id)
		}
		m.addTimers(start)
		m.put(t)
		m.subscribe(t)
		m.subscribe(t)
		t.Repeat(map[string]func(*rapid.T){
			"put": m.put, "cancel": m.cancel, "wait": m.wait,
			"subscribe": m.subscribe, "delete": m.deleteGroup,
			"fetch": m.fetch, "fetch more": m.fetch, "renew": m.renew,
			"settle": m.settle, "settle more": m.settle, "redrive or discard": m.changeDead,
			"set timers": m.setTimers, "cancel a timer": m.cancelTimer, "fail a timer": m.failTimer, "pause": m.pause,
			"take over": m.takeOver, "purge": m.purge, "list": m.compareWaiting, "fail to export": m.failToExport,
			"": m.compareStored,
		})
		m.compareStats(t)
		m.compareDead(t)
		m.compareWaiting(t)
		m.compareExported(t)
	})
}

// addTimers gives each of two timers a few IDs for its versions, and for its letters.
func (m *model) addTimers(start time.Time) {
	m.timerOf = map[driver.ID]string{}
	for i, millis := range []int{-9000, -3000, -2000, -1, 100, 1000, -4000, 0} {
		for j, name := range modelTimers {
			id := driver.ID(lastID(start.Add(time.Duration(millis) * time.Millisecond)))
			id[6], id[14], id[15] = 0x70, byte(j), byte(i)
			if m.timerOf[id] = name; i < 6 {
				m.versions = append(m.versions, id)
			} else {
				m.letters = append(m.letters, id)
			}
		}
	}
}

func (m *model) allIDs() []driver.ID { return slices.Concat(m.ids, m.versions, m.letters) }

func someOf(t *rapid.T, ids []driver.ID) []driver.ID {
	return rapid.SliceOfN(rapid.SampledFrom(ids), 1, 4).Draw(t, "ids")
}

func (m *model) someGroup(t *rapid.T) (string, *modelGroup) {
	if len(m.groups) == 0 {
		t.Skip("no group")
	}
	name := rapid.SampledFrom(slices.Sorted(maps.Keys(m.groups))).Draw(t, "group")
	return name, m.groups[name]
}

// comeDue forgets what is due once a group has it, so later groups get no history.
func (m *model) comeDue() {
	maps.DeleteFunc(m.pending, func(id driver.ID, _ []byte) bool {
		return len(m.groups) > 0 && !id.Due().After(m.clock.now())
	})
}

func (m *model) wait(t *rapid.T) {
	m.clock.advance(time.Duration(rapid.SampledFrom([]int{1, 100, 700, 2000}).Draw(t, "millis")) * time.Millisecond)
	m.comeDue()
}

func (m *model) newRecord(id driver.ID) driver.Record {
	m.puts++
	if name := m.timerOf[id]; name != "" {
		return timerVersion(name, id, fmt.Sprint(m.puts))
	}
	return driver.Record{ID: id, Payload: fmt.Append(nil, m.puts)}
}

func (m *model) put(t *rapid.T)       { m.putIDs(t, someOf(t, slices.Concat(m.ids, m.versions[:2]))) }
func (m *model) setTimers(t *rapid.T) { m.putIDs(t, someOf(t, m.versions)) }

func (m *model) putIDs(t *rapid.T, ids []driver.ID) {
	var records []driver.Record
	for i, id := range ids {
		record := m.newRecord(id)
		records = append(records, record)
		if name := m.timerOf[id]; name != "" {
			if slices.ContainsFunc(ids[i+1:], func(later driver.ID) bool { return m.timerOf[later] == name }) {
				continue
			}
			m.withdrawTimer(name, true)
		}
		m.pending[id] = record.Payload
		for _, g := range m.groups {
			g.copies[id] = &modelCopy{payload: record.Payload}
		}
	}
	m.comeDue()
	check(t, m.b.Put(t.Context(), modelTopic, records))
}

func (m *model) withdrawTimer(name string, leaveDead bool) {
	maps.DeleteFunc(m.pending, func(id driver.ID, _ []byte) bool { return m.timerOf[id] == name })
	for _, g := range m.groups {
		for id, c := range g.copies {
			if m.timerOf[id] != name {
				continue
			}
			if c.replaced = true; !c.dead || !leaveDead {
				delete(g.copies, id)
			}
		}
	}
}

func (m *model) cancelTimer(t *rapid.T) {
	name := rapid.SampledFrom(modelTimers).Draw(t, "timer")
	m.withdrawTimer(name, false)
	check(t, m.b.Cancel(t.Context(), modelTopic, []driver.ID{payload.TimerID(name)}))
}

// failTimer takes several steps at once, since chance alone would seldom give a timer dead letters.
func (m *model) failTimer(t *rapid.T) {
	_, g := m.someGroup(t)
	m.fetchIn(t, g)
	for _, claim := range slices.Clone(g.claims) {
		if m.timerOf[claim.ID] != "" {
			m.settleAs(t, g, claim, rapid.SampledFrom([]driver.Action{driver.Bury, driver.Retry}).Draw(t, "action"))
		}
	}
}

// takeOver lets a group's leases run out, and fetches again before and after its claims are handed back.
func (m *model) takeOver(t *rapid.T) {
	_, g := m.someGroup(t)
	m.fetchIn(t, g)
	m.clock.advance(lease.Min)
	m.comeDue()
	m.fetchIn(t, g)
	for _, claim := range slices.Clone(g.claims) {
		m.settleAs(t, g, claim, rapid.SampledFrom([]driver.Action{driver.Release, driver.Retry}).Draw(t, "action"))
	}
	m.clock.advance(time.Second)
	m.comeDue()
	m.fetchIn(t, g)
}

func (m *model) pause(t *rapid.T) {
	name, g := m.someGroup(t)
	g.paused = !g.paused && rapid.Bool().Draw(t, "paused")
	check(t, m.b.SetPaused(t.Context(), modelTopic, name, g.paused))
}

func (m *model) cancel(t *rapid.T) {
	ids := someOf(t, m.allIDs())
	for _, id := range ids {
		delete(m.pending, id)
		for _, g := range m.groups {
			delete(g.copies, id)
		}
	}
	check(t, m.b.Cancel(t.Context(), modelTopic, ids))
}

func (m *model) purge(t *rapid.T) {
	if rapid.IntRange(0, 3).Draw(t, "rarely") != 3 {
		t.Skip("the other actions need messages")
	}
	clear(m.pending)
	for _, g := range m.groups {
		clear(g.copies)
	}
	check(t, m.b.Purge(t.Context(), modelTopic))
}

// failToExport must change nothing that the other actions can see.
func (m *model) failToExport(t *rapid.T) {
	_, err := m.b.Export(t.Context(), []string{modelTopic}, false, func(context.Context, driver.Batch) error { return errNotTaken })
	if err != nil && !errors.Is(err, errNotTaken) {
		t.Fatalf("%v", err)
	}
}

func (m *model) subscribe(t *rapid.T) {
	name := modelGroups.Draw(t, "group")
	sub := subscribe(t, m.b, modelTopic, name)
	if m.groups[name] != nil {
		return
	}
	g := &modelGroup{subs: [2]*subscription{sub, subscribe(t, m.b, modelTopic, name)}, copies: map[driver.ID]*modelCopy{}}
	for id, payload := range m.pending {
		g.copies[id] = &modelCopy{payload: payload}
	}
	m.groups[name] = g
	m.comeDue()
}

func (m *model) deleteGroup(t *rapid.T) {
	name := modelGroups.Draw(t, "group")
	err := m.b.DeleteGroup(t.Context(), modelTopic, name)
	if missing := m.groups[name] == nil; missing != errors.Is(err, driver.ErrNoGroup) || !missing && err != nil {
		t.Fatalf("DeleteGroup: %v; the group is missing: %v", err, missing)
	}
	delete(m.groups, name)
}

func (c *modelCopy) start(id driver.ID) time.Time {
	return time.UnixMilli(max(id.Due().UnixMilli(), c.retryAt.UnixMilli()))
}

func (c *modelCopy) free(now time.Time) bool {
	return !c.dead && (c.holder == nil || !c.holder.expires.After(now))
}

func (m *model) fetch(t *rapid.T) {
	_, g := m.someGroup(t)
	m.fetchIn(t, g)
}

func (m *model) fetchIn(t *rapid.T, g *modelGroup) {
	sub, now := g.subs[rapid.IntRange(0, 1).Draw(t, "subscription")], m.clock.now()
	if g.paused {
		_, fetchErr := sub.Fetch(t.Context(), noLimit)
		if _, err := sub.claim(t.Context(), noLimit); !errors.Is(err, driver.ErrPaused) || !errors.Is(fetchErr, driver.ErrPaused) {
			t.Fatalf("in a paused group, Fetch gives %v and claiming %v", fetchErr, err)
		}
		return
	}
	limit := rapid.SampledFrom([]driver.Limit{noLimit, {Records: 2, Bytes: 1000}, {Records: 100, Bytes: 1}}).Draw(t, "limit")
	var ownExpired, mustClaim bool
	claimable := map[driver.ID]*modelCopy{}
	for id, c := range g.copies {
		switch {
		case !c.free(now):
		case c.holder != nil && c.holder.sub == sub:
			// The fetch extends it. Without a limit, it is certain to get that far.
			c.holder.expires, ownExpired, limit = now.Add(lease.Min), true, noLimit
		case !c.start(id).After(now.Add(claimHorizon)):
			claimable[id] = c
			mustClaim = mustClaim || !c.start(id).After(now.Add(lease.Lookahead))
		}
	}
	wait, err := sub.untilClaimable(t.Context())
	check(t, err)
	if mustClaim && wait > 0 || len(claimable) == 0 && !ownExpired && wait <= 0 {
		t.Fatalf("Fetch would wait %v with %d claimable", wait, len(claimable))
	}

	claims, want := claimNow(t, sub, limit), min(len(claimable), limit.Records, limit.Bytes)
	if len(claims) != want {
		t.Fatalf("got %d claims, want %d", len(claims), want)
	}
	for _, claim := range claims {
		c := claimable[claim.ID]
		if c == nil || !bytes.Equal(claim.Payload, c.payload) || claim.Failures != c.failures || !claim.NotBefore.Equal(c.retryAt) {
			t.Fatalf("got claim %+v, want %+v", claim, c)
		}
		c.redelivered = c.redelivered || c.holder != nil
		if claim.Redelivered != c.redelivered || claim.Error != c.lastError || string(claim.Note) != c.note {
			t.Fatalf("got claim %+v, want %+v", claim, c)
		}
		delete(claimable, claim.ID)
		c.holder = &modelClaim{Claim: claim, sub: sub, expires: now.Add(lease.Min)}
		g.claims = append(g.claims, c.holder)
	}
}

// someClaim also returns the copy, if the claim still holds it.
func (m *model) someClaim(t *rapid.T) (*modelGroup, *modelClaim, *modelCopy) {
	_, g := m.someGroup(t)
	if len(g.claims) == 0 {
		t.Skip("no claim")
	}
	claim := g.claims[rapid.IntRange(0, len(g.claims)-1).Draw(t, "claim")]
	return g, claim, g.heldBy(claim)
}

func (g *modelGroup) heldBy(claim *modelClaim) *modelCopy {
	if c := g.copies[claim.ID]; c != nil && c.holder == claim {
		return c
	}
	return nil
}

func (m *model) renew(t *rapid.T) {
	g, claim, held := m.someClaim(t)
	switch now := m.clock.now(); {
	case claim.gone != driver.Held:
	case held == nil && now.Before(claim.expires):
		claim.gone = driver.Withdrawn
	case held == nil:
		claim.gone = driver.Lost
	case lease.Extend(lease.Min, lease.Min-claim.expires.Sub(now)):
		claim.expires = now.Add(lease.Min)
	}
	statuses, err := claim.sub.Renew(t.Context(), []*driver.Claim{claim.Claim})
	check(t, err)
	want := claim.gone
	if g.paused && want == driver.Held {
		want = driver.Paused
	}
	if statuses[0] != want {
		t.Fatalf("got status %v, want %v", statuses[0], want)
	}
}

func (m *model) settle(t *rapid.T) {
	g, claim, _ := m.someClaim(t)
	m.settleAs(t, g, claim, driver.Action(rapid.IntRange(0, 3).Draw(t, "action")))
}

func (m *model) settleAs(t *rapid.T, g *modelGroup, claim *modelClaim, action driver.Action) {
	held := g.heldBy(claim)
	outcome := driver.Outcome{
		Claim: claim.Claim, Action: action, At: m.clock.now().Add(500 * time.Millisecond), Failures: claim.Failures + 1,
		Error: rapid.SampledFrom([]string{"failed", "42", ""}).Draw(t, "error"),
		Note:  rapid.SampledFrom([]string{"", "\x01", "42"}).Draw(t, "note"),
	}
	if held != nil && claim.ID.Due().After(m.clock.now()) {
		outcome.Action = driver.Release // no handler can have run
	}
	if name := m.timerOf[claim.ID]; name != "" && outcome.Action == driver.Retry {
		if id := rapid.SampledFrom(m.letters).Draw(t, "letter"); m.timerOf[id] == name && id != claim.ID {
			outcome.Letter = &driver.DeadLetter{Record: m.newRecord(id), Failures: 7, Error: "gave up", FailedAt: m.clock.now()}
		}
	}
	if held != nil {
		held.holder = nil
		switch outcome.Action {
		case driver.Done:
			delete(g.copies, claim.ID)
		case driver.Retry:
			held.failures, held.retryAt = outcome.Failures, outcome.At
			held.lastError, held.note, held.redelivered = outcome.Error, outcome.Note, false
			if letter := outcome.Letter; letter != nil {
				g.copies[letter.ID] = &modelCopy{payload: letter.Payload, failures: 7, lastError: letter.Error, dead: true, replaced: true}
			}
		case driver.Bury:
			held.failures, held.lastError, held.dead = outcome.Failures, outcome.Error, true
		}
	}
	g.claims = slices.DeleteFunc(g.claims, func(other *modelClaim) bool { return other == claim })
	for range rapid.IntRange(1, 2).Draw(t, "times") {
		check(t, claim.sub.Settle(t.Context(), []driver.Outcome{outcome}))
	}
}

func (m *model) changeDead(t *rapid.T) {
	name, g := m.someGroup(t)
	redrive, change, want := rapid.Bool().Draw(t, "redrive"), m.b.Discard, 0
	if redrive {
		change = m.b.Redrive
	}
	for id, c := range g.copies {
		if !c.dead {
			continue
		}
		want++
		if g.copies[id] = (&modelCopy{payload: c.payload, retryAt: m.clock.now(), replaced: c.replaced}); !redrive {
			delete(g.copies, id)
		}
	}
	if got, err := change(t.Context(), modelTopic, name, m.allIDs()); got != want || err != nil {
		t.Fatalf("changed %d dead letters, %v; want %d", got, err, want)
	}
}

// compareStored checks that a message is stored for exactly as long as it is needed.
func (m *model) compareStored(t *rapid.T) {
	messages, want := maps.Clone(m.pending), map[string]int64{}
	for _, g := range m.groups {
		if g.paused {
			want["anydelay_pauses"]++
		}
		for id, c := range g.copies {
			if c.replaced {
				want["anydelay_copies"]++
			} else {
				messages[id] = nil
			}
		}
	}
	for id := range messages {
		if want["anydelay_messages"]++; m.timerOf[id] != "" {
			want["anydelay_timers"]++
		}
	}
	for _, table := range []string{"anydelay_messages", "anydelay_timers", "anydelay_copies", "anydelay_pauses"} {
		if stored := countRows(t, m.b, table); stored != want[table] {
			t.Fatalf("%s has %d rows, and needs %d", table, stored, want[table])
		}
	}
	if len(messages) == 0 && want["anydelay_copies"] == 0 {
		wantNothingLeft(t, m.b)
	}
}

func (m *model) compareDead(t *rapid.T) {
	const format = "%q after %d failures: %s"
	for name, g := range m.groups {
		want, got := map[driver.ID]string{}, map[driver.ID]string{}
		for id, c := range g.copies {
			if c.dead {
				want[id] = fmt.Sprintf(format, c.payload, c.failures, c.lastError)
			}
		}
		for letter, err := range m.b.DeadLetters(t.Context(), modelTopic, name) {
			check(t, err)
			got[letter.ID] = fmt.Sprintf(format, letter.Payload, letter.Failures, letter.Error)
		}
		if diff := cmp.Diff(want, got); diff != "" {
			t.Fatalf("dead letters of %s (-want +got):\n%s", name, diff)
		}
	}
}

func (m *model) compareStats(t *rapid.T) {
	var want driver.Stats
	now := m.clock.now()
	for id := range m.pending {
		if id.Due().After(now) {
			want.Scheduled++
		} else {
			want.Kept++
		}
	}
	for name, g := range m.groups {
		stats := driver.GroupStats{Name: name}
		for id, c := range g.copies {
			switch {
			case c.dead:
				stats.Dead++
			case c.free(now) && !c.start(id).After(now):
				stats.Due++
			case c.retryAt.After(now):
				stats.Retrying++
			}
		}
		want.Groups = append(want.Groups, stats)
	}
	got, err := m.b.Stats(t.Context(), modelTopic)
	check(t, err)
	if diff := cmp.Diff(want, got, cmpopts.SortSlices(func(a, b driver.GroupStats) bool { return a.Name < b.Name })); diff != "" {
		t.Fatalf("Stats (-want +got):\n%s", diff)
	}
}

func (c *modelCopy) item(id driver.ID, group string) driver.Item {
	item := driver.Item{Pending: driver.Pending{
		Record: driver.Record{ID: id, Payload: c.payload}, At: c.start(id), Group: group, Failures: c.failures, Error: c.lastError, Note: []byte(c.note),
	}}
	if c.dead {
		item.FailedAt, item.Note = fixtureTime, nil
	}
	return item
}

func (m *model) compareWaiting(t *rapid.T) {
	var all []driver.Pending
	now := m.clock.now()
	for id, data := range m.pending {
		if id.Due().After(now) {
			all = append(all, forAll(driver.Record{ID: id, Payload: data}).Pending)
		}
	}
	for name, g := range m.groups {
		for id, c := range g.copies {
			if !c.dead && c.retryAt.After(now) {
				all = append(all, c.item(id, name).Pending)
			}
		}
	}
	wantSame(t, "the listing", describePending(all), describePending(waiting(t, m.b, modelTopic, driver.Query{})))

	soonest := waiting(t, m.b, modelTopic, driver.Query{Soonest: 2})
	wantSame(t, "the soonest", describePending(soonestOf(all, 2)), describePending(soonestOf(soonest, 2)))

	for _, id := range append(someOf(t, m.allIDs()), payload.TimerID("x")) {
		want := slices.DeleteFunc(slices.Clone(all), func(p driver.Pending) bool { return p.ID != id && payload.TimerOf(p.Payload) != id })
		wantSame(t, "a lookup", describePending(want), describePending(waiting(t, m.b, modelTopic, driver.Query{ID: id})))
	}
}

// compareExported empties the topic, once all is due and every lease has ended.
func (m *model) compareExported(t *rapid.T) {
	m.clock.advance(time.Minute)
	m.comeDue()
	var want []driver.Item
	for id, data := range m.pending {
		want = append(want, forAll(driver.Record{ID: id, Payload: data}))
	}
	for name, g := range m.groups {
		for id, c := range g.copies {
			want = append(want, c.item(id, name))
		}
	}
	got, left := exportAll(t, m.b, modelTopic, nil)
	if wantSame(t, "the export", describeItems(want), describeItems(got)); left != 0 {
		t.Fatalf("%d are left", left)
	}
	wantNothingLeft(t, m.b)
}
