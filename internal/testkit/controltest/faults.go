package controltest

import (
	"context"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

// reserveMinute returns how many minutes after from it starts.
func (f *fixture) reserveMinute(b backend, from time.Time) (minutes float64) {
	f.Helper()
	f.retry(func() error {
		start, err := b.Reserve(f.ctx, f.topic, group, driver.Reservation{From: from, Latest: from.Add(time.Hour), Span: time.Minute})
		minutes = start.Sub(from).Minutes()
		return err
	})
	return minutes
}

func outage(f *fixture) {
	other, cut, from := f.openWithGroup(), f.openAt(f.CutURL), time.Now().Truncate(time.Microsecond)
	f.put(other, 1)
	c := f.subscribe(cut)
	f.reserveMinute(cut, from)
	f.wantStarts(cut, nil)
	if c.isPaused() {
		f.Fatal("the group is paused")
	}

	f.must(f.Cut())
	ctx, cancel := context.WithTimeout(f.ctx, time.Second)
	defer cancel()
	if cut.Ping(ctx) == nil {
		f.Error("Ping succeeded without a link")
	}
	f.must(other.SetPaused(f.ctx, f.topic, group, true))
	f.must(other.SaveStarts(f.ctx, f.topic, group, "a", []byte("entry")))
	f.reserveMinute(other, from)
	time.Sleep(pauseNotice)
	f.must(f.Restore())

	if !c.isPaused() {
		f.Error("a consumer missed the pause that was made while it was cut off")
	}
	if minutes := f.reserveMinute(cut, from); minutes < 2 { // a call that failed may have reserved too
		f.Errorf("the third reservation starts after %v minutes", minutes)
	}
	f.wantStarts(cut, map[string][]byte{"a": []byte("entry")})
}

func deletedLogs(f *fixture) {
	b, from := f.openWithGroup(), time.Now().Truncate(time.Microsecond)
	f.put(b, 1)
	f.must(b.SetPaused(f.ctx, f.topic, group, true))
	c := f.subscribe(b)
	f.reserveMinute(b, from)
	f.must(b.SaveStarts(f.ctx, f.topic, group, "a", []byte("old")))
	f.wantStarts(b, map[string][]byte{"a": []byte("old")})
	if !c.isPaused() {
		f.Fatal("the group is not paused")
	}

	for _, word := range []string{"rates", "long-rates", "starts"} {
		f.must(f.Delete(word))
	}
	time.Sleep(pauseNotice) // a Kafka client checks for truncation once a second
	f.retry(func() error { return b.SaveStarts(f.ctx, f.topic, group, "b", []byte("new")) })
	f.wantStarts(b, map[string][]byte{"b": []byte("new")})
	if first, second := f.reserveMinute(b, from), f.reserveMinute(f.open(), from); second != first+1 {
		f.Errorf("two clients' reservations start after %v and %v minutes", first, second)
	}
	f.wantLogged("deleted")

	f.must(f.Delete("groups"))
	for c.isPaused() && f.ctx.Err() == nil {
		time.Sleep(100 * time.Millisecond)
	}
	f.wantLogged("lost the record that paused this group")
}
