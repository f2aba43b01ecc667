package envelope

import (
	"bytes"
	"encoding/hex"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/fields"
)

var sample = Record{
	Copy: Copy{
		ID:    driver.ID{0x01, 0xa3, 0x18, 0x5c, 0x50, 0x00, 0x70, 1, 0x80, 2, 3, 4, 5, 6, 7, 8},
		Stamp: Stamp{Clock: 0x1122334455667788, Origin: 0xaabbccdd},
		Since: time.UnixMilli(0x01a3185c5001),
	},
	Topic: "orders", Group: "g", At: time.UnixMilli(0x01a3185c5002), Failures: 3,
	Error: "no", FailedAt: time.UnixMilli(0x01a3185c5003), Payload: []byte("body"),
}

const version1 = "616465 01 00000044 01a3185c500070018002030405060708 1122334455667788 aabbccdd " +
	"000001a3185c5001 000001a3185c5002 00000003 000001a3185c5003 066f7264657273 0167 026e6f 930c42ca 626f6479"

func TestVersion1StaysReadable(t *testing.T) {
	stored, err := hex.DecodeString(strings.ReplaceAll(version1, " ", ""))
	if err != nil {
		t.Fatal(err)
	}
	got, err := Decode(stored)
	if diff := cmp.Diff(sample, got); diff != "" || err != nil {
		t.Errorf("error %v, difference:\n%s", err, diff)
	}
	if got := sample.Append([]byte("xy")); !bytes.Equal(got[2:], stored) {
		t.Errorf("encoded as %x", got[2:])
	}
}

func TestDamageIsNeverTakenForANewerVersion(t *testing.T) {
	stored := sample.Encode()
	for i := range len(stored) - len(sample.Payload) {
		if _, err := Decode(stored[:i]); !errors.Is(err, ErrDamaged) {
			t.Errorf("cut at %d: %v", i, err)
		}
		for bit := range 8 {
			flipped := slices.Clone(stored)
			flipped[i] ^= 1 << bit
			if _, err := Decode(flipped); !errors.Is(err, ErrDamaged) || errors.Is(err, driver.ErrRefused) {
				t.Errorf("byte %d, bit %d: %v", i, bit, err)
			}
		}
	}
}

func TestNewerVersionIsRefused(t *testing.T) {
	_, err := Decode(Format{Kind: "ade", Version: 2}.Append(nil, func(b []byte) []byte { return append(b, "anything"...) }))
	if !errors.Is(err, ErrNewer) || !errors.Is(err, driver.ErrRefused) || errors.Is(err, ErrDamaged) {
		t.Errorf("got %v", err)
	}
}

func TestFrameOfFields(t *testing.T) {
	tagged, want := Format{Kind: "adx", Version: 1}, fields.Map{1: "required", 2: "optional"}
	stored := append(tagged.Append(nil, want.Append), "rest"...)
	if got, rest, err := tagged.OpenFields(stored, 1); err != nil || !cmp.Equal(got, want) || string(rest) != "rest" {
		t.Errorf("got %v, %q, %v", got, rest, err)
	}
	if _, _, err := tagged.OpenFields(stored); !errors.Is(err, ErrNewer) {
		t.Errorf("with an unknown required field: %v", err)
	}
	for _, body := range []string{"\x01", "\x00more"} {
		stored := tagged.Append(nil, func(b []byte) []byte { return append(b, body...) })
		if _, _, err := tagged.OpenFields(stored); !errors.Is(err, ErrDamaged) {
			t.Errorf("with the body %q: %v", body, err)
		}
	}
}

func FuzzDecode(f *testing.F) {
	f.Add(sample.Encode())
	f.Add(sample.appendBody(nil))
	f.Add(Record{}.appendBody(nil))
	f.Add(append(sample.appendBody(nil), 0))
	f.Add(append(make([]byte, fixedBytes), 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 1))
	f.Fuzz(func(t *testing.T, data []byte) {
		// Framing the input too gets it past the checksum.
		for _, stored := range [][]byte{data, format.Append(nil, func(b []byte) []byte { return append(b, data...) })} {
			record, err := Decode(stored)
			if err != nil {
				if errors.Is(err, ErrDamaged) == errors.Is(err, ErrNewer) {
					t.Fatalf("neither damaged nor newer: %v", err)
				}
				continue
			}
			if again, err := Decode(record.Encode()); err != nil || !cmp.Equal(record, again) {
				t.Fatalf("%+v reads back as %+v, %v", record, again, err)
			}
		}
	})
}

func TestNew(t *testing.T) {
	overdue, distant := driver.ID{5: 1}, driver.ID{0: 0x10}
	before := time.Now().Truncate(time.Millisecond)
	records := New("t", []driver.Record{{ID: overdue}, {ID: distant}, {ID: distant}})
	if r := records[0]; r.At.Before(before) || r.At.After(time.Now()) || !r.Since.Equal(r.At) {
		t.Errorf("an overdue record does not come due as it is published: %+v", r)
	}
	if r := records[1]; !r.At.Equal(distant.Due()) || !r.Since.Equal(records[0].Since) || r.Topic != "t" {
		t.Errorf("got %+v", r)
	}
	if records[2].Stamp.Compare(records[1].Stamp) <= 0 || NewStamp().Compare(records[2].Stamp) <= 0 {
		t.Error("a later stamp is not higher")
	}
}

func TestRetryBuryRedrive(t *testing.T) {
	due, retryAt, failedAt := time.UnixMilli(2000), time.UnixMilli(3000), time.UnixMilli(4000)
	first := Record{Copy: Copy{ID: sample.ID, Stamp: sample.Stamp, Since: time.UnixMilli(1000)}, Topic: "t", At: due, Payload: []byte("p")}
	plain := driver.Record{ID: sample.ID, Payload: []byte("p")}

	retry := first.Retry("g", driver.Outcome{At: retryAt, Failures: 1})
	wantClaim := &driver.Claim{Record: plain, NotBefore: retryAt, Failures: 1, Checked: due, Receipt: 7}
	if !cmp.Equal(retry.Claim(due, 7), wantClaim) || retry.Group != "g" || !retry.Since.Equal(due) {
		t.Errorf("retry: %+v", retry)
	}

	dead := retry.Bury("g", driver.Outcome{At: failedAt, Failures: 2, Error: "no"})
	wantDead := driver.DeadLetter{Record: plain, Failures: 2, Error: "no", FailedAt: failedAt}
	if !cmp.Equal(dead.DeadLetter(), wantDead) || !dead.Since.Equal(retryAt) {
		t.Errorf("dead letter: %+v", dead)
	}

	again := dead.Redrive(NewStamp())
	want := Record{Copy: Copy{ID: sample.ID, Stamp: sample.Stamp, Since: retryAt}, Topic: "t", Group: "g", At: again.At, Payload: []byte("p")}
	if !cmp.Equal(again, want) || !again.At.After(failedAt) || again.At.After(time.Now()) {
		t.Errorf("redrive: %+v", again)
	}
}
