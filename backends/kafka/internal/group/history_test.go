package group

import (
	"encoding/base64"
	"encoding/binary"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
)

const storedAnchors = "adp1:AQLz_________z8CBQgIAQ"

func TestStoredAnchors(t *testing.T) {
	want := Progress{Offset: 10, spans: []span{{11, 13}}, history: history{{Offset: 4, Checksum: 7}, {Offset: 12}}}
	got, err := ReadProgress(wire.Commit{Offset: 10, Metadata: storedAnchors})
	if err != nil || !slices.Equal(got.spans, want.spans) || !slices.Equal(got.history, want.history) {
		t.Errorf("read %+v, %v; want %+v", got, err, want)
	}
	if commit, _ := want.commit(); commit.Metadata != storedAnchors {
		t.Errorf("wrote %q", commit.Metadata)
	}
	if sum := (wire.Record{Time: 1714564800000, Value: []byte(strings.Repeat("value", 20))}).Anchor().Checksum; sum != 0x0fbf2f85 {
		t.Errorf("a record's checksum has changed to %#x", sum)
	}
}

// readWithoutAnchors reads a commit as the first release does, to which every pair of steps is a span.
func readWithoutAnchors(t *rapid.T, c wire.Commit) Progress {
	packed, err := base64.RawURLEncoding.DecodeString(strings.TrimPrefix(c.Metadata, "adp1:"))
	if err != nil {
		t.Fatal(err)
	}
	p, at := Progress{Offset: c.Offset}, c.Offset
	edge := func() int64 {
		step, n := binary.Uvarint(packed)
		if n <= 0 || at+int64(step) <= at {
			t.Fatalf("%q has a missing, empty or overflowing step", c.Metadata)
		}
		at, packed = at+int64(step), packed[n:]
		return at
	}
	for len(packed) > 0 {
		p.spans = append(p.spans, span{edge(), edge()})
	}
	return p
}

func TestCommitsPassThroughAReaderThatKnowsNoAnchors(t *testing.T) {
	const size = 200
	rapid.Check(t, func(t *rapid.T) {
		offsets := rapid.SliceOfN(rapid.Int64Range(0, size), 1, 40)
		var p Progress
		for _, offset := range offsets.Draw(t, "settled") {
			p.add(offset, offset+1)
		}
		for _, offset := range slices.Compact(slices.Sorted(slices.Values(offsets.Draw(t, "anchored")))) {
			p.history = append(p.history, wire.Anchor{Offset: offset, Checksum: rapid.Uint32().Draw(t, "checksum")})
		}
		p.inUse, p.redeliveredBelow = rapid.Bool().Draw(t, "in use"), rapid.Int64Range(0, 2*size).Draw(t, "redelivered below")
		commit, _ := p.commit()
		old := readWithoutAnchors(t, commit)
		for _, offset := range offsets.Draw(t, "settled later") {
			old.add(offset, offset+1)
			p.add(offset, offset+1)
		}
		commit, _ = old.commit()
		again, err := ReadProgress(commit)
		if err != nil || again.Offset != p.Offset || !slices.Equal(again.spans, p.spans) || !slices.Equal(again.history, p.history.sample(p.history.end())) {
			t.Fatalf("%+v came back as %+v, %v", p, again, err)
		}
		if again.inUse != p.inUse || max(again.redeliveredBelow, p.Offset) != max(p.redeliveredBelow, p.Offset) {
			t.Fatalf("the use of %+v came back as %+v", p, again)
		}
	})
}

func TestATruncationRepeatsInProportionToWhatItTook(t *testing.T) {
	const size = 1_000_000
	var h history
	for offset := range int64(size) {
		h = h.extend([]wire.Record{{Offset: offset}})
	}
	committed := h.sample(size)
	if len(h) > 2*recentAnchors || committed[0].Offset != 0 {
		t.Fatalf("%d anchors are kept, and %v committed", len(h), committed)
	}
	for taken := int64(1); taken < size; taken += 1 + taken/10 {
		cut := size - taken
		if repeated := cut - h.before(cut).end(); taken < recentAnchors && repeated > 0 {
			t.Errorf("a cut of %d repeats %d in a running member", taken, repeated)
		}
		if repeated := cut - committed.before(cut).end(); repeated > 2*sampleRatio*taken {
			t.Errorf("a cut of %d repeats %d after a restart", taken, repeated)
		}
	}
}
