package control

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/shared/fields"
	"github.com/anydelay/anydelay/internal/testkit/bubble"
)

func TestStoredRecords(t *testing.T) {
	q := request{1, 2, 3, 4, 5, calendar{6, 7}}
	for want, record := range map[string][]byte{
		"61646801000000040101010229c1468d":             PauseLog.encode(nil, new(int64(1))),
		"616472010000000a010107020406080a0c0e49b277b9": rateLog.encode(nil, q.numbers()...),
		"61646c01000000050101020c0e6428519d":           longRateLog.encode(nil, q.known.numbers()...),
		"616473010000000a0301010203016305016529938863": startLog.encode(fields.Map{consumerTag: "c", entryTag: "e"}, new(int64(1))),
	} {
		if got := hex.EncodeToString(record); got != want {
			t.Errorf("wrote %s, want %s", got, want)
		}
	}
}

// reserveStep is one call of Reserve, after a wait.
type reserveStep struct {
	wait, ago, span     time.Duration
	client              int
	group               string
	restart, dropsStale bool
}

// Clients come and go, and wait between calls for longer than they follow the log or read back in it.
func TestReservationsAgreeWithOneCalendar(t *testing.T) {
	steps := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) reserveStep {
		oneOf := func(label string, choices ...time.Duration) time.Duration {
			return rapid.SampledFrom(choices).Draw(t, label)
		}
		return reserveStep{
			wait:   oneOf("wait", 0, time.Second, 50*time.Second, 3*time.Minute, time.Hour),
			ago:    oneOf("ago", 0, time.Second, time.Minute),
			span:   oneOf("span", time.Microsecond, time.Second, 55*time.Second, 10*time.Minute, 24*time.Hour),
			client: rapid.IntRange(0, 2).Draw(t, "client"), group: rapid.SampledFrom([]string{"a", "b"}).Draw(t, "group"),
			restart: rapid.Bool().Draw(t, "restart"), dropsStale: rapid.Bool().Draw(t, "drops stale"),
		}
	}), 20, 40)
	rapid.Check(t, func(rt *rapid.T) {
		var err error
		drawn := steps.Draw(rt, "steps")
		if bubble.Test(t, func(t *testing.T) { err = runReservations(t.Context(), drawn) }); err != nil {
			rt.Fatal(err)
		}
	})
}

func runReservations(ctx context.Context, steps []reserveStep) error {
	logs := newMemoryLogs()
	clients, ends := make([]*Rates, 3), map[string]time.Time{}
	for i := range clients {
		clients[i] = NewRates(logs, logs.logger())
		defer func() { clients[i].Close() }()
	}
	for i, step := range steps {
		if time.Sleep(step.wait); step.restart {
			clients[step.client].Close()
			clients[step.client] = NewRates(logs, logs.logger())
		}
		now := time.Now()
		r := driver.Reservation{From: now.Add(-step.ago), Latest: now.Add(2 * time.Second), Span: step.span}
		if step.dropsStale {
			r.StaleAfter = now.Add(r.Span + 10*time.Second)
		}
		want := r.From
		if end := ends[step.group]; end.After(want) && (r.StaleAfter.IsZero() || !end.After(r.StaleAfter)) {
			want = end
		}
		if !want.After(r.Latest) {
			ends[step.group] = want.Add(r.Span)
		}
		if start, err := clients[step.client].Reserve(ctx, step.group, r); err != nil || !start.Equal(want) {
			return errors.Join(fmt.Errorf("step %d starts at %v, want %v", i, start, want), err)
		}
	}
	return nil
}

func TestConsumersShareChecksAndAnIdleClientMakesNone(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		logs := newMemoryLogs()
		p := NewPauses(logs, logs.logger())
		defer p.Close()
		var asking sync.WaitGroup
		for topic := range 500 {
			asking.Go(func() {
				time.Sleep(time.Duration(topic) * time.Millisecond)
				for range 20 {
					if _, _, err := p.Get(t.Context(), fmt.Sprint(topic), time.Now().Add(-400*time.Millisecond)); err != nil {
						t.Error(err)
					}
					time.Sleep(500 * time.Millisecond)
				}
			})
		}
		asking.Wait()
		time.Sleep(time.Hour)
		if logs.catchUps > 27 {
			t.Errorf("there were %d checks in ten busy seconds and an idle hour", logs.catchUps)
		}
	})
}

func TestPausesThroughFaults(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		logs, ctx := newMemoryLogs(), t.Context()
		p := NewPauses(logs, logs.logger())
		defer p.Close()
		want := func(group string, state PauseState, kind error) {
			t.Helper()
			if got, _, err := p.Get(ctx, group, time.Now()); got != state || !errors.Is(err, kind) {
				t.Fatalf("%s has the state %v, %v; want %v, %v", group, got, err, state, kind)
			}
		}
		want("a", NoRecord, nil)
		must(t, p.Set(ctx, "a", true))
		if state, _, err := p.Get(ctx, "a", time.Time{}); state != Paused {
			t.Fatalf("the client that paused has the state %v, %v", state, err)
		}

		must(t, logs.AppendControl(ctx, PauseLog, "a", []byte("foreign")))
		must(t, logs.AppendControl(ctx, PauseLog, "a", PauseLog.encode(nil)))
		must(t, logs.AppendControl(ctx, PauseLog, "b", PauseLog.encode(fields.Map{99: ""}, new(int64(0)))))
		want("a", Paused, nil)
		logs.wantLogged(t, "damaged or foreign")
		want("b", NoRecord, envelope.ErrNewer)
		must(t, p.Set(ctx, "b", false))
		want("b", Resumed, nil)

		outage := errors.New("outage")
		logs.locked(func() { logs.outage = outage })
		want("a", NoRecord, outage)
		logs.locked(func() { logs.outage = nil })
		want("a", Paused, nil)
		logs.lose()
		want("a", NoRecord, nil)
	})
}

func TestStartEntriesLastAnHourAndAreNotFollowedForEver(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		logs, ctx := newMemoryLogs(), t.Context()
		s := NewStarts(logs, logs.logger())
		defer s.Close()
		want := func(count int) {
			t.Helper()
			if entries, err := s.Load(ctx, "g"); len(entries) != count || err != nil {
				t.Fatalf("loaded %q, %v; want %d entries", entries, err, count)
			}
		}
		must(t, s.Save(ctx, "g", "a", []byte("entry")))
		want(1)
		time.Sleep(time.Hour)
		if synctest.Wait(); logs.followers > 0 {
			t.Error("an idle client still follows the log")
		}
		for range 9 {
			want(1)
			time.Sleep(time.Minute)
		}
		time.Sleep(90 * time.Second)
		want(0)

		must(t, s.Save(ctx, "g", "a", []byte("entry")))
		want(1)
		logs.lose()
		want(0)
		logs.wantLogged(t, "deleted or truncated")
	})
}
