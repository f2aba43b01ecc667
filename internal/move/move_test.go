package move_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/anydelay/anydelay/backends/memory"
	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/cron"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/move"
)

func TestURLIsSplitOnlyBeforeAKnownScheme(t *testing.T) {
	for url, want := range map[string][]string{
		"kafka://new:9092 from redis://old:6379":       {"kafka://new:9092", "redis://old:6379"},
		"sqlite:a.db  FROM\tSQLite:b.db":               {"sqlite:a.db", "SQLite:b.db"},
		"sqlite:notes from home.db":                    {"sqlite:notes from home.db"},
		"sqlite:a from b.db from redis://:x from y:@h": {"sqlite:a from b.db", "redis://:x from y:@h"},
	} {
		assert.Equal(t, want, move.Split(url))
	}
	_, err := delay.Open(t.Context(), "memory: from memory: from memory:")
	require.ErrorIs(t, err, delay.ErrInvalid)
	_, err = delay.Open(t.Context(), "memory: from memory://user:secret@host")
	require.ErrorContains(t, err, "the old broker")
	assert.NotContains(t, err.Error(), "secret")
}

func TestPairNeedsTwoBrokersThatCanMove(t *testing.T) {
	one := memory.New()
	_, err := move.NewPair(t.Context(), one, one, quiet)
	require.ErrorIs(t, err, driver.ErrInvalid)
	_, err = move.NewPair(t.Context(), one, struct{ driver.Backend }{memory.New()}, quiet)
	require.ErrorIs(t, err, errors.ErrUnsupported)
}

func TestRecurringJobRunsOnceWhileItsReplicasPublishToDifferentBrokers(t *testing.T) {
	inWorld(t, 1, 100*time.Millisecond, func(w *world) {
		ctx, stop := context.WithTimeout(w.Context(), time.Minute)
		defer stop()
		var mu sync.Mutex
		runs := map[int64]int{}
		var replicas sync.WaitGroup
		for _, p := range []*move.Pair{w.pair(w.a, w.b), w.pair(w.b, w.a)} {
			replicas.Go(func() {
				assert.NoError(w, cron.Serve(ctx, w.client(p), cron.Job{Name: "job", Spec: "* * * * * *"}, func(_ context.Context, run cron.Run) error {
					mu.Lock()
					defer mu.Unlock()
					runs[run.Due.Unix()]++
					return nil
				}))
			})
		}
		replicas.Wait()
		assert.GreaterOrEqual(w, len(runs), 55)
		for due, count := range runs {
			assert.Equal(w, 1, count, "the occurrence %d", due)
		}
	})
}

func TestBacklogOnOneBrokerDoesNotStarveTheOtherAndOneRateCoversBoth(t *testing.T) {
	inWorld(t, 1, 0, func(w *world) {
		for i, b := range []*link{w.a, w.b} {
			for range 200 {
				require.NoError(w, w.client(b).Publish(w.Context(), topic, delay.After(0, []byte{byte(i)})))
			}
		}
		ctx, stop := context.WithTimeout(w.Context(), time.Minute)
		defer stop()
		var counts [2]atomic.Int64
		require.NoError(w, w.client(w.pair(w.b, w.a)).Consume(ctx, topic, func(_ context.Context, d delay.Delivery) error {
			counts[d.Body[0]].Add(1)
			return nil
		}, delay.Rate(1, time.Second)))
		assert.InDelta(w, 60, counts[0].Load()+counts[1].Load(), 1)
		assert.InDelta(w, 30, counts[0].Load(), 15)
	})
}

func TestResumeIsNotUndoneByAClientThatCopiesThePause(t *testing.T) {
	for seed := range uint64(200) {
		inWorld(t, seed, 100*time.Millisecond, func(w *world) {
			admin := w.client(w.pair(w.b, w.a))
			require.NoError(w, errors.Join(admin.CreateGroup(w.Context(), topic, "g"), admin.Pause(w.Context(), topic, "g")))
			var joining sync.WaitGroup
			joining.Go(func() {
				time.Sleep(w.upTo(100 * time.Millisecond))
				assert.NoError(w, w.client(w.pair(w.a, w.b)).Publish(w.Context(), topic, delay.After(time.Hour, nil)))
			})
			require.NoError(w, admin.Resume(w.Context(), topic, "g"))
			joining.Wait()
			report, err := admin.Inspect(w.Context(), topic)
			require.NoError(w, err)
			assert.False(w, report.Groups[0].Paused, "seed %d", seed)
		})
	}
}

