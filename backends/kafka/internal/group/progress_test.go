package group

import (
	"errors"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	_ "github.com/anydelay/anydelay/internal/testkit/seeded"
)

func TestProgressAgreesWithASetThroughCommits(t *testing.T) {
	const size = 200
	rapid.Check(t, func(t *rapid.T) {
		var p Progress
		var settled [size + 1]bool
		for range rapid.IntRange(1, 80).Draw(t, "steps") {
			from := rapid.Int64Range(0, size).Draw(t, "from")
			to := min(size, from+rapid.Int64Range(0, 12).Draw(t, "length"))
			p.add(from, to)
			for offset := from; offset < to; offset++ {
				settled[offset] = true
			}
			if rapid.Bool().Draw(t, "restart") {
				commit, _ := p.commit()
				p, _ = ReadProgress(commit)
			}
		}

		start, leaderChange := rapid.Int64Range(0, size).Draw(t, "start"), int64(0)
		for offset := range int64(size) {
			if p.has(offset) != settled[offset] {
				t.Fatalf("%+v is wrong about offset %d", p, offset)
			}
			if offset >= start && !settled[offset] {
				leaderChange++
			}
		}
		if first := slices.Index(settled[:], false); p.Offset != int64(first) || p.Unsettled(start, size) != leaderChange {
			t.Fatalf("%+v should begin at %d, and leave %d from %d", p, first, leaderChange, start)
		}
	})
}

func TestScatteredProgressIsCutToFit(t *testing.T) {
	p := Progress{inUse: true}
	for offset := int64(1); offset < 20_000; offset += 2 {
		p.add(offset, offset+1)
		p.history = p.history.extend([]wire.Record{{Offset: offset}})
	}
	commit, cut := p.commit()
	read, err := ReadProgress(commit)
	if err != nil || len(commit.Metadata) > 4096 || cut < 2000 || read.history.end() != 20_000 || !read.inUse {
		t.Fatalf("%d characters, cut at %d: %v", len(commit.Metadata), cut, err)
	}
	for offset := range int64(20_000) {
		if read.has(offset) != (offset < cut && offset%2 == 1) {
			t.Fatalf("with a cut at %d, offset %d is misread", cut, offset)
		}
	}
}

func TestStoredProgress(t *testing.T) {
	for metadata, want := range map[string][]span{
		"adp1:AQIDgAE": {{11, 13}, {16, 144}},
		"":             nil, "a tool's note": nil, "adp1:AQ": nil, "adp1:AAE": nil, "adp1:!": nil, "adp0:AQI": nil,
	} {
		p, err := ReadProgress(wire.Commit{Offset: 10, Metadata: metadata})
		if err != nil || p.Offset != 10 || !slices.Equal(p.spans, want) {
			t.Errorf("%q reads as %+v, %v; want %v", metadata, p, err, want)
		}
	}
	if _, err := ReadProgress(wire.Commit{Metadata: "adp2:AQI"}); !errors.Is(err, envelope.ErrNewer) {
		t.Errorf("a newer version gives %v", err)
	}
}

func FuzzReadProgress(f *testing.F) {
	f.Add(uint32(10), "adp1:AQIDgAE")
	f.Add(uint32(10), storedAnchors)
	f.Add(uint32(1), "adp1:____________AQE")
	f.Fuzz(func(t *testing.T, offset uint32, metadata string) {
		p, _ := ReadProgress(wire.Commit{Offset: int64(offset), Metadata: metadata})
		at := int64(offset)
		for _, s := range p.spans {
			if s.from <= at || s.to <= s.from {
				t.Fatalf("%+v is out of order", p)
			}
			at = s.to
		}
	})
}
