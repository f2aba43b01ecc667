package cron_test

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/anydelay/anydelay/backends/memory"
	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/cron"
	"github.com/anydelay/anydelay/internal/testkit/bubble"
)

// call is one call of a Repeat function, with its times as on a clock.
type call struct {
	Now, Occurrence string
	Attempt         int
}

// contracts is a client in fake time, which begins at midnight UTC on 1 January 2000.
type contracts struct {
	*testing.T
	*delay.Client
	layout string
	calls  []call
	ids    map[delay.ID]bool
}

func withContracts(t *testing.T, test func(*contracts)) {
	bubble.Test(t, func(t *testing.T) {
		c := &contracts{T: t, Client: delay.New(memory.New(), delay.WithLogger(slog.New(slog.DiscardHandler))), layout: time.TimeOnly, ids: map[delay.ID]bool{}}
		defer c.Close()
		test(c)
	})
}

func (c *contracts) set(spec string, loc *time.Location) delay.Message {
	msg, err := cron.Schedule("rent", spec, loc, nil)
	require.NoError(c, err)
	require.NoError(c, c.Publish(c.Context(), "transfers", msg))
	return msg
}

// runFor consumes for that long, and returns the calls.
func (c *contracts) runFor(d time.Duration, result func(call) error) []call {
	ctx, stop := context.WithTimeout(c.Context(), d)
	defer stop()
	c.calls = nil
	require.NoError(c, c.Consume(ctx, "transfers", cron.Repeat(func(_ context.Context, d delay.Delivery, occurrence time.Time) error {
		c.ids[d.ID] = true
		c.calls = append(c.calls, call{time.Now().UTC().Format(c.layout), occurrence.Format(c.layout), d.Attempt})
		return result(c.calls[len(c.calls)-1])
	}), delay.MaxAttempts(2), delay.Concurrency(1), delay.Backoff(func(int) time.Duration { return 90 * time.Minute })))
	synctest.Wait()
	return c.calls
}

func (c *contracts) deadIDs() (ids []delay.ID) {
	for letter, err := range c.DeadLetters(c.Context(), "transfers", "default") {
		require.NoError(c, err)
		assert.Equal(c, "rent", letter.Timer)
		ids = append(ids, letter.ID)
	}
	return ids
}

func transfer(call) error { return nil }

func TestRepeatKeepsTheOccurrenceThroughRetriesSnoozesAndRedrives(t *testing.T) {
	withContracts(t, func(c *contracts) {
		msg := c.set("@hourly", nil)
		assert.Equal(t, []call{
			{"01:00:00", "01:00:00", 1}, {"02:30:00", "01:00:00", 2}, // dead
			{"02:30:00", "02:00:00", 1}, {"03:10:00", "02:00:00", 1}, // snoozed
			{"03:10:00", "03:00:00", 1}, // dead
			{"04:00:00", "04:00:00", 1},
		}, c.runFor(270*time.Minute, func(got call) error {
			switch {
			case got.Occurrence == "01:00:00":
				return errors.New("the bank is down")
			case got.Now == "02:30:00":
				return delay.Snooze(40 * time.Minute)
			case got.Occurrence == "03:00:00":
				return delay.Permanent(errors.New("no funds"))
			}
			return nil
		}))

		count, err := c.Redrive(c.Context(), "transfers", "default", c.deadIDs()...)
		require.NoError(t, err)
		assert.Equal(t, 2, count)
		assert.ElementsMatch(t, []call{{"04:30:00", "01:00:00", 1}, {"04:30:00", "03:00:00", 1}, {"05:00:00", "05:00:00", 1}}, c.runFor(time.Hour, transfer))
		assert.Equal(t, map[delay.ID]bool{msg.ID: true}, c.ids)
	})
}

