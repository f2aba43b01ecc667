package delay_test

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/limits"
)

func (r *fixture) inspect() delay.Report {
	r.Helper()
	report, err := r.Inspect(r.Context(), topic)
	r.must(err)
	return report
}

func (r *fixture) inspectScripted(lister *scriptedLister) delay.Report {
	r.Helper()
	client := lister.client()
	defer client.Close()
	report, err := client.Inspect(r.Context(), topic)
	r.must(err)
	return report
}

func TestABucketHasItsEndAndNotItsStart(t *testing.T) {
	inFakeTime(t, func(r *fixture) {
		empty, longest := r.inspect(), time.Now().Add(limits.Delay)
		assert.Equal(r, delay.Report{Histogram: empty.Histogram}, empty)
		assert.Equal(r, time.Minute, time.Until(empty.Histogram[0].To))

		from := time.Now()
		for _, b := range empty.Histogram {
			require.True(r, b.From.Equal(from) && b.To.After(from), "%v follows %v", b, from)
			last := b.To
			if last.After(longest) {
				last = longest
			}
			r.publish(delay.At(b.From.Add(time.Millisecond), nil), delay.At(last, nil))
			from = b.To
		}
		require.False(r, from.Before(longest), "the last bucket ends before the longest delay")

		report := r.inspect()
		for _, b := range report.Histogram {
			assert.EqualValues(r, 2, b.Count, "up to %s", time.Until(b.To))
		}
		assert.EqualValues(r, 2*len(report.Histogram), report.Waiting)
		assert.Equal(r, time.Millisecond, time.Until(report.NextDue))
	})
}

func TestWhatAnotherClockListsFallsInTheOuterBuckets(t *testing.T) {
	inFakeTime(t, func(r *fixture) {
		past, distant := stored(delay.After(-time.Second, nil)), stored(delay.After(2*limits.Delay, nil))
		buckets := r.inspectScripted(&scriptedLister{pending: []driver.Pending{distant, past}}).Histogram
		assert.EqualValues(r, 1, buckets[0].Count)
		assert.EqualValues(r, 1, buckets[len(buckets)-1].Count)
	})
}

func TestInspectCountsEachStateOnce(t *testing.T) {
	inFakeTime(t, func(r *fixture) {
		r.publish(delay.After(0, []byte("retrying")), delay.After(0, []byte("dead")), delay.After(time.Hour, nil))
		assert.EqualValues(r, 2, r.inspect().Kept)

		r.must(r.CreateGroup(r.Context(), topic, "default"))
		r.must(r.CreateGroup(r.Context(), topic, "absent"))
		r.must(r.Pause(r.Context(), topic, "absent"))
		r.watch(func(d delay.Delivery) error {
			return map[string]error{
				"dead": delay.Permanent(errors.New("closed")), "retrying": delay.RetryAfter(time.Minute, errors.New("busy")),
			}[string(d.Body)]
		})
		r.publish(delay.After(time.Second, nil), delay.After(2*time.Second, nil))
		r.advance(10 * time.Second)

		report := r.inspect()
		assert.Equal(r, []delay.GroupReport{
			{Name: "absent", Due: 2, Late: 9 * time.Second, Paused: true},
			{Name: "default", Retrying: 1, LastError: "busy", Dead: 1, Consumers: 1},
		}, report.Groups)
		assert.Zero(r, report.Kept)
		assert.EqualValues(r, 1, report.Waiting)
		assert.Equal(r, time.Hour, report.NextDue.Sub(r.began), "the retry is sooner, but is not waiting")
	})
}

func TestLastErrorIsOfTheRetryThatHasFailedMost(t *testing.T) {
	inFakeTime(t, func(r *fixture) {
		retry := func(group string, failures int, text string) driver.Pending {
			return driver.Pending{At: time.Now().Add(time.Hour), Group: group, Failures: failures, Error: text}
		}
		report := r.inspectScripted(&scriptedLister{
			state: driver.TopicState{Groups: []driver.GroupState{{Name: "mail"}, {Name: "bank"}, {Name: "audit"}}},
			pending: []driver.Pending{
				retry("bank", 2, "second"), retry("bank", 5, "most"), retry("bank", 3, "third"),
				retry("bank", 9, ""), // as the first release leaves one
				retry("mail", 1, "its own"), retry("audit", 0, ""), retry("deleted", 7, "of no group"),
			},
		})
		assert.Equal(r, []delay.GroupReport{
			{Name: "audit", Retrying: 1}, {Name: "bank", Retrying: 4, LastError: "most"}, {Name: "mail", Retrying: 1, LastError: "its own"},
		}, report.Groups)
		assert.Zero(r, report.Waiting)
	})
}

func TestWithNoRetryLastErrorIsOfTheNewestDeadLetter(t *testing.T) {
	inFakeTime(t, func(r *fixture) {
		r.watch(func(d delay.Delivery) error { return delay.Permanent(errors.New(string(d.Body))) })
		// The one that fails last has neither the first nor the last ID.
		r.publish(delay.After(time.Second, []byte("first")), delay.After(3*time.Second, []byte("second")))
		r.advance(time.Minute)
		r.publish(delay.At(r.began.Add(2*time.Second), []byte("newest")))
		r.advance(time.Second)
		assert.Equal(r, []delay.GroupReport{{Name: "default", LastError: "newest", Dead: 3, Consumers: 1}}, r.inspect().Groups)
	})
}

func TestWhatTheBrokerCannotTellStaysUnknown(t *testing.T) {
	inFakeTime(t, func(r *fixture) {
		pending := []driver.Pending{stored(delay.After(time.Hour, nil))}
		report := r.inspectScripted(&scriptedLister{pending: pending, state: driver.TopicState{
			Unlisted: -1, Kept: -1, Groups: []driver.GroupState{{Name: "bank", Due: -1, Late: -1, Dead: -1, Consumers: -1}},
		}})
		assert.EqualValues(r, -1, report.Waiting)
		assert.EqualValues(r, -1, report.Kept)
		assert.Equal(r, []delay.GroupReport{{Name: "bank", Due: -1, Late: -1, Dead: -1, Consumers: -1}}, report.Groups)

		assert.EqualValues(r, 8, r.inspectScripted(&scriptedLister{pending: pending, state: driver.TopicState{Unlisted: 7}}).Waiting)
	})
}

func TestAnInterruptedInspectCountsAfresh(t *testing.T) {
	inFakeTime(t, func(r *fixture) {
		lister := &scriptedLister{failures: []int{2}}
		for _, msg := range messages(3, time.Minute/2, 1) {
			lister.pending = append(lister.pending, stored(msg))
		}
		report := r.inspectScripted(lister)
		assert.EqualValues(r, 3, report.Waiting)
		assert.EqualValues(r, 3, report.Histogram[0].Count)
	})
}
