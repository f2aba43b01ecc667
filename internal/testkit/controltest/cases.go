package controltest

import (
	"bytes"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/anydelay/anydelay/delay/driver"
)

// pauseNotice is longer than a client may go on with what it last read of the pauses.
const pauseNotice = 1200 * time.Millisecond

func createdGroupCollects(f *fixture) {
	b := f.open()
	f.must(b.Ping(f.ctx))
	f.must(b.CreateGroup(f.ctx, f.topic, "first")) // or the topic would keep the records anyway
	f.must(b.CreateGroup(f.ctx, f.topic, group))
	ids := f.put(b, 3)
	f.must(b.CreateGroup(f.ctx, f.topic, group))
	c := f.subscribe(f.open())
	claims := c.fetch(3)
	for _, claim := range claims {
		if !ids[claim.ID] || claim.Redelivered {
			f.Errorf("got the claim %+v", claim)
		}
	}
	c.settle(claims, driver.Done)
	f.must(b.DeleteGroup(f.ctx, f.topic, "first"))
}

func unknownGroup(f *fixture) {
	b := f.open()
	_, reserveErr := b.Reserve(f.ctx, f.topic, group, driver.Reservation{From: time.Now(), Latest: time.Now()})
	_, loadErr := b.LoadStarts(f.ctx, f.topic, group)
	for i, err := range []error{b.SetPaused(f.ctx, f.topic, group, true), reserveErr, loadErr, b.SaveStarts(f.ctx, f.topic, group, "c", nil)} {
		if !errors.Is(err, driver.ErrNoGroup) {
			f.Errorf("call %d returned %v", i, err)
		}
	}
}

func pauseReachesEveryConsumer(f *fixture) {
	admin := f.openWithGroup()
	f.put(admin, 3)
	present := f.subscribe(f.open())
	held := present.fetch(1)
	wantStatus := func(want driver.Status) {
		f.Helper()
		time.Sleep(pauseNotice)
		if statuses, err := present.Renew(f.ctx, held); err != nil || statuses[0] != want {
			f.Fatalf("Renew returned %v, %v; want %v", statuses, err, want)
		}
	}
	f.must(admin.SetPaused(f.ctx, f.topic, group, true))
	wantStatus(driver.Paused)
	f.must(admin.SetPaused(f.ctx, f.topic, group, false))
	wantStatus(driver.Held)
	present.settle(held, driver.Release)

	f.must(admin.SetPaused(f.ctx, f.topic, group, true))
	time.Sleep(pauseNotice)
	if !present.isPaused() {
		f.Error("a consumer that held nothing went on")
	}
	present.leave()
	later := f.subscribe(f.open())
	if !later.isPaused() {
		f.Error("a later consumer went on")
	}
	f.must(admin.SetPaused(f.ctx, f.topic, group, false))
	later.settle(later.fetch(3), driver.Done)
}

func racingPausesAgree(f *fixture) {
	pausing, resuming := f.openWithGroup(), f.open()
	f.put(pausing, 1)
	present := f.subscribe(pausing)
	present.isPaused()
	var racing errgroup.Group
	for range 10 {
		racing.Go(func() error { return pausing.SetPaused(f.ctx, f.topic, group, true) })
		racing.Go(func() error { return resuming.SetPaused(f.ctx, f.topic, group, false) })
	}
	f.must(racing.Wait())
	time.Sleep(pauseNotice)
	paused := present.isPaused()
	present.leave()
	if f.subscribe(f.open()).isPaused() != paused {
		f.Errorf("a running consumer has paused=%v, and a later one the opposite", paused)
	}
}

func reservationsNeverOverlap(f *fixture) {
	const clients, each, span = 3, 20, time.Second
	f.openWithGroup()
	from := time.Now().Truncate(time.Microsecond)
	wanted := driver.Reservation{From: from, Latest: from.Add(time.Hour), Span: span}
	var (
		mu        sync.Mutex
		starts    []time.Time
		reserving errgroup.Group
	)
	for range clients {
		b := f.open()
		reserving.Go(func() error {
			for range each {
				start, err := b.Reserve(f.ctx, f.topic, group, wanted)
				if err != nil {
					return err
				}
				mu.Lock()
				starts = append(starts, start)
				mu.Unlock()
			}
			return nil
		})
	}
	f.must(reserving.Wait())
	slices.SortFunc(starts, time.Time.Compare)
	for i, start := range starts {
		if start.Sub(from) != time.Duration(i)*span {
			f.Fatalf("reservation %d starts after %v", i, start.Sub(from))
		}
	}

	late, end := f.open(), from.Add(clients*each*span)
	for i, step := range []struct {
		driver.Reservation
		want time.Time
	}{
		{driver.Reservation{From: from, Latest: from, Span: span}, end}, // refused
		{wanted, end},
		{driver.Reservation{From: from, Latest: from, Span: span, StaleAfter: end}, from},
		{wanted, from.Add(span)},
	} {
		if start, err := late.Reserve(f.ctx, f.topic, group, step.Reservation); err != nil || !start.Equal(step.want) {
			f.Errorf("step %d starts after %v, %v; want %v", i, start.Sub(from), err, step.want.Sub(from))
		}
	}
}

