package envelope

import (
	"encoding/hex"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/payload"
	_ "github.com/anydelay/anydelay/internal/testkit/seeded"
)

// Marks with these IDs wait in brokers for up to ten years.
func TestRemovalIDsStayTheSame(t *testing.T) {
	removal := sample.Removal()
	require.Equal(t, "01a3185c5002870887b9c4a36152af38", hex.EncodeToString(removal.ID[:]))
	require.True(t, removal.ID.Named())
	require.Equal(t, sample.At, removal.ID.Due())
}

func TestEachCopyAndAttemptHasItsOwnRemoval(t *testing.T) {
	for field, change := range map[string]func(*Record){
		"ID":       func(r *Record) { r.ID[9]++ },
		"clock":    func(r *Record) { r.Stamp.Clock++ },
		"origin":   func(r *Record) { r.Stamp.Origin++ },
		"group":    func(r *Record) { r.Group = "" },
		"time":     func(r *Record) { r.At = r.At.Add(time.Millisecond) },
		"failures": func(r *Record) { r.Failures++ },
	} {
		other := sample
		change(&other)
		require.NotEqual(t, sample.Removal().ID, other.Removal().ID, field)
	}
	checked := sample.CheckedAt(time.UnixMilli(0x01a3185c6000))
	require.Equal(t, sample.Removal(), checked.Removal(), "a check on the way changed it")
}

func TestAnImportedItemIsExportedAsItCame(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		item := driver.Item{Stamp: Stamp{Clock: rapid.Int64Min(1).Draw(t, "clock"), Origin: rapid.Uint32().Draw(t, "origin")}}
		item.ID, item.At = sample.ID, sample.ID.Due()
		item.Payload = payload.Content{Body: []byte("body")}.WithTimer(rapid.SampledFrom([]string{"", "timer"}).Draw(t, "timer")).Encode()
		state := rapid.SampledFrom([]string{"waiting", "retry", "dead"}).Draw(t, "state")
		if state != "waiting" {
			item.Group, item.At = "g", item.At.Add(time.Duration(rapid.Int32Min(0).Draw(t, "later"))*time.Millisecond)
			item.Failures, item.Error = rapid.IntRange(0, 100).Draw(t, "failures"), rapid.SampledFrom([]string{"", "no", "\xff\x01"}).Draw(t, "error")
		}
		if state == "dead" {
			item.FailedAt = item.At
		} else if state == "retry" && rapid.Bool().Draw(t, "note") {
			item.Note = []byte{0xff, 0}
		}

		withTimer := item
		withTimer.Timer = payload.TimerOf(item.Payload)
		stored, err := Decode(Imported("orders", item.Group, time.Now(), withTimer).Encode())
		require.NoError(t, err)
		if stored.FindTimer(); state == "dead" {
			require.Equal(t, item, stored.DeadItem(item.Group))
		} else {
			require.Equal(t, item, stored.Item(item.Group))
		}
	})
}

func TestARedrivenTimerIsExportedAboveTheReplacementThatItOutlived(t *testing.T) {
	letter, redrive := sample, Stamp{Clock: sample.Stamp.Clock + 1000}
	letter.Timer = payload.TimerID("timer")
	require.Equal(t, redrive, letter.Redrive(redrive).Item("g").Stamp)
}
