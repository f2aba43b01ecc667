package index

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/topology"
	"github.com/anydelay/anydelay/internal/logengine"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/shared/limits"
)

const names = topology.Names("n")

func TestEntriesOutlastTheirRecords(t *testing.T) {
	for seed := range uint64(20) {
		random, now := rand.New(rand.NewPCG(seed, 0)), time.UnixMilli(1_800_000_000_000)
		topic := []string{"orders", logengine.CheckTopic}[seed%2]
		records, want := make([]envelope.Record, 200), map[int]envelope.Record{}
		for i := range records {
			left := time.Duration(random.Int64N(int64(limits.Delay-checksNeededFor))) >> random.IntN(30)
			records[i] = envelope.Record{
				Topic: topic, At: time.UnixMilli(now.Add(left - time.Second).UnixMilli()), Failures: i,
				Error: strings.Repeat("e", random.IntN(300)), Payload: make([]byte, 1+random.IntN(100<<10)>>random.IntN(12)),
			}
			if records[i].At.After(now) || topic == logengine.CheckTopic {
				want[i] = records[i]
			}
		}

		for _, m := range pack(names, topic+":g:0", records, now) {
			key, got, err := unpack(nil, topic, m.Body, now)
			require.NoError(t, err)
			require.Equal(t, topic+":g:0", key)
			require.Equal(t, topic, m.Headers[topology.LabelHeader])
			require.True(t, len(got) == 1 || len(m.Body) <= 80<<10, "seed %d: an entry has %d bytes", seed, len(m.Body))
			tier := int(m.Key[len(m.Key)-1] - '0')
			for _, r := range got {
				require.Equal(t, want[r.Failures], r, "seed %d", seed)
				delete(want, r.Failures)
				needed := r.At.Sub(now)
				if topic == logengine.CheckTopic {
					needed += 8 * 24 * time.Hour
				}
				require.Greater(t, topology.IndexRetention(tier), needed, "seed %d", seed)
				require.True(t, tier == 0 || topology.IndexRetention(tier-1)-10*time.Minute < needed, "seed %d: %s is in tier %d", seed, needed, tier)
			}
		}
		require.Empty(t, want, "seed %d", seed)
	}
}

func TestADamagedRecordHidesNoOther(t *testing.T) {
	record := envelope.Record{Topic: "t", At: time.UnixMilli(2000), Payload: []byte("payload")}
	entry := pack(names, "t", slices.Repeat([]envelope.Record{record}, 2), time.UnixMilli(1000))[0].Body
	entry[bytes.Index(entry, record.Encode())]++
	_, got, err := unpack(nil, "t", entry, time.UnixMilli(1000))
	require.ErrorIs(t, err, envelope.ErrDamaged)
	require.Equal(t, []envelope.Record{record}, got)
}

func TestASmallBatchIsOneEntryUnlessThatWastesTheDisk(t *testing.T) {
	now := time.UnixMilli(1_800_000_000_000)
	tiersOf := func(soon, late int) (tiers string) {
		records := slices.Concat(
			slices.Repeat([]envelope.Record{{Topic: "t", At: now.Add(time.Minute)}}, soon),
			slices.Repeat([]envelope.Record{{Topic: "t", At: now.Add(limits.Delay)}}, late))
		packed := 0
		for _, m := range pack(names, "t", records, now) {
			_, got, err := unpack(nil, "t", m.Body, now)
			require.NoError(t, err)
			tiers, packed = tiers+m.Key[len(m.Key)-1:], packed+len(got)
		}
		require.Len(t, records, packed)
		return tiers
	}
	require.Equal(t, "6", tiersOf(10, 10))
	require.Equal(t, "06", tiersOf(11, 10))
}
