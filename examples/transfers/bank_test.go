package main

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/cron"
	"github.com/anydelay/anydelay/examples/internal/exampletest"
	"github.com/anydelay/anydelay/internal/testkit/bubble"
)

// Fake time starts at midnight, so the first transfer is an hour away.
var hourlyRent = terms{Payer: "tenant", Payee: "landlord", Cents: 100, Schedule: "@hourly", Times: 3}

// testBank runs in fake time, and gets every due transfer twice.
type testBank struct {
	*bank
	t              *testing.T
	broker         *exampletest.Client
	dispatchFaults chan exampletest.Fault
	handled        *atomic.Int32 // occurrences
}

func withBank(t *testing.T, test func(*testing.T, testBank)) {
	bubble.Test(t, func(t *testing.T) {
		db, err := openDB(":memory:")
		require.NoError(t, err)
		t.Cleanup(func() { db.Close() })
		broker := exampletest.NewClient(t)
		b := testBank{&bank{db: db, timers: broker}, t, broker, make(chan exampletest.Fault, 2), new(atomic.Int32)}
		b.dispatch = func(ctx context.Context, d delay.Delivery) error {
			return exampletest.WithNext(b.dispatchFaults, func() error { return b.book(ctx, d.Body) })
		}
		test(t, b)
	})
}

func (b testBank) consume() {
	handler := cron.Repeat(func(ctx context.Context, d delay.Delivery, occurrence time.Time) error {
		b.handled.Add(1)
		return exampletest.Twice(func() error { return b.onDue(ctx, d, occurrence) })
	})
	exampletest.Go(b.t, func(ctx context.Context) error { return b.broker.Client.Consume(ctx, dueTopic, handler) })
}

// firesWithin lets time pass, and reports whether a schedule has fired meanwhile.
func (b testBank) firesWithin(d time.Duration) bool {
	before := b.handled.Load()
	time.Sleep(d)
	synctest.Wait()
	return b.handled.Load() > before
}

func (b testBank) sweepTwiceAnHour() {
	exampletest.Go(b.t, func(ctx context.Context) error { return b.serveSweep(ctx, b.broker.Client, "15,45 * * * *") })
}

func (b testBank) fund(cents int64) {
	_, err := b.deposit(b.t.Context(), "tenant", "wages", cents)
	require.NoError(b.t, err)
}

func (b testBank) signRent(id int64) {
	_, err := b.sign(b.t.Context(), id, hourlyRent)
	require.NoError(b.t, err)
}

// expectAfter lets time pass, and counts the tenant's notices and the rents that have arrived.
func (b testBank) expectAfter(d time.Duration, notices, rents int) {
	b.t.Helper()
	time.Sleep(d)
	synctest.Wait()
	tenant, err := b.account(b.t.Context(), "tenant")
	require.NoError(b.t, err)
	landlord, err := b.account(b.t.Context(), "landlord")
	require.NoError(b.t, err)
	var deposited int64
	require.NoError(b.t, b.db.QueryRow(`SELECT coalesce(sum(cents), 0) FROM deposits`).Scan(&deposited))
	assert.Len(b.t, tenant.Notices, notices)
	assert.Equal(b.t, int64(rents)*hourlyRent.Cents, landlord.Cents)
	assert.Equal(b.t, deposited, tenant.Cents+landlord.Cents)
}

func TestScheduleRunsAsOftenAsSigned(t *testing.T) {
	withBank(t, func(_ *testing.T, b testBank) {
		b.consume()
		for range 2 { // both calls may be repeated
			b.fund(1000)
			b.signRent(1)
		}
		b.expectAfter(time.Hour-time.Millisecond, 0, 0)
		b.expectAfter(time.Millisecond, 1, 1)
		b.expectAfter(2*time.Hour, 3, 3)
		assert.False(b.t, b.firesWithin(24*time.Hour))
	})
}

func TestDowntimeSkipsNoTransfer(t *testing.T) {
	withBank(t, func(_ *testing.T, b testBank) {
		b.fund(1000)
		b.signRent(1)
		time.Sleep(24 * time.Hour)
		b.consume()
		b.expectAfter(time.Second, 3, 3)
	})
}

func TestSigningAgainSkipsNoOverdueTransfer(t *testing.T) {
	withBank(t, func(_ *testing.T, b testBank) {
		b.fund(1000)
		b.signRent(1)
		time.Sleep(2*time.Hour + 50*time.Minute)
		b.signRent(1) // replaces two occurrences
		b.consume()
		b.sweepTwiceAnHour()
		b.expectAfter(30*time.Minute, 3, 3)
	})
}

