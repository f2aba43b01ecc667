package marks

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/shared/payload"
)

// storeVersion is the first half of publishing a timer.
func (p *process) storeVersion(name string, id driver.ID) envelope.Record {
	r := p.store(id)
	r.Timer, r.FailedAt = payload.TimerID(name), r.Since
	return r
}

func (p *process) markVersions(records ...envelope.Record) error {
	return StoredTimers(context.Background(), p.log, "", records)
}

func (p *process) cancelTimer(name string) error {
	logs := []Appender{p.log.Marks(TimersSuffix), p.log.Marks(TimerCancelsSuffix)}
	return cancelTimers(context.Background(), logs, []driver.ID{payload.TimerID(name)}, p.stamp())
}

// timerWorld knows from the order of calls alone which versions of timers are withdrawn.
// Every version is checked at least once in each TimerSpan, as the engine sees to.
type timerWorld struct {
	world
	versions []*modelVersion
}

type modelVersion struct {
	envelope.Record
	dead, withdrawn bool
}

var timerNames = rapid.SampledFrom([]string{"a", "b", "c"})

func TestTheLastCallOnATimerDecidesForYears(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w := &timerWorld{world: world{log: newLog()}}
		for origin := range uint32(3) {
			w.processes = append(w.processes, &process{log: w.log, origin: origin + 1, skew: skews.Draw(t, "skew")})
			w.consumers = append(w.consumers, newConsumer(w.log, skews.Draw(t, "skew")))
		}
		steps := rapid.SampledFrom([]func(*rapid.T){w.publish, w.publish, w.cancel, w.consume, w.consume, w.redrive, w.wait, w.restartConsumer})
		for range 60 {
			steps.Draw(t, "step")(t)
		}
		for _, c := range w.consumers {
			if strings.Contains(c.logged.String(), "id=fe") { // the marks of a timer may have expired
				t.Fatalf("logged %s", &c.logged)
			}
		}
	})
}

func (w *timerWorld) call(t *rapid.T) *process {
	p := rapid.SampledFrom(w.processes).Draw(t, "process")
	if p != w.caller {
		w.log.pass(1001 * time.Millisecond)
	}
	w.caller = p
	return p
}

func (w *timerWorld) withdraw(name string, deadToo bool) {
	for _, v := range w.versions {
		v.withdrawn = v.withdrawn || v.Timer == payload.TimerID(name) && (deadToo || !v.dead)
	}
}

func (w *timerWorld) publish(t *rapid.T) {
	name, p := timerNames.Draw(t, "name"), w.call(t)
	v := &modelVersion{Record: p.storeVersion(name, newID(w.log.now().Add(spans.Draw(t, "delay")), int(p.last)))}
	if crashes := rapid.IntRange(0, 4).Draw(t, "crash") == 4; !crashes {
		if err := p.markVersions(v.Record); err != nil {
			t.Fatal(err)
		}
		w.withdraw(name, false)
	}
	w.versions = append(w.versions, v)
}

func (w *timerWorld) cancel(t *rapid.T) {
	name := timerNames.Draw(t, "name")
	if err := w.call(t).cancelTimer(name); err != nil {
		t.Fatal(err)
	}
	w.withdraw(name, true)
}

// check asks a consumer about a version, through cut connections, and forgets the version if it is withdrawn.
func (w *timerWorld) check(t *rapid.T, c *consumer, v *modelVersion) (stands bool) {
	w.log.pass(time.Millisecond)
	withdrawn, err := []bool(nil), errCut
	for errors.Is(err, errCut) {
		if v.dead {
			withdrawn, err = c.WithdrawnLetters(t.Context(), []*envelope.Record{&v.Record}, 0)
		} else {
			withdrawn, _, err = c.WithdrawnRecords(t.Context(), []*envelope.Record{&v.Record}, 0)
		}
	}
	if err != nil || withdrawn[0] != v.withdrawn {
		t.Fatalf("at %s got %v and %v for %+v", w.log.now(), withdrawn, err, v)
	}
	if v.withdrawn {
		w.versions = slices.DeleteFunc(w.versions, func(other *modelVersion) bool { return other == v })
	}
	return !v.withdrawn
}

func (w *timerWorld) pick(t *rapid.T, dead bool) *modelVersion {
	matching := slices.DeleteFunc(slices.Clone(w.versions), func(v *modelVersion) bool { return v.dead != dead })
	if len(matching) == 0 {
		return nil
	}
	return rapid.SampledFrom(matching).Draw(t, "version")
}

