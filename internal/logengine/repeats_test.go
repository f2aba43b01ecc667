package logengine

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
)

type fakeDelivery struct {
	record envelope.Record
	state  State
}

func (d *fakeDelivery) Record() *envelope.Record { return &d.record }
func (d *fakeDelivery) State() State             { return d.state }
func (d *fakeDelivery) Redelivered() (_, _ bool) { return false, false }

func TestARepeatIsAcknowledgedOnlyOnceItsAttemptIsFinished(t *testing.T) {
	first := envelope.New("t", make([]driver.Record, 1))[0]
	otherOrigin := first
	otherOrigin.Stamp.Origin++
	failure := driver.Outcome{At: first.At, Failures: 1}
	future := first
	future.At = first.At.Add(time.Hour)
	attempts := []envelope.Record{first, otherOrigin, first.Retry("g", failure), future, future.Bury("g", failure).Redrive(envelope.NewStamp())}

	rapid.Check(t, func(t *rapid.T) {
		var tracker repeats
		var open []*receipt
		index, unended, finished := map[Delivery]int{}, map[Delivery]bool{}, map[int]bool{}
		end := func(i int, done bool) {
			r := open[i]
			open, finished[index[r.Delivery]] = slices.Delete(open, i, i+1), finished[index[r.Delivery]] || done
			for _, d := range tracker.end([]*receipt{r}, done) {
				require.True(t, unended[d], "a delivery ends once")
				require.Equal(t, index[r.Delivery], index[d])
				delete(unended, d)
			}
		}
		anyOpen := func(t *rapid.T) int {
			if len(open) == 0 {
				t.Skip()
			}
			return rapid.IntRange(0, len(open)-1).Draw(t, "claim")
		}
		t.Repeat(map[string]func(*rapid.T){
			"deliver": func(t *rapid.T) {
				n := rapid.IntRange(0, len(attempts)-1).Draw(t, "attempt")
				d := &fakeDelivery{record: attempts[n]}
				held := slices.ContainsFunc(open, func(r *receipt) bool { return index[r.Delivery] == n && r.State() == Held })
				receipts, dropped := tracker.admit([]Delivery{d})
				require.Equal(t, finished[n], len(dropped) == 1)
				require.Equal(t, !finished[n] && !held, len(receipts) == 1)
				if index[d], open = n, append(open, receipts...); len(dropped) == 0 {
					unended[d] = true
				}
			},
			"lose":   func(t *rapid.T) { open[anyOpen(t)].Delivery.(*fakeDelivery).state = Lost },
			"settle": func(t *rapid.T) { end(anyOpen(t), rapid.Bool().Draw(t, "done")) },
		})
		for len(open) > 0 {
			end(0, false)
		}
		require.Empty(t, unended)
	})
}

func TestOnlyTheLatestFinishedAttemptsAreRemembered(t *testing.T) {
	var tracker repeats
	records := envelope.New("t", make([]driver.Record, maxFinishedAttempts+1))
	for _, record := range records {
		receipts, _ := tracker.admit([]Delivery{&fakeDelivery{record: record}})
		tracker.end(receipts, true)
	}
	require.Len(t, tracker.claims, maxFinishedAttempts)
	receipts, finished := tracker.admit([]Delivery{&fakeDelivery{record: records[0]}, &fakeDelivery{record: records[1]}})
	require.Equal(t, records[0], *receipts[0].Record())
	require.Equal(t, records[1], *finished[0].Record())
}
