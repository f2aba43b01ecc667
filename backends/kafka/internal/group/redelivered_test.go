package group

import (
	"testing"

	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
)

func TestStoredUse(t *testing.T) {
	for metadata, want := range map[string]Progress{
		"adp1:9v________9fAg": {Offset: 10, inUse: true},
		"adp1:ioCAgICAgIBgAQ": {Offset: 10, redeliveredBelow: 20},
	} {
		got, err := ReadProgress(wire.Commit{Offset: 10, Metadata: metadata})
		if err != nil || got.inUse != want.inUse || got.redeliveredBelow != want.redeliveredBelow || len(got.spans) > 0 {
			t.Errorf("%q reads as %+v, %v; want %+v", metadata, got, err, want)
		}
		if commit, _ := want.commit(); commit.Metadata != metadata {
			t.Errorf("%+v is written as %q", want, commit.Metadata)
		}
	}
}

func TestOnlyAPartitionInUseAddsRedeliveredOffsets(t *testing.T) {
	p := Progress{Offset: 10, redeliveredBelow: 20, history: history{{Offset: 99}}}
	if p.takeOver(); p.redeliveredBelow != 20 {
		t.Errorf("after a clean handover, offsets below %d are redelivered", p.redeliveredBelow)
	}
	p.inUse = true
	if p.takeOver(); p.redeliveredBelow != 100+maxUncommittedRead {
		t.Errorf("after a death, offsets below %d are redelivered", p.redeliveredBelow)
	}
}
