package envelope

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/payload"
)

func newVersion() Record {
	return New("t", []driver.Record{{ID: driver.ID{5: 1}, Payload: payload.Content{}.WithTimer("a").Encode(), Timer: payload.TimerID("a")}})[0]
}

func TestARetryKeepsItsErrorAndNoteAndADeadLetterOnlyItsError(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		r, redriven := newVersion(), Stamp{}
		if rapid.Bool().Draw(t, "redriven") {
			redriven.Clock = NewStamp().Clock
			r = r.Bury("g", driver.Outcome{At: r.At, Error: "dead"}).Redrive(redriven)
			require.Empty(t, r.Claim(time.Time{}, nil).Error)
		}
		for range 2 {
			outcome := driver.Outcome{Claim: &driver.Claim{}, At: r.At, Error: rapid.String().Draw(t, "error"), Note: string(rapid.SliceOf(rapid.Byte()).Draw(t, "note"))}
			r = *DecodeTimer(r.Retry("g", outcome).Encode())
			claim := r.Claim(time.Time{}, nil)
			require.Equal(t, outcome.Error, claim.Error)
			require.Equal(t, outcome.Note, string(claim.Note))
			require.Equal(t, redriven, r.Version().Redriven)
		}
		require.Equal(t, "last", r.Bury("g", driver.Outcome{Error: "last"}).DeadLetter().Error)
	})
}

func TestATimerThatTheFirstReleaseRedrivesOutlivesEarlierReplacements(t *testing.T) {
	r := newVersion()
	r.At, r.FailedAt = r.At.Add(time.Hour), time.Time{}
	retry := r.Retry("g", driver.Outcome{Claim: &driver.Claim{}, At: r.At.Add(time.Hour)})
	require.Equal(t, r.At.UnixNano(), r.Version().Redriven.Clock)
	require.Equal(t, r.At.UnixNano(), retry.Version().Redriven.Clock)
}

func TestACheckIsUnwrappedAsItWasAndIsNoTimerItself(t *testing.T) {
	for _, check := range []Check{{Record: newVersion()}, {Record: newVersion(), GroupID: "t:g:1", Letters: true}} {
		stored := check.Wrap("checks", time.Now()).Encode()
		require.Nil(t, DecodeTimer(stored))
		wrapper, err := Decode(stored)
		require.NoError(t, err)
		unwrapped, err := wrapper.Unwrap()
		require.NoError(t, err)
		require.Equal(t, check, unwrapped)
		for size := range wrapper.Payload[:len(wrapper.Payload)-len(check.Record.Payload)] {
			_, err := (&Record{Payload: wrapper.Payload[:size]}).Unwrap()
			require.ErrorIs(t, err, ErrDamaged)
			require.Nil(t, DecodeTimer(stored[:size]))
		}
	}
}

func TestASnoozeOutranksTheLastThoughItsClockIsBehind(t *testing.T) {
	r, snooze := newVersion(), driver.Outcome{Claim: &driver.Claim{}, Note: "note"}
	_, snoozed := r.Snooze()
	require.False(t, snoozed)
	r.Group, r.Error = "g", details{note: "note", snoozed: Stamp{Clock: time.Now().Add(time.Hour).UnixNano(), Origin: 7}}.text()
	last, _ := r.Snooze()
	next, _ := DecodeTimer(r.Retry("g", snooze).Encode()).Snooze()
	require.Equal(t, last.ID, next.ID)
	require.Positive(t, next.Stamp.Compare(last.Stamp))

	// Another group's snoozes, those of the version published again, and those after a redrive, are apart.
	again := r
	again.Stamp = NewStamp()
	for _, other := range []Record{r.Retry("h", snooze), again.Retry("g", snooze), r.Bury("g", driver.Outcome{}).Redrive(NewStamp()).Retry("g", snooze)} {
		apart, snoozed := other.Snooze()
		require.True(t, snoozed)
		require.NotEqual(t, last.ID, apart.ID)
	}
}
