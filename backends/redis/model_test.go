package redis

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"pgregory.net/rapid"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/testkit/broker"
	_ "github.com/anydelay/anydelay/internal/testkit/seeded"
)

// groupCopy is a group's copy of a message that has come due.
type groupCopy struct {
	attempts
	waiting bool // for a retry an hour away
	dead    bool
	holder  *modelClaim
}

// attempts is what a claim says of the earlier ones.
type attempts struct {
	failures     int
	reason, note string
	hasTime      bool // of a retry or a redrive
	redelivered  bool
}

func attemptsOf(claim *driver.Claim) attempts {
	return attempts{claim.Failures, claim.Error, string(claim.Note), !claim.NotBefore.IsZero(), claim.Redelivered}
}

// modelClaim is a claim that has not been settled.
type modelClaim struct {
	claim   *driver.Claim
	expired bool
}

type modelGroup struct {
	sub      *subscription
	shares   map[driver.ID]*groupCopy
	holdings []*modelClaim
	paused   bool
}

// model is what the backend should do, with every message handed to its groups
// the moment it is published. The backend does that only when a consumer asks.
type model struct {
	*fixture
	ids       []driver.ID               // those that are put: named ones and timers' versions, most of them past
	letterIDs map[driver.ID][]driver.ID // for each timer
	timerOf   map[driver.ID]driver.ID   // for versions and letters
	allIDs    []driver.ID               // of messages, letters and timers
	published int
	payloads  map[driver.ID]string
	scheduled map[driver.ID]bool
	kept      map[driver.ID]bool
	groups    map[string]*modelGroup
}

func TestAgainstModel(t *testing.T) {
	t.Parallel()
	server := broker.Shared(t, broker.Redis)
	rapid.Check(t, func(t *rapid.T) {
		m := &model{
			fixture:  newFixtureOn(t, server, "lease", "1h"),
			payloads: map[driver.ID]string{}, scheduled: map[driver.ID]bool{}, kept: map[driver.ID]bool{},
			groups: map[string]*modelGroup{}, letterIDs: map[driver.ID][]driver.ID{}, timerOf: map[driver.ID]driver.ID{},
		}
		m.makeIDs(rapid.SampledFrom([]int{1, 2, 0}).Draw(t, "timers"))
		t.Repeat(map[string]func(*rapid.T){
			"": m.compare, "put": m.putSome, "put again": m.putSome, "cancel": m.cancelSome,
			"join": m.createGroup, "delete": m.delete, "claim": m.claim, "claim again": m.claim,
			"settle": m.settleOne, "settle again": m.settleOne, "expire": m.expire, "redrive or discard": m.redriveOrDiscard,
			"pause": m.setPaused, "churn": m.churn, "churn again": m.churn,
			"purge": m.purgeSometimes, "move out and back": m.moveOutAndBack,
		})
		for name := range m.groups {
			check(t, m.DeleteGroup(m.ctx, testTopic, name))
		}
		m.cancel(slices.Concat(slices.Collect(maps.Keys(m.scheduled)), slices.Collect(maps.Keys(m.kept)))...)
		m.wantLastingKeys()
	})
}

// makeIDs makes few, so that calls meet on them.
func (m *model) makeIDs(timers int) {
	now := time.Now().Truncate(time.Second)
	for _, hours := range []int{-5, -4, -3, -2, 2, -1, 1}[3*timers:] {
		m.ids = append(m.ids, driver.ID(delay.NamedID("order", now.Add(time.Duration(hours)*time.Hour))))
	}
	for i := range timers {
		timer := driver.ID(delay.TimerID(fmt.Sprint("chat", i)))
		for _, hours := range []int{-3, -2, -1, 1} {
			id := recordIn(time.Duration(hours)*time.Hour, "").ID
			m.ids, m.timerOf[id] = append(m.ids, id), timer
		}
		for _, hours := range []int{-2, -1} {
			id := recordIn(time.Duration(hours)*time.Hour, "").ID
			m.letterIDs[timer], m.timerOf[id] = append(m.letterIDs[timer], id), timer
		}
		m.allIDs = append(append(m.allIDs, timer), m.letterIDs[timer]...)
	}
	m.allIDs = append(m.allIDs, m.ids...)
}

var groupNames = rapid.SampledFrom([]string{"a", "b", "c"})

func drawIDs(t *rapid.T, from []driver.ID, most int) []driver.ID {
	return rapid.SliceOfN(rapid.SampledFrom(from), 1, most).Draw(t, "ids")
}