func (w *timerWorld) consume(t *rapid.T) {
	v, c := w.pick(t, false), rapid.SampledFrom(w.consumers).Draw(t, "consumer")
	if v == nil {
		return
	}
	due := !c.now().Before(v.At)
	w.log.Marks(TimersSuffix).(*memoryLog).cutReadAfter = rapid.IntRange(0, 2).Draw(t, "cut")
	switch fate := rapid.IntRange(0, 3).Draw(t, "fate"); {
	case due && fate == 0: // the first release puts it back, and reads no marks of timers
		v.Since, v.At = v.At, c.now().Add(10*time.Second)
	case !w.check(t, c, v) || !due:
	case fate == 1:
		v.Record, v.dead = v.Bury("g", driver.Outcome{At: c.now()}), true
	default:
		v.Record = v.Retry("g", driver.Outcome{Claim: &driver.Claim{Checked: c.now()}, At: c.now().Add(spans.Draw(t, "snooze")), Note: "note"})
	}
}

func (w *timerWorld) redrive(t *rapid.T) {
	if v := w.pick(t, true); v != nil {
		if began := w.call(t).stamp(); w.check(t, newConsumer(w.log, 0), v) {
			v.At = time.Time{} // Redrive reads the real clock
			v.Record, v.dead = v.Redrive(began), false
			v.At = w.log.now()
		}
	}
}

// wait lets up to 30 days pass, which is longer than marks are kept.
func (w *timerWorld) wait(t *rapid.T) {
	c := rapid.SampledFrom(w.consumers).Draw(t, "checker")
	for left := min(spans.Draw(t, "wait"), 30*day); left > 0; left -= TimerSpan {
		w.log.pass(min(left, TimerSpan))
		for _, v := range slices.Clone(w.versions) {
			if left > time.Hour && w.check(t, c, v) && !v.dead {
				v.Record = v.CheckedAt(c.now())
			}
		}
	}
}

func TestTimersThatOutlastTheirMarksAreReported(t *testing.T) {
	log := newLog()
	p, c := &process{log: log, origin: 1}, newConsumer(log, 0)
	version := p.storeVersion("a", newID(log.now().Add(year), 1))
	must(t, p.cancelTimer("a"))
	log.pass(Retention(TimerTier, keep) + time.Second)
	withdrawn, _, err := c.WithdrawnTimers(t.Context(), []*envelope.Record{&version}, 0)
	if err != nil || withdrawn[0] || c.logged.Len() == 0 {
		t.Errorf("got %v and %v, and logged %q", withdrawn, err, &c.logged)
	}
}

func TestMemoryFollowsTheTimersOfTheLastDay(t *testing.T) {
	const names, perHour = 100, 10
	log := newLog()
	p, c := &process{log: log, origin: 1}, newConsumer(log, 0)
	var daily []envelope.Record
	for hour := range 10 * 24 {
		var batch []envelope.Record
		for i := range names {
			batch = append(batch, p.storeVersion(fmt.Sprint("replaced", i), newID(log.now(), i)))
		}
		for i := range perHour {
			batch = append(batch, p.storeVersion(fmt.Sprint("once", hour, "/", i), newID(log.now(), i)))
		}
		must(t, p.markVersions(batch...))
		daily = append(daily, batch[0])
		withdrawn, _, err := c.WithdrawnTimers(t.Context(), []*envelope.Record{&daily[max(0, hour-24)]}, 0)
		if err != nil || withdrawn[0] != (hour > 0) {
			t.Fatalf("got %v and %v in hour %d", withdrawn, err, hour)
		}
		log.pass(time.Hour)
	}
	held := 0
	for _, block := range c.timers.marks.blocks {
		held += block.len
	}
	if read := c.timers.added.Load(); held > names+28*perHour || read != int64(len(daily)*(names+perHour)) {
		t.Errorf("holds %d marks, and has read %d", held, read)
	}
}

func (c *farClient) replaced(topic, name string, after time.Duration) *envelope.Record {
	record := driver.Record{ID: c.publish(after).ID, Timer: payload.TimerID(name)}
	versions := envelope.New(topic, []driver.Record{record, record})
	must(c.t, StoredTimers(c.t.Context(), c.logs, topic, versions[1:]))
	return &versions[0]
}

func TestMarksOfTimersAreReadAheadOfNeed(t *testing.T) {
	farTest(t, func(c *farClient) {
		old := c.replaced("a", "old", day)
		for i := range maxHistory {
			c.replaced("a", fmt.Sprint(i), day)
		}
		time.Sleep(day - 2*time.Minute)
		r, idle := c.subscribe("a"), c.subscribe("idle")
		time.Sleep(2 * time.Minute)

		recent, began := c.replaced("a", "recent", 0), time.Now()
		withdrawn, _, err := r.WithdrawnTimers(c.t.Context(), []*envelope.Record{old, recent}, 0)
		if took := time.Since(began); err != nil || !withdrawn[0] || !withdrawn[1] || took > roundTrip+checkInterval {
			c.t.Errorf("got %v and %v after %v", withdrawn, err, took)
		}
		if !idle.timers.start.IsZero() {
			c.t.Error("a topic without timers has read their marks")
		}
	})
}