// No sweep runs here: the message's own retry has to finish the work.
func TestCrashWhileHandling(t *testing.T) {
	both := func(faults chan exampletest.Fault, fault exampletest.Fault) { // one for each copy
		faults <- fault
		faults <- fault
	}
	for name, prepare := range map[string]func(testBank){
		"before cancelling the schedule": func(b testBank) { both(b.broker.CancelFaults, exampletest.CrashBefore) },
		"after cancelling the schedule":  func(b testBank) { both(b.broker.CancelFaults, exampletest.CrashAfter) },
		"before handing over":            func(b testBank) { both(b.dispatchFaults, exampletest.CrashBefore) },
		"after handing over":             func(b testBank) { both(b.dispatchFaults, exampletest.CrashAfter) },
		"halfway through opening": func(b testBank) {
			time.AfterFunc(time.Hour+time.Second/2, exampletest.BreakUpdates(b.t, b.db, "contracts"))
		},
		"halfway through booking": func(b testBank) {
			time.AfterFunc(time.Hour+time.Second/2, exampletest.BreakUpdates(b.t, b.db, "transfers"))
		},
	} {
		t.Run(name, func(t *testing.T) {
			withBank(t, func(_ *testing.T, b testBank) {
				b.consume()
				b.fund(1000)
				b.signRent(1)
				prepare(b)
				b.expectAfter(time.Hour+time.Minute, 1, 1)
				b.expectAfter(24*time.Hour, 3, 3)
				assert.False(b.t, b.firesWithin(2*time.Hour))
			})
		})
	}
}

func TestSweepSendsFailedTransfersAgain(t *testing.T) {
	withBank(t, func(_ *testing.T, b testBank) {
		b.consume()
		b.sweepTwiceAnHour()
		for id := range int64(5) { // some in every shard
			b.signRent(id + 1)
		}
		b.expectAfter(time.Hour+20*time.Minute, 5, 0)
		b.fund(750)
		b.expectAfter(30*time.Minute, 5, 5)
		b.expectAfter(30*time.Minute, 10, 7)
	})
}

func TestSweepFindsWhatLostItsMessage(t *testing.T) {
	for name, sign := range map[string]func(testBank){
		"crash while signing": func(b testBank) {
			b.broker.PublishFaults <- exampletest.CrashBefore
			_, err := b.sign(b.t.Context(), 1, hourlyRent)
			require.ErrorIs(b.t, err, exampletest.ErrCrash)
		},
		"worker drops it": func(b testBank) {
			for range cap(b.dispatchFaults) {
				b.dispatchFaults <- func(func() error) error { return nil }
			}
			b.signRent(1)
		},
	} {
		t.Run(name, func(t *testing.T) {
			withBank(t, func(_ *testing.T, b testBank) {
				b.consume()
				b.sweepTwiceAnHour()
				b.fund(1000)
				sign(b)
				b.expectAfter(time.Hour+20*time.Minute, 1, 1)
				b.expectAfter(40*time.Minute, 2, 2) // on time again, with no sweep
				b.expectAfter(3*time.Hour, 3, 3)
			})
		})
	}
}

func TestSweepPilesNothingUpInAnOutage(t *testing.T) {
	withBank(t, func(t *testing.T, b testBank) {
		var tries atomic.Int32
		b.dispatch = func(context.Context, delay.Delivery) error {
			tries.Add(1)
			return exampletest.ErrCrash
		}
		b.signRent(4)
		time.Sleep(time.Hour + 10*time.Minute)
		for range 3 {
			require.NoError(t, b.sweep(t.Context(), cron.Run{Due: time.Now(), Shards: 4}))
		}
		require.NoError(t, b.sweep(t.Context(), cron.Run{Due: time.Now(), Shard: 1, Shards: 4}), "another shard")
		require.NoError(t, b.sweep(t.Context(), cron.Run{Due: time.Now().Add(-5 * time.Minute), Shards: 4}), "a stale run")
		assert.EqualValues(t, 3, tries.Load())

		stats, err := b.broker.Stats(t.Context(), dueTopic)
		require.NoError(t, err)
		assert.EqualValues(t, 1, stats.Kept+stats.Scheduled, "the contract's schedule")
	})
}

func TestEndedContractTransfersNothing(t *testing.T) {
	for name, cancelFails := range map[string]bool{"cancelled": false, "crash before cancelling": true} {
		t.Run(name, func(t *testing.T) {
			withBank(t, func(t *testing.T, b testBank) {
				b.consume()
				b.sweepTwiceAnHour()
				b.fund(1000)
				b.signRent(1)
				b.expectAfter(2*time.Hour-time.Millisecond, 1, 1)
				if cancelFails {
					b.broker.CancelFaults <- exampletest.CrashBefore
				}
				_, err := b.end(t.Context(), 1)
				require.NoError(t, err)
				b.signRent(1) // a late repeat of the first call does not start it again
				assert.Equal(t, cancelFails, b.firesWithin(time.Minute))
				assert.False(t, b.firesWithin(3*time.Hour))
				b.expectAfter(0, 1, 1)
			})
		})
	}
}
