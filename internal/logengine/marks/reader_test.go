package marks

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/shared/limits"
	"github.com/anydelay/anydelay/internal/testkit/bubble"
)

func setUp() (*memoryLog, *process, *consumer) {
	log := newLog()
	return log, &process{log: log, origin: 1}, newConsumer(log, 0)
}

func (c *consumer) expectLogged(t *testing.T, text string) {
	t.Helper()
	if got := c.logged.String(); text == "" && got != "" || !strings.Contains(got, text) {
		t.Errorf("logged %q, want %q", got, text)
	}
	c.logged.Reset()
}

func TestCancelHoldsUntilKeepPastTheDueTime(t *testing.T) {
	for _, delay := range []time.Duration{
		time.Second, maxTimeLeft[0], maxTimeLeft[0] + time.Second, maxTimeLeft[1], maxTimeLeft[2], maxTimeLeft[2] + time.Second, limits.Delay,
	} {
		t.Run(delay.String(), func(t *testing.T) {
			log, p, c := setUp()
			due := log.now().Add(delay)
			cancelled, other := p.store(newID(due, 1)), p.store(newID(due, 2))
			must(t, p.cancel(cancelled.ID))
			log.pass(delay + keep)
			c.expect(t, cancelled, true)
			c.expect(t, other, false)
			c.expectLogged(t, "")

			log.pass(10*year + 4*day)
			c = newConsumer(log, 0)
			c.expect(t, other, false)
			c.expectLogged(t, "raise keep")
			c.expect(t, other, false)
			c.expectLogged(t, "")
		})
	}
}

func TestCancelOutlastsTheLongestRetry(t *testing.T) {
	log, p, c := setUp()
	due := log.now().Add(time.Hour)
	outcome := driver.Outcome{At: due.Add(limits.Delay), Failures: 1}
	retry, dead, other := p.store(newID(due, 1)).Retry("g", outcome), p.store(namedID(due, 2)).Bury("g", outcome), p.store(newID(due, 3)).Retry("g", outcome)
	log.pass(time.Hour + time.Second)
	must(t, p.cancel(retry.ID, dead.ID))
	log.pass(limits.Delay)
	c.expect(t, retry, true)
	c.expect(t, dead.Redrive(envelope.Stamp{}), true)
	c.expect(t, other, false)
	c.expectLogged(t, "")
}

func TestUnnamedIDPublishedAgain(t *testing.T) {
	log, p, c := setUp()
	ahead := &process{log: log, origin: 2, skew: 9 * time.Minute}
	id := newID(log.now().Add(time.Hour), 1)
	before := ahead.store(id)
	must(t, p.cancel(id))
	c.expect(t, before, true)
	c.expect(t, p.store(id), false)
	log.pass(2 * time.Minute)
	c.expect(t, ahead.store(id), false)
}

func TestCancelReachesAPublisherWhoseClockWasSetBack(t *testing.T) {
	log, p, c := setUp()
	corrected := &process{log: log, origin: 2, last: log.now().Add(year).UnixNano()}
	record := corrected.store(newID(log.now().Add(time.Second), 1))
	must(t, p.cancel(record.ID))
	c.expect(t, record, true)
}

func TestSlowCancelIsSeenAtOnce(t *testing.T) {
	log, p, c := setUp()
	record := p.store(newID(log.now().Add(2*time.Minute), 1))
	slow := appendFunc(func(ctx context.Context, tier int, data []byte) error {
		if tier == 1 {
			log.pass(2 * time.Minute)
			c.expect(t, record, false)
		}
		return log.Append(ctx, tier, data)
	})
	must(t, writer{slow, log.now}.cancel(t.Context(), []driver.ID{record.ID}, p.stamp()))
	log.pass(time.Millisecond)
	c.expect(t, record, true)
}

type appendFunc func(context.Context, int, []byte) error

func (f appendFunc) Append(ctx context.Context, tier int, data []byte) error {
	return f(ctx, tier, data)
}

func TestOnlyWhatIsNeededIsReadOrWritten(t *testing.T) {
	log, p, c := setUp()
	must(t, p.cancel(newID(log.now().Add(time.Minute), 0)))
	log.pass(time.Hour)
	record := p.store(newID(log.now().Add(time.Second), 1))
	log.appendFails = [Tiers]bool{true, true, true, true, true}
	must(t, p.mark(record))

	_, _, err := c.Withdrawn(t.Context(), nil, 0)
	must(t, err)
	for range 10 {
		log.pass(100 * time.Millisecond)
		c.expect(t, record, false)
	}
	read := log.now()
	log.pass(100 * time.Millisecond)
	_, checked, err := c.Withdrawn(t.Context(), []envelope.Copy{record.Copy}, time.Second)
	must(t, err)
	if !checked.Equal(read) || log.reads != [Tiers]int{10, 1} || log.visits != [Tiers]int{} {
		t.Errorf("checked at %s, after reads %v of records %v", checked, log.reads, log.visits)
	}
}