func (m *model) drawGroup(t *rapid.T) (string, *modelGroup) {
	if len(m.groups) == 0 {
		t.Skip("no group")
	}
	name := rapid.SampledFrom(slices.Sorted(maps.Keys(m.groups))).Draw(t, "group")
	return name, m.groups[name]
}

func (m *model) remove(id driver.ID) {
	delete(m.scheduled, id)
	delete(m.kept, id)
	for _, g := range m.groups {
		delete(g.shares, id)
	}
}

// withdrawVersions removes a timer's versions, but for their dead letters.
func (m *model) withdrawVersions(timer driver.ID) {
	for id, its := range m.timerOf {
		if its != timer {
			continue
		}
		delete(m.scheduled, id)
		delete(m.kept, id)
		for _, g := range m.groups {
			if s := g.shares[id]; s != nil && !s.dead {
				delete(g.shares, id)
			}
		}
	}
}

func (m *model) newRecord(id driver.ID) driver.Record {
	m.published++
	return driver.Record{ID: id, Payload: fmt.Append(nil, m.published, strings.Repeat(".", m.published%7)), Timer: m.timerOf[id]}
}

func (m *model) putSome(t *rapid.T) {
	var records []driver.Record
	ids := drawIDs(t, m.ids, 4)
	for i, id := range ids {
		record := m.newRecord(id)
		records = append(records, record)
		if record.Timer.IsTimer() && slices.ContainsFunc(ids[i+1:], func(later driver.ID) bool { return m.timerOf[later] == record.Timer }) {
			continue
		}
		m.payloads[id] = string(record.Payload)
		m.remove(id)
		m.withdrawVersions(record.Timer)
		switch {
		case id.Due().After(time.Now()):
			m.scheduled[id] = true
		case len(m.groups) == 0:
			m.kept[id] = true
		default:
			for _, g := range m.groups {
				g.shares[id] = &groupCopy{}
			}
		}
	}
	m.put(records...)
}

func (m *model) cancelSome(t *rapid.T) {
	ids := drawIDs(t, m.allIDs, 2)
	for _, id := range m.allIDs {
		if slices.Contains(ids, id) || slices.Contains(ids, m.timerOf[id]) {
			m.remove(id)
		}
	}
	m.cancel(ids...)
}

func (m *model) setPaused(t *rapid.T) {
	name, g := m.drawGroup(t)
	g.paused = rapid.IntRange(0, 3).Draw(t, "pause") == 3
	check(t, m.backend().SetPaused(m.ctx, testTopic, name, g.paused))
}

func (m *model) createGroup(t *rapid.T) {
	name := groupNames.Draw(t, "group")
	b := m.Backend.(*backend)
	check(t, b.CreateGroup(m.ctx, testTopic, name))
	if m.groups[name] != nil {
		return
	}
	g := &modelGroup{sub: &subscription{backend: b, topic: testTopic, group: name}, shares: map[driver.ID]*groupCopy{}}
	for id := range m.kept {
		g.shares[id] = &groupCopy{}
	}
	clear(m.kept)
	m.groups[name] = g
}

func (m *model) delete(t *rapid.T) {
	name := groupNames.Draw(t, "group")
	if m.groups[name] == nil {
		if _, err := m.Redrive(m.ctx, testTopic, name, nil); !errors.Is(err, driver.ErrNoGroup) {
			t.Fatalf("Redrive on a missing group: %v", err)
		}
		return
	}
	delete(m.groups, name)
	if !rapid.Bool().Draw(t, "cut short") {
		check(t, m.DeleteGroup(m.ctx, testTopic, name))
		return
	}
	b := m.Backend.(*backend)
	_, err := b.run(m.ctx, deleteGroupScript, testTopic, name, scriptArgs(0))
	check(t, err)
	// Whatever happens meanwhile, the deletion can be finished later.
	m.compareStats(t)
	for _, action := range rapid.SliceOfN(rapid.IntRange(0, 2), 0, 3).Draw(t, "meanwhile") {
		[]func(*rapid.T){m.putSome, m.cancelSome, m.createGroup}[action](t)
	}
	check(t, b.purgeGroup(m.ctx, testTopic, name))
}

func (s *groupCopy) claimable() bool { return !s.waiting && !s.dead && s.holder == nil }

