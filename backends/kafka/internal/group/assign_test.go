package group

import (
	"fmt"
	"maps"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
)

// round has the members join through the real encodings, and checks that no partition changes hands directly.
func round(t *rapid.T, sizes map[string]int, owned map[string][]wire.Partition) (moved int) {
	subscriptions, owners := map[string]subscription{}, map[wire.Partition]string{}
	for member, partitions := range owned {
		encoded, err := subscription{sizes: sizes, owned: partitions, mover: member == "mover"}.encode()
		if err == nil {
			subscriptions[member], err = decodeSubscription(encoded)
		}
		if err != nil {
			t.Fatal(err)
		}
		for _, p := range partitions {
			owners[p] = member
		}
	}
	assigned := assign(subscriptions)
	for member, before := range owned {
		encoded, err := encodeAssignment(assigned[member])
		if err == nil {
			owned[member], err = decodeAssignment(encoded)
		}
		if err != nil {
			t.Fatal(err)
		}
		for _, p := range owned[member] {
			if owner, ok := owners[p]; ok && owner != member {
				t.Fatalf("%v goes to %s while %s has it", p, member, owner)
			}
			owners[p] = member
		}
		moved += len(slices.DeleteFunc(before, func(p wire.Partition) bool { return slices.Contains(owned[member], p) }))
	}
	return moved
}

func TestTwoRoundsCursorOutEveryTopicEvenly(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		sizes := rapid.MapOfN(rapid.StringMatching("[a-e]"), rapid.IntRange(1, 9), 1, 5).Draw(t, "topics")
		owned := map[string][]wire.Partition{}
		for step := range 10 {
			leaves := len(owned) > 1 && rapid.Bool().Draw(t, "leaves")
			if leaves {
				delete(owned, rapid.SampledFrom(slices.Sorted(maps.Keys(owned))).Draw(t, "member"))
			} else {
				owned[fmt.Sprint(rapid.IntRange(0, 9).Draw(t, "name"), "-", step)] = nil
			}
			if moved := round(t, sizes, owned); moved > 0 && leaves {
				t.Fatalf("a member that left cost the others %d partitions", moved)
			}
			if moved := round(t, sizes, owned); moved > 0 {
				t.Fatalf("the second round moves %d more partitions", moved)
			}
			for topic, size := range sizes {
				var counts []int
				total := 0
				for _, partitions := range owned {
					count := len(slices.DeleteFunc(slices.Clone(partitions), func(p wire.Partition) bool { return p.Topic != topic }))
					counts, total = append(counts, count), total+count
				}
				if total != size || slices.Max(counts)-slices.Min(counts) > 1 {
					t.Fatalf("%d partitions of %s are shared as %v", size, topic, counts)
				}
			}
		}
	})
}

func TestAMoverGetsEveryPartitionAndGivesThemBack(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.IntRange(1, 9).Draw(t, "partitions")
		sizes, owned := map[string]int{"ready": size}, map[string][]wire.Partition{}
		for _, name := range rapid.SliceOfN(rapid.StringMatching("[a-z]"), 1, 5).Draw(t, "consumers") {
			owned[name] = nil
		}
		round(t, sizes, owned)
		owned["mover"] = nil
		round(t, sizes, owned)
		if round(t, sizes, owned); len(owned["mover"]) != size {
			t.Fatalf("after two rounds the members have %v", owned)
		}
		delete(owned, "mover")
		if round(t, sizes, owned); len(slices.Concat(slices.Collect(maps.Values(owned))...)) != size {
			t.Fatalf("after the mover has left the members have %v", owned)
		}
	})
}