func TestEverOlderCopiesCostLittleReading(t *testing.T) {
	for name, step := range map[string]time.Duration{"published earlier": 0, "due earlier": 30 * time.Second} {
		t.Run(name, func(t *testing.T) {
			log, p, c := setUp()
			const n = 200
			due := log.now().Add(n * 30 * time.Second)
			var records []envelope.Record
			for i := range n {
				records = append(records, p.store(newID(due.Add(time.Duration(i)*step), i)))
				must(t, p.cancel(records[i].ID))
				log.pass(30 * time.Second)
			}
			log.pass(n * step)
			for i := n - 1; i >= 0; i-- {
				c.expect(t, records[i], true)
			}
			if visits := log.visits[0] + log.visits[1]; visits > 5*n || step == 0 && visits > n+10 {
				t.Errorf("read %d records of %d", visits, n)
			}
		})
	}
}

func TestSeekingBackResumesAfterEviction(t *testing.T) {
	log, p, c := setUp()
	old := p.store(newID(log.now(), 1))
	must(t, p.cancel(newID(log.now(), 2)))
	must(t, p.cancel(old.ID))
	log.pass(day)
	recent := p.store(newID(log.now(), 3))
	log.pass(time.Hour)
	c.expect(t, recent, false)

	log.pass(evictionInterval)
	log.cutReadAfter = 1
	if _, _, err := c.Withdrawn(t.Context(), []envelope.Copy{old.Copy}, 0); !errors.Is(err, errCut) {
		t.Fatalf("got %v", err)
	}
	c.expect(t, old, true)
}

func TestDamagedAndNewerRecords(t *testing.T) {
	log, p, c := setUp()
	record := p.store(newID(log.now().Add(time.Second), 1))
	must(t, log.Append(t.Context(), 0, []byte("foreign")))
	must(t, log.Append(t.Context(), 0, nil))
	must(t, p.cancel(record.ID))
	c.expect(t, record, true)
	c.expectLogged(t, "offset=0")

	must(t, log.Append(t.Context(), 0, envelope.Format{Kind: "adm", Version: 2}.Append(nil, func(b []byte) []byte { return b })))
	for range 2 {
		log.pass(time.Second)
		if _, _, err := c.Withdrawn(t.Context(), []envelope.Copy{record.Copy}, 0); !errors.Is(err, driver.ErrRefused) {
			t.Errorf("got %v", err)
		}
	}
	c.expectLogged(t, "")
}

func TestDeletedLogIsReported(t *testing.T) {
	for _, recreated := range []bool{false, true} {
		log, p, c := setUp()
		due := log.now().Add(time.Second)
		known, next := p.store(newID(due, 1)), p.store(newID(due, 2))
		must(t, p.cancel(known.ID))
		must(t, p.cancel(known.ID))
		c.expect(t, known, true)

		log.tiers[0] = nil
		log.pass(time.Second)
		if recreated {
			must(t, p.cancel(next.ID))
		}
		c.expect(t, next, recreated)
		c.expect(t, known, true)
		c.expectLogged(t, "deleted")
	}
}

func TestIdleReaderEvictsMarks(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		log := new(memoryLog)
		p, c := &process{log: log, origin: 1}, newConsumer(log, 0)
		soon, pending := p.store(newID(time.Now().Add(time.Second), 1)), p.store(newID(time.Now().Add(time.Hour), 2))
		must(t, p.cancel(soon.ID, pending.ID))
		c.expect(t, soon, true)
		reads := log.reads
		for _, want := range []int{2, 1, 1, 1, 0} {
			if got := c.held(); got != want {
				t.Errorf("holds %d marks at %s, want %d", got, time.Now(), want)
			}
			time.Sleep(21 * time.Minute)
		}
		if log.reads != reads {
			t.Error("an idle reader read")
		}
		c.expect(t, soon, true)
		c.expect(t, pending, true)
	})
}

func TestEndlessRetryPinsNoMarks(t *testing.T) {
	log, p, c := setUp()
	record := p.store(newID(log.now(), 0))
	for i := range 300 {
		c.expect(t, record, false)
		record = record.Retry("g", driver.Outcome{At: log.now().Add(time.Minute)})
		must(t, p.cancel(newID(log.now(), i+1)))
		log.pass(time.Minute)
	}
	if held := c.held(); held > 30 || log.visits[nearTier] > 2*300 {
		t.Errorf("holds %d marks after reading %v", held, log.visits)
	}
}

func TestConcurrentCallsSeeWhatReturnedBeforeThem(t *testing.T) {
	log := new(memoryLog)
	reader := NewReader(log, "", keep, slog.Default())
	var wg sync.WaitGroup
	for g := range 4 {
		wg.Go(func() {
			for i := range 50 {
				id := namedID(time.Now().Add(time.Duration(i*i*i)*time.Second), g*100+i)
				records := envelope.New("t", []driver.Record{{ID: id}, {ID: id}})
				ask := func(err error) string {
					withdrawn, _, readErr := reader.Withdrawn(t.Context(), []envelope.Copy{records[0].Copy, records[1].Copy}, 0)
					return fmt.Sprint(withdrawn, errors.Join(err, readErr))
				}
				if got := ask(Stored(t.Context(), log, records)); got != "[true false] <nil>" {
					t.Errorf("after publishing twice: %s", got)
				}
				if got := ask(Cancel(t.Context(), log, []driver.ID{id})); got != "[true true] <nil>" {
					t.Errorf("after cancelling: %s", got)
				}
			}
		})
	}
	wg.Wait()
}

func TestWaitingForAnotherCallEndsWithTheContext(t *testing.T) {
	_, _, c := setUp()
	for _, cache := range c.caches {
		cache.lock <- struct{}{}
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, _, err := c.Withdrawn(ctx, make([]envelope.Copy, 1), 0); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}
