package envelope

import (
	"encoding/binary"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/payload"
)

// Version is one publication of a timer. It has all that is needed to tell whether its timer's marks withdraw it.
type Version struct {
	// Copy has the timer's ID, and its Since is for the timer's marks.
	Copy
	// Redriven is zero, or the stamp of the last redrive. Earlier replacements do not count.
	Redriven Stamp
}

// FindTimer sets Timer from the payload, unless it is set.
func (r *Record) FindTimer() {
	if !r.IsTimer() {
		r.Timer = payload.TimerOf(r.Payload)
	}
}

// IsTimer reports whether Timer is set.
func (r *Record) IsTimer() bool { return r.Timer != driver.ID{} }

// Version is for a timer's record that is not dead.
//
// Such a record keeps the Since of its timer's marks in FailedAt. A first-release consumer moves
// the record's own Since without having read those marks, but leaves FailedAt alone.
func (r *Record) Version() Version {
	if r.FailedAt.IsZero() { // the first release has redriven it
		return Version{Copy{r.Timer, r.Stamp, r.Since}, Stamp{Clock: r.At.UnixNano()}}
	}
	return Version{Copy{r.Timer, r.Stamp, r.FailedAt}, Stamp{Clock: readDetails(r.Error).redriven}}
}

// Snooze returns what identifies a timer's latest snooze among the marks of timers, or false if the record has had none.
//
// A crash can leave a group with two copies of a version. One that is snoozed again and again, as a schedule is, would then
// run twice each time, for ever. So each snooze has a stamp, and its mark withdraws the group's other copies.
func (r *Record) Snooze() (Copy, bool) {
	if !r.IsTimer() {
		return Copy{}, false
	}
	d := readDetails(r.Error)
	if d.snoozed == (Stamp{}) {
		return Copy{}, false
	}
	// No name of a timer begins with that byte, which is not UTF-8. The record's clock is in the key, or a copy
	// that is replaced by the same version while it runs could withdraw its replacement, and both would go.
	// But a mover that was killed imports one copy twice, under two clocks.
	clock := r.Stamp.Clock
	if d.imported {
		clock = 0
	}
	key := binary.BigEndian.AppendUint64(append([]byte{0xff}, r.ID[:]...), uint64(clock))
	key = binary.BigEndian.AppendUint64(key, uint64(d.redriven))
	return Copy{payload.HashAsTimerID(append(key, r.Group...)), d.snoozed, r.Version().Since}, true
}

// ForgetSnooze keeps the marks of a timer's later snoozes from withdrawing the record.
func (r *Record) ForgetSnooze() {
	if d := readDetails(r.Error); d.snoozed != (Stamp{}) {
		d.snoozed = Stamp{}
		r.Error = d.text()
	}
}

// CheckedAt returns a timer's record that none of its timer's marks had withdrawn at that time.
func (r Record) CheckedAt(t time.Time) Record {
	r.FailedAt = later(r.FailedAt, wholeMilliseconds(t))
	return r
}

// DecodeTimer is [Decode] and [Record.FindTimer] for a sound record of a timer. For any other it quickly returns nil.
func DecodeTimer(data []byte) *Record {
	if len(data) < frameHeaderBytes {
		return nil
	}
	end := frameHeaderBytes + int64(binary.BigEndian.Uint32(data[4:])) + checksumBytes
	timer := payload.TimerOf(data[min(end, int64(len(data))):])
	if timer == (driver.ID{}) {
		return nil
	}
	r, err := Decode(data)
	if err != nil {
		return nil
	}
	r.Timer = timer
	return &r
}