func (m *model) claim(t *rapid.T) {
	_, g := m.drawGroup(t)
	limit := driver.Limit{Records: rapid.IntRange(1, 4).Draw(t, "records"), Bytes: rapid.IntRange(1, 30).Draw(t, "bytes")}
	m.claimFor(t, g, limit)
}

func (m *model) claimFor(t *rapid.T, g *modelGroup, limit driver.Limit) {
	if g.paused {
		if claims, err := g.sub.claim(m.ctx, limit); len(claims) > 0 || !errors.Is(err, driver.ErrPaused) {
			t.Fatalf("a paused group got %d claims and the error %v", len(claims), err)
		}
		return
	}
	claimable := slices.ContainsFunc(slices.Collect(maps.Values(g.shares)), (*groupCopy).claimable)
	var claims []*driver.Claim
	// One script call may do no more than move other groups' messages.
	for try := 0; len(claims) == 0 && (try == 0 || claimable && try < 5); try++ {
		var err error
		claims, err = g.sub.claim(m.ctx, limit)
		check(t, err)
	}
	if claimable && len(claims) == 0 || len(claims) > limit.Records {
		t.Fatalf("got %d claims with the limit %v", len(claims), limit)
	}
	for _, claim := range claims {
		s := g.shares[claim.ID]
		if s == nil || !s.claimable() || limit.Bytes <= 0 {
			t.Fatalf("claimed %x, which is %+v, with %d bytes of room", claim.ID, s, limit.Bytes)
		}
		if string(claim.Payload) != m.payloads[claim.ID] || attemptsOf(claim) != s.attempts {
			t.Fatalf("claimed %q after %+v, want %q after %+v", claim.Payload, attemptsOf(claim), m.payloads[claim.ID], s.attempts)
		}
		limit.Bytes -= len(claim.Payload)
		s.holder = &modelClaim{claim: claim}
		g.holdings = append(g.holdings, s.holder)
	}
}

func (m *model) settleOne(t *rapid.T) {
	_, g := m.drawGroup(t)
	if len(g.holdings) == 0 {
		t.Skip("no claim")
	}
	m.settleAt(t, g, rapid.IntRange(0, len(g.holdings)-1).Draw(t, "claim"))
}

// churn takes one group's messages through several attempts. Single steps seldom get as far as a
// takeover after a retry, or a replacement after a letter's redrive.
func (m *model) churn(t *rapid.T) {
	name, g := m.drawGroup(t)
	for range 6 {
		before := len(g.holdings)
		if m.claimFor(t, g, driver.Limit{Records: 1, Bytes: 1}); len(g.holdings) == before {
			m.putSome(t)
			continue
		}
		next := rapid.IntRange(0, 4).Draw(t, "next")
		if next == 1 {
			m.expireIn(t, name, g)
		}
		m.settleAt(t, g, len(g.holdings)-1)
		if next == 0 || next == 2 {
			m.redriveOrDiscardIn(t, name, g, true)
		}
		if next == 2 {
			m.putSome(t)
		}
	}
}

func (m *model) settleAt(t *rapid.T, g *modelGroup, i int) {
	h := g.holdings[i]
	g.holdings = slices.Delete(g.holdings, i, i+1)
	outcome := driver.Outcome{
		Claim:  h.claim,
		Action: rapid.SampledFrom([]driver.Action{driver.Retry, driver.Bury, driver.Release, driver.Done}).Draw(t, "action"),
		At:     time.Now().Truncate(time.Second), Failures: h.claim.Failures + 1,
		Error: rapid.SampledFrom([]string{"", "out of stock"}).Draw(t, "error"),
	}
	if outcome.Action == driver.Retry {
		outcome.Note = rapid.SampledFrom([]string{"", "1", "\x00 2"}).Draw(t, "note")
		if letters := m.letterIDs[m.timerOf[h.claim.ID]]; letters != nil && !slices.Contains(letters, h.claim.ID) && rapid.Bool().Draw(t, "letter") {
			outcome.Letter = &driver.DeadLetter{Record: m.newRecord(drawIDs(t, letters, 1)[0]), Failures: 7, Error: "gave up", FailedAt: outcome.At}
		}
	}
	later := outcome.Action == driver.Retry && rapid.IntRange(0, 3).Draw(t, "later") == 3
	if later {
		outcome.At = outcome.At.Add(time.Hour)
	}
	if rapid.Bool().Draw(t, "twice") {
		check(t, g.sub.settle(m.ctx, settleSteps([]driver.Outcome{outcome})))
	}
	check(t, g.sub.Settle(m.ctx, []driver.Outcome{outcome}))

	s := g.shares[h.claim.ID]
	if s == nil || s.holder != h {
		return
	}
	s.holder = nil
	switch outcome.Action {
	case driver.Done:
		delete(g.shares, h.claim.ID)
	case driver.Retry, driver.Bury:
		s.attempts = attempts{failures: outcome.Failures, reason: outcome.Error, note: outcome.Note, hasTime: true}
		s.waiting, s.dead = later, outcome.Action == driver.Bury
	}
	if letter := outcome.Letter; letter != nil {
		m.payloads[letter.ID] = string(letter.Payload)
		g.shares[letter.ID] = &groupCopy{attempts: attempts{failures: letter.Failures, reason: letter.Error}, dead: true}
	}
}

