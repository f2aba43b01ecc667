package marks

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/anydelay/anydelay/internal/logengine/envelope"
)

func TestARemovalWithdrawsOneRecordUntilKeepAfterItsTime(t *testing.T) {
	spans := rapid.SampledFrom([]time.Duration{0, time.Second, 30 * time.Second, time.Hour, 3 * day, 13 * day, 9 * year})
	rapid.Check(t, func(t *rapid.T) {
		log := newLog()
		mover := &process{log: log, origin: 1, skew: skews.Draw(t, "skew")}
		delay := spans.Draw(t, "delay")
		removed := (&process{log: log, origin: 2}).store(newID(log.now().Add(delay), 1))
		if rapid.Bool().Draw(t, "retry") {
			log.pass(delay)
			delay = spans.Draw(t, "backoff")
			removed.Group, removed.Failures, removed.Since, removed.At = "g", 1, removed.At, removed.At.Add(delay)
		}
		otherGroup, movedBack := removed, removed
		otherGroup.Group = "other"
		movedBack.Stamp.Origin++

		log.pass(min(spans.Draw(t, "before the move"), delay+day))
		require.NoError(t, mover.cancel(removed.Removal().ID))
		reader := newConsumer(log, 0)
		for _, at := range []time.Time{log.now(), removed.At, removed.At.Add(keep - time.Minute)} {
			log.pass(max(upperTierInterval+time.Second, at.Sub(log.now())))
			if rapid.Bool().Draw(t, "restart") {
				reader = newConsumer(log, 0)
			}
			withdrawn, _, err := reader.WithdrawnRecords(t.Context(), []*envelope.Record{&otherGroup, &removed, &movedBack}, 0)
			require.NoError(t, err)
			require.Equal(t, []bool{false, true, false}, withdrawn)
		}
	})
}

func TestAListingReadsEachTierOnceInWhateverOrderItMeetsDueTimes(t *testing.T) {
	log := newLog()
	p := &process{log: log, origin: 1}
	var records []envelope.Record
	for delay := 9 * year; delay > time.Minute; delay /= 2 {
		records = append(records, p.store(newID(log.now().Add(delay), len(records))))
		must(t, p.cancel(records[len(records)-1].ID))
	}
	reader := newConsumer(log, 0)
	for _, r := range records {
		withdrawn, _, err := reader.WithdrawnRecords(t.Context(), []*envelope.Record{&r}, time.Second)
		must(t, err)
		require.True(t, withdrawn[0])
	}
	require.Equal(t, [Tiers]int{1, 1, 1, 1, 0}, log.reads)
}