func TestScheduleIsReplacedAndCancelledByName(t *testing.T) {
	withContracts(t, func(c *contracts) {
		c.set("@hourly", nil)
		c.runFor(70*time.Minute, func(call) error { return delay.Permanent(errors.New("no funds")) })
		c.set("45 * * * *", nil)
		assert.Len(t, c.deadIDs(), 1)
		assert.Equal(t, []call{{"01:45:00", "01:45:00", 1}}, c.runFor(24*time.Hour, func(call) error {
			return c.Cancel(c.Context(), "transfers", delay.TimerID("rent"))
		}))
		assert.Empty(t, c.deadIDs())
	})
}

func TestMissedOccurrencesRunInOrder(t *testing.T) {
	withContracts(t, func(c *contracts) {
		c.set("@hourly", nil)
		time.Sleep(150 * time.Minute)
		assert.Equal(t, []call{{"02:30:00", "01:00:00", 1}, {"02:30:00", "02:00:00", 1}, {"03:00:00", "03:00:00", 1}}, c.runFor(time.Hour, transfer))
	})
}

func TestScheduleKeepsItsZone(t *testing.T) {
	berlin, err := time.LoadLocation("Europe/Berlin")
	require.NoError(t, err)
	for zone, want := range map[*time.Location][]call{
		berlin:                        {{"Mar 1 05:00 +00", "Mar 1 06:00 +01", 1}, {"Apr 1 04:00 +00", "Apr 1 06:00 +02", 1}},
		time.FixedZone("CET", -10800): {{"Mar 1 09:00 +00", "Mar 1 06:00 -03", 1}, {"Apr 1 09:00 +00", "Apr 1 06:00 -03", 1}},
	} {
		withContracts(t, func(c *contracts) {
			c.layout = "Jan 2 15:04 -07"
			c.set("0 6 1 3,4 *", zone)
			assert.Equal(t, want, c.runFor(200*24*time.Hour, transfer))
		})
	}
}

func TestOccurrenceBeyondTheLongestSnoozeIsNotEarly(t *testing.T) {
	withContracts(t, func(c *contracts) {
		c.layout = time.DateOnly
		c.set("0 0 * 2 TUE#5", nil)
		assert.Equal(t, []call{{"2000-02-29", "2000-02-29", 1}, {"2028-02-29", "2028-02-29", 1}}, c.runFor(30*365*24*time.Hour, transfer))
	})
}

func TestWrongSchedulesNameTheirCause(t *testing.T) {
	withContracts(t, func(*contracts) {
		for want, args := range map[string][2]string{
			"never occurs":      {"rent", "0 0 30 2 *"},
			`cron spec "daily"`: {"rent", "daily"},
			"1 to 256 bytes":    {"", "@daily"},
			"of UTF-8":          {strings.Repeat("x", 257), "@daily"},
			"10 years ahead":    {"rent", "0 0 * 2 MON#5"},
		} {
			_, err := cron.Schedule(args[0], args[1], nil, nil)
			require.ErrorIs(t, err, delay.ErrInvalid)
			assert.ErrorContains(t, err, want)
		}
	})
	assert.True(t, delay.IsPermanent(cron.Repeat(func(context.Context, delay.Delivery, time.Time) error { return nil })(t.Context(), delay.Delivery{})))
}

// A broker has no occurrence on record for a schedule that was redriven whole.
func TestOccurrenceFollowsFromTheDeliverysTime(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		job := cron.Job{Spec: rapid.SampledFrom([]string{"*/7 * * * *", "0 6 L * *", "@weekly", "* * * * * *"}).Draw(t, "spec")}
		msg, err := cron.Schedule("rent", job.Spec, nil, nil)
		require.NoError(t, err)
		at := msg.ID.Due().Add(time.Duration(rapid.Int64Range(0, int64(900*24*time.Hour)).Draw(t, "later")))
		var got time.Time
		_ = cron.Repeat(func(_ context.Context, _ delay.Delivery, occurrence time.Time) error {
			got = occurrence
			return nil
		})(context.Background(), delay.Delivery{Message: msg, At: at})

		itself, _ := job.Next(got.Add(-time.Second))
		next, _ := job.Next(got)
		assert.True(t, itself.Equal(got) && !got.After(at) && next.After(at), "%s is not the last occurrence up to %s", got, at)
	})
}