func (f *fixture) wantStarts(b backend, want map[string][]byte) {
	f.Helper()
	if got, err := b.LoadStarts(f.ctx, f.topic, group); err != nil || !maps.EqualFunc(got, want, bytes.Equal) {
		f.Fatalf("loaded %.20q, %v; want %.20q", got, err, want)
	}
}

func startEntries(f *fixture) {
	writer, reader := f.openWithGroup(), f.open()
	want := map[string][]byte{}
	f.wantStarts(reader, want)
	for _, save := range []struct {
		consumer string
		entry    []byte
	}{{"a", []byte{0}}, {"b", bytes.Repeat([]byte{0xff}, 8<<10)}, {"a", []byte("again")}, {"b", nil}, {"unknown", nil}} {
		f.must(writer.SaveStarts(f.ctx, f.topic, group, save.consumer, save.entry))
		if want[save.consumer] = save.entry; save.entry == nil {
			delete(want, save.consumer)
		}
		f.wantStarts(reader, want)
	}
	f.wantStarts(f.open(), want)
}

func deletedGroupLeavesNothing(f *fixture) {
	b, from := f.openWithGroup(), time.Now().Truncate(time.Microsecond)
	wanted := driver.Reservation{From: from, Latest: from, Span: time.Hour}
	_, err := b.Reserve(f.ctx, f.topic, group, wanted)
	f.must(err)
	f.must(b.SetPaused(f.ctx, f.topic, group, true))
	f.must(b.SaveStarts(f.ctx, f.topic, group, "a", []byte("entry")))
	f.must(b.DeleteGroup(f.ctx, f.topic, group))

	c := f.subscribe(b)
	f.wantStarts(b, nil)
	if start, err := b.Reserve(f.ctx, f.topic, group, wanted); err != nil || !start.Equal(from) {
		f.Errorf("the new group's first reservation starts after %v, %v", start.Sub(from), err)
	}
	time.Sleep(10 * time.Millisecond) // what came due in the millisecond of the deletion is the old group's
	if f.put(b, 1); c.isPaused() {
		f.Error("the new group is paused")
	}
}

func (f *fixture) wantRedelivered(claims []*driver.Claim, want map[driver.ID]bool, when string) {
	f.Helper()
	for _, claim := range claims {
		if claim.Redelivered != want[claim.ID] {
			f.Fatalf("%s, a claim has Redelivered=%v", when, claim.Redelivered)
		}
	}
}

func redeliveredOutlastsRestarts(f *fixture) {
	const count = 10
	b := f.openWithGroup()
	held := f.put(b, count)
	f.holdAndDie(count)

	c := f.subscribe(b)
	claims := c.fetch(count)
	f.wantRedelivered(claims, held, "after a death")
	c.settle(claims[:2], driver.Done)
	c.settle(claims[2:], driver.Release)
	claims = c.fetch(count - 2)
	f.wantRedelivered(claims, held, "after a release")
	c.settle(claims, driver.Release)
	c.leave()

	f.put(b, count)
	c = f.subscribe(f.open())
	claims = c.fetch(2*count - 2)
	f.wantRedelivered(claims, held, "after a clean restart")
	c.settle(claims, driver.Done)
}

func releasesAloneAreNoRedelivery(f *fixture) {
	const count = 10
	b := f.openWithGroup()
	ids := f.put(b, count)
	c := f.subscribe(b)
	fetchAndRelease := func(want map[driver.ID]bool, when string) {
		f.Helper()
		claims := c.fetch(count)
		f.wantRedelivered(claims, want, when)
		c.settle(claims, driver.Release)
	}
	for range 3 {
		fetchAndRelease(nil, "after releases")
	}
	if !f.CountsReleases {
		c.leave()
		c = f.subscribe(b)
		fetchAndRelease(nil, "after a clean restart")
	}
	if f.Exclusive {
		c.leave()
	}
	f.holdAndDie(count)
	if f.Exclusive {
		c = f.subscribe(b)
	}
	fetchAndRelease(ids, "after releases and a death")
}