// expire lets a group's leases run out, and has the next claim find that.
func (m *model) expire(t *rapid.T) {
	name, g := m.drawGroup(t)
	if g.paused {
		t.Skip("the next claim would not look at leases")
	}
	m.expireIn(t, name, g)
}

func (m *model) expireIn(t *rapid.T, name string, g *modelGroup) {
	m.expireLeases(name)
	for _, h := range g.holdings {
		h.expired = true
	}
	for _, s := range g.shares {
		s.holder, s.redelivered = nil, s.redelivered || s.holder != nil
	}
	m.claimFor(t, g, driver.Limit{Records: 1, Bytes: 1})
}

func (m *model) redriveOrDiscard(t *rapid.T) {
	name, g := m.drawGroup(t)
	m.redriveOrDiscardIn(t, name, g, rapid.Bool().Draw(t, "redrive"))
}

func (m *model) redriveOrDiscardIn(t *rapid.T, name string, g *modelGroup, redrive bool) {
	call, want := m.Discard, 0
	if redrive {
		call = m.Redrive
	}
	ids := m.allIDs
	if rapid.Bool().Draw(t, "some") {
		ids = rapid.SliceOfDistinct(rapid.SampledFrom(ids), rapid.ID).Draw(t, "ids")
	}
	for _, id := range ids {
		if s := g.shares[id]; s != nil && s.dead {
			want++
			if *s = (groupCopy{attempts: attempts{hasTime: true}}); !redrive {
				delete(g.shares, id)
			}
		}
	}
	if got, err := call(m.ctx, testTopic, name, ids); got != want || err != nil {
		t.Fatalf("found %d dead letters (%v), want %d", got, err, want)
	}
}

func (m *model) purgeSometimes(t *rapid.T) {
	if rapid.IntRange(0, 3).Draw(t, "purge") < 3 {
		t.Skip("it would keep the topic too small")
	}
	check(t, m.backend().Purge(m.ctx, testTopic))
	for _, id := range m.allIDs {
		m.remove(id)
	}
}

// moveOutAndBack changes nothing, but that no copy counts as redelivered, unless take fails.
func (m *model) moveOutAndBack(t *rapid.T) {
	if rapid.Bool().Draw(t, "take fails") {
		_, err := m.backend().Export(m.ctx, []string{testTopic}, false, func(context.Context, driver.Batch) error { return errRefusedBatch })
		if err != nil && !errors.Is(err, errRefusedBatch) {
			t.Fatalf("Export: %v", err)
		}
		return
	}
	items, left := m.export(nil)
	for _, g := range m.groups {
		for _, s := range g.shares {
			if s.holder != nil {
				left--
			} else {
				s.redelivered = false
			}
		}
	}
	if left != 0 {
		t.Fatalf("%d copies are left beyond those that consumers hold", left)
	}
	for i := range items {
		items[i].Timer = m.timerOf[items[i].ID]
	}
	check(t, m.raw.Del(m.ctx, m.prefix+"purged").Err())
	m.importItems(items...)
}

func (m *model) compareWaiting(t *rapid.T) {
	for _, id := range []driver.ID{{}, rapid.SampledFrom(m.allIDs).Draw(t, "look up")} {
		var want []string
		for _, its := range m.allIDs {
			if id != (driver.ID{}) && its != id && m.timerOf[its] != id {
				continue
			}
			if m.scheduled[its] {
				want = append(want, m.payloads[its])
			}
			for name, g := range m.groups {
				if s := g.shares[its]; s != nil && s.waiting {
					want = append(want, fmt.Sprintf("%s/%s/%d/%s/%s", m.payloads[its], name, s.failures, s.reason, s.note))
				}
			}
		}
		slices.Sort(want)
		m.wantWaiting(driver.Query{ID: id}, want...)
	}
}