func TestPurgeCatchesWhatTheMoverHasRead(t *testing.T) {
	for seed := range uint64(50) {
		inWorld(t, seed, time.Second, func(w *world) {
			client, spared := w.client(w.pair(w.b, w.a)), delay.After(time.Hour, nil)
			require.NoError(w, w.client(w.a).Publish(w.Context(), topic, delay.After(time.Hour, nil)))
			var purging sync.WaitGroup
			purging.Go(func() {
				time.Sleep(w.upTo(2 * time.Second))
				assert.NoError(w, errors.Join(client.Purge(w.Context(), topic), client.Publish(w.Context(), topic, spared)))
			})
			_, err := w.pair(w.b, w.a).Move(w.Context(), move.Options{})
			require.NoError(w, err)
			purging.Wait()
			var left []delay.ID
			for p, err := range client.Waiting(w.Context(), topic, delay.Filter{}) {
				require.NoError(w, err)
				left = append(left, p.ID)
			}
			assert.Equal(w, []delay.ID{spared.ID}, left, "seed %d", seed)
		})
	}
}

func TestMoveWaitsForARunningHandlerAndSaysWhatIsLeft(t *testing.T) {
	inWorld(t, 1, 0, func(w *world) {
		old := w.client(w.a)
		require.NoError(w, old.Publish(w.Context(), topic, delay.After(0, nil), delay.After(time.Hour, nil)))
		require.NoError(w, old.Publish(w.Context(), "other", delay.After(time.Hour, nil)))
		ctx, stop := context.WithCancel(w.Context())
		var consuming sync.WaitGroup
		consuming.Go(func() {
			assert.NoError(w, w.client(w.pair(w.b, w.a)).Consume(ctx, topic, func(context.Context, delay.Delivery) error {
				time.Sleep(3 * time.Minute)
				return delay.RetryAfter(time.Hour, nil)
			}))
		})
		time.Sleep(time.Second)

		result, err := w.pair(w.b, w.a).Move(w.Context(), move.Options{Topics: []string{topic}})
		require.ErrorIs(w, err, move.ErrUnfinished)
		assert.Equal(w, move.Result{Moved: map[string]move.Counts{topic: {Waiting: 1}}, Left: map[string]int64{topic: 1}}, result)

		result, err = w.pair(w.b, w.a).Move(w.Context(), move.Options{})
		require.NoError(w, err)
		assert.Equal(w, move.Result{
			Moved: map[string]move.Counts{topic: {Retrying: 1}, "other": {Waiting: 1}}, Left: map[string]int64{topic: 0, "other": 0},
		}, result)
		stop()
		consuming.Wait()
	})
}

func TestChangeThatIsTooSlowIsMadeAgain(t *testing.T) {
	inWorld(t, 1, 0, func(w *world) {
		// The program stalls between its two writes, for long enough that the mover raises the old version above the new.
		stalling := &stallingLink{link: w.a, stall: 30 * time.Second}
		p, err := move.NewPair(w.Context(), w.b, stalling, quiet)
		require.NoError(w, err)
		last := delay.Timer("chat", time.Now().Add(time.Hour), nil)
		require.NoError(w, w.client(w.a).Publish(w.Context(), topic, delay.Timer("chat", time.Now().Add(time.Hour), nil)))
		var publishing sync.WaitGroup
		publishing.Go(func() {
			ctx, cancel := context.WithTimeout(w.Context(), time.Minute)
			defer cancel()
			assert.NoError(w, w.client(p).Publish(ctx, topic, last))
		})
		time.Sleep(5 * time.Second)
		result, err := w.pair(w.b, w.a).Move(w.Context(), move.Options{})
		require.NoError(w, err)
		require.EqualValues(w, 1, result.Moved[topic].Total())
		publishing.Wait()

		report, err := w.client(w.b).Inspect(w.Context(), topic)
		require.NoError(w, err)
		assert.EqualValues(w, 1, report.Waiting)
		found, err := w.client(w.b).Lookup(w.Context(), topic, delay.TimerID("chat"))
		require.NoError(w, err)
		assert.Equal(w, last.ID, found.ID)
	})
}

// stallingLink holds up its first change.
type stallingLink struct {
	*link
	stall time.Duration
}

func (l *stallingLink) Apply(ctx context.Context, topic string, c driver.Change) error {
	time.Sleep(l.stall)
	l.stall = 0
	return l.link.Apply(ctx, topic, c)
}
