package control

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/anydelay/anydelay/internal/testkit/bubble"
)

// withTwoClients runs a test in fake time.
func withTwoClients(t *testing.T, test func(t *testing.T, logs *memoryLogs, a, b *Pauses)) {
	bubble.Test(t, func(t *testing.T) {
		logs := newMemoryLogs()
		a, b := NewPauses(logs, logs.logger()), NewPauses(logs, logs.logger())
		defer a.Close()
		defer b.Close()
		test(t, logs, a, b)
	})
}

func TestALatePurgeLowersNoCutoffEvenAfterCompaction(t *testing.T) {
	withTwoClients(t, func(t *testing.T, logs *memoryLogs, a, b *Pauses) {
		latest := time.Now().Add(time.Minute)
		must(t, a.SetCutoff(t.Context(), "orders", latest))
		must(t, b.SetCutoff(t.Context(), "orders", time.Now()))
		logs.locked(func() { logs.records[PauseLog] = logs.records[PauseLog][len(logs.records[PauseLog])-1:] })

		later := NewPauses(logs, logs.logger())
		defer later.Close()
		for topic, want := range map[string]time.Time{"orders": latest, "other": time.Unix(0, 0)} {
			got, err := later.Cutoff(t.Context(), topic, time.Now())
			must(t, err)
			require.WithinDuration(t, want, got, 0, topic)
		}
	})
}

func TestAPauseIsTimedFromItsFirstCall(t *testing.T) {
	withTwoClients(t, func(t *testing.T, _ *memoryLogs, a, b *Pauses) {
		pausedSince := func() time.Time {
			since, err := b.PausedSince(t.Context(), "g", time.Now())
			must(t, err)
			return since
		}
		began := time.Now()
		for range 2 {
			must(t, a.Set(t.Context(), "g", true))
			time.Sleep(time.Hour)
		}
		require.WithinDuration(t, began, pausedSince(), time.Second)
		must(t, a.Set(t.Context(), "g", false))
		require.Zero(t, pausedSince())
		must(t, a.Set(t.Context(), "g", true))
		require.WithinDuration(t, time.Now(), pausedSince(), time.Second)
	})
}

func TestClientsThatRaceToNameANamespaceAgree(t *testing.T) {
	withTwoClients(t, func(t *testing.T, _ *memoryLogs, a, b *Pauses) {
		first, err := a.Identity(t.Context())
		must(t, err)
		must(t, b.write(t.Context(), identityKey, identityKind, first+1))
		second, err := b.Identity(t.Context())
		must(t, err)
		require.Equal(t, first, second)
		require.NotZero(t, first)
	})
}