func (m *model) compare(t *rapid.T) {
	m.compareStats(t)
	if rapid.IntRange(0, 3).Draw(t, "list") == 3 { // it takes many scripts
		m.compareWaiting(t)
	}
	live := maps.Clone(m.scheduled)
	maps.Copy(live, m.kept)
	for name, g := range m.groups {
		wantDead, gotDead := map[driver.ID]string{}, map[driver.ID]string{}
		for id, s := range g.shares {
			live[id] = true
			if s.dead {
				wantDead[id] = fmt.Sprint(m.payloads[id], " ", s.failures, s.reason)
			}
		}
		for _, letter := range m.deadLetters(name) {
			gotDead[letter.ID] = fmt.Sprint(string(letter.Payload), " ", letter.Failures, letter.Error)
		}
		if !maps.Equal(gotDead, wantDead) {
			t.Fatalf("dead letters of %s = %v, want %v", name, gotDead, wantDead)
		}
		m.compareStatuses(g)
		for _, id := range m.raw.HKeys(m.ctx, m.prefix+"group:"+name+":notes").Val() {
			if s := g.shares[driver.ID([]byte(id))]; s == nil || s.dead {
				t.Fatalf("%s has a note for %x, which is %+v", name, id, s)
			}
		}
	}
	if stored := m.raw.HLen(m.ctx, m.prefix+"payloads").Val(); stored != int64(len(live)) {
		t.Fatalf("%d payloads are stored for %d messages", stored, len(live))
	}
	m.compareTimers(t, live)
}

// compareTimers wants each stored version in versions, and in one of timers and letters, and nothing else there.
func (m *model) compareTimers(t *rapid.T, live map[driver.ID]bool) {
	var want, versions []string
	for id, timer := range m.timerOf {
		if live[id] {
			want = append(want, string(timer[:])+string(id[:]))
		}
	}
	for id, timer := range m.raw.HGetAll(m.ctx, m.prefix+"versions").Val() {
		versions = append(versions, timer+id)
	}
	letters := m.raw.ZRange(m.ctx, m.prefix+"letters", 0, -1).Val()
	byTimer := slices.Clone(letters)
	for timer, id := range m.raw.HGetAll(m.ctx, m.prefix+"timers").Val() {
		byTimer = append(byTimer, timer+id)
	}
	slices.Sort(want)
	for _, got := range [][]string{versions, byTimer} {
		if slices.Sort(got); !slices.Equal(got, want) {
			t.Fatalf("the versions are %x by ID and %x by timer, want %x", versions, byTimer, want)
		}
	}
	for _, entry := range m.raw.ZRange(m.ctx, m.prefix+"redriven", 0, -1).Val() {
		if !slices.Contains(letters, entry) {
			t.Fatalf("%x is redriven, and no letter", entry)
		}
	}
}

func (m *model) compareStatuses(g *modelGroup) {
	var claims []*driver.Claim
	var want []driver.Status
	for _, h := range g.holdings {
		status := driver.Withdrawn
		if s := g.shares[h.claim.ID]; h.expired {
			status = driver.Lost
		} else if s != nil && s.holder == h {
			status = map[bool]driver.Status{false: driver.Held, true: driver.Paused}[g.paused]
		}
		claims, want = append(claims, h.claim), append(want, status)
	}
	m.wantStatuses(g.sub, claims, want...)
}

func (m *model) compareStats(t *rapid.T) {
	want := driver.Stats{Scheduled: int64(len(m.scheduled)), Kept: int64(len(m.kept))}
	for name, g := range m.groups {
		counts := driver.GroupStats{Name: name}
		for _, s := range g.shares {
			switch {
			case s.dead:
				counts.Dead++
			case s.waiting:
				counts.Retrying++
			default:
				counts.Due++
			}
		}
		want.Groups = append(want.Groups, counts)
	}
	got, err := m.Stats(m.ctx, testTopic)
	check(t, err)
	byName := cmpopts.SortSlices(func(a, b driver.GroupStats) bool { return a.Name < b.Name })
	if diff := cmp.Diff(want, got, byName); diff != "" {
		t.Fatalf("stats (-want +got):\n%s", diff)
	}
}
