package redis

import (
	"crypto/rand"
	"encoding/binary"
	"strconv"
	"strings"
	"time"
	"unsafe"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/limits"
)

// failureInfo is a value in a group's failures hash: what the group knows of a message that has run.
type failureInfo struct {
	failures int
	at       time.Time // of the retry or redrive, or of a dead letter's last failure
	reason   string
}

func (n failureInfo) String() string {
	return strconv.Itoa(n.failures) + " " + strconv.FormatInt(n.at.UnixMicro(), 10) + " " + n.reason
}

// parseFailureInfo returns the zero value for a damaged one, which at worst gives the message extra attempts.
func parseFailureInfo(stored string) failureInfo {
	count, rest, _ := strings.Cut(stored, " ")
	when, reason, complete := strings.Cut(rest, " ")
	if !complete {
		return failureInfo{}
	}
	failures, countErr := strconv.ParseUint(count, 10, 31)
	micros, whenErr := strconv.ParseUint(when, 10, 53)
	if countErr != nil || whenErr != nil {
		return failureInfo{}
	}
	return failureInfo{int(failures), time.UnixMicro(int64(micros)), reason}
}

// formatNote returns a retry's value for a group's notes hash, or "" if it needs none. The first byte says
// whether the message was redelivered since: claim.lua sets it to '1' when it ends an expired lease.
func formatNote(note []byte) string {
	if len(note) == 0 {
		return ""
	}
	return "0" + string(note)
}

func parseNote(stored string) (note []byte, redelivered bool) {
	if len(stored) > 1 {
		note = []byte(stored[1:])
	}
	return note, strings.HasPrefix(stored, "1")
}

// parseWakeUp reads a wake-up: a due time, and a group unless it is for all.
// Anything else wakes everyone now.
func parseWakeUp(message string) (due time.Time, group string) {
	when, group, _ := strings.Cut(message, " ")
	micros, err := strconv.ParseUint(when, 10, 53)
	if err != nil {
		return time.UnixMicro(0), ""
	}
	return time.UnixMicro(int64(micros)), group
}

// randomName returns 16 letters and digits.
func randomName() string { return rand.Text()[:16] }

const stampSize = 12

func appendStamp(packed []byte, stamp driver.Stamp) []byte {
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(packed, uint64(max(stamp.Clock, 0))), stamp.Origin)
}

// stampAt returns the zero stamp beyond the end.
func stampAt(packed []byte, i int) driver.Stamp {
	if len(packed) < stampSize*(i+1) {
		return driver.Stamp{}
	}
	packed = packed[stampSize*i:]
	return driver.Stamp{Clock: int64(binary.BigEndian.Uint64(packed)), Origin: binary.BigEndian.Uint32(packed[8:])}
}

// cursor is a place in a sorted set, as scripts/pages.lua takes and returns it.
// The zero cursor is the beginning in a call, and the end in a reply.
type cursor struct{ score, member string }

func parseCursor(reply any) cursor {
	fields, _ := reply.([]any)
	return cursor{textAt(fields, 0), textAt(fields, 1)}
}

func packIDs(ids []driver.ID) []byte {
	packed := make([]byte, 0, len(ids)*len(driver.ID{}))
	for _, id := range ids {
		packed = append(packed, id[:]...)
	}
	return packed
}

// entries is the reply of topic.read in scripts/topic.lua.
type entries struct{ members, payloads, failures, notes []any }

func parseEntries(reply any) (entries, error) {
	parts, _ := reply.([]any)
	if len(parts) != 4 {
		return entries{}, errBadReply
	}
	var e entries
	e.members, _ = parts[0].([]any)
	e.payloads, _ = parts[1].([]any)
	e.failures, _ = parts[2].([]any)
	e.notes, _ = parts[3].([]any)
	return e, nil
}

// lacksPayloads reports whether the payloads were left out.
func (e entries) lacksPayloads() bool { return len(e.payloads) < len(e.members) }

func (e entries) member(i int) string { return textAt(e.members, i) }

func (e entries) failure(i int) failureInfo { return parseFailureInfo(textAt(e.failures, i)) }

func (e entries) note(i int) (note []byte, redelivered bool) {
	note, redelivered = parseNote(textAt(e.notes, i))
	if !e.attempted(i) {
		note = nil // the first release left it behind, when it removed or redrove a message with this ID
	}
	return note, redelivered
}

// record returns false for a member that is no ID. A missing payload is empty.
func (e entries) record(i int) (driver.Record, bool) {
	// Payloads are never modified, so the reply's own memory will do.
	payload := textAt(e.payloads, i)
	record := driver.Record{Payload: unsafe.Slice(unsafe.StringData(payload), len(payload))}
	member := e.member(i)
	copy(record.ID[:], member)
	return record, len(member) == len(record.ID)
}

// pending returns an entry as a group's copy, or with no group as everyone's. It returns false for
// one that is no message: that has no ID, or is due after now with no payload or beyond the longest delay.
func (e entries) pending(i int, group string, now time.Time) (driver.Pending, bool) {
	record, isID := e.record(i)
	failure := e.failure(i)
	p := driver.Pending{Record: record, At: record.ID.Due(), Group: group, Failures: failure.failures, Error: failure.reason}
	if failure.at.After(p.At) {
		p.At = failure.at
	}
	p.Note, _ = e.note(i)
	ahead := p.At.Sub(now) - maxScoreSkew
	return p, isID && ahead <= limits.Delay && (ahead <= 0 || len(record.Payload) > 0 || e.lacksPayloads())
}

// attempted reports whether the group knows of an attempt at an entry.
func (e entries) attempted(i int) bool { return textAt(e.failures, i) != "" }

func textAt(values []any, i int) string {
	if i >= len(values) {
		return ""
	}
	text, _ := values[i].(string)
	return text
}

func numberAt(values []any, i int) int64 {
	if i >= len(values) {
		return 0
	}
	number, _ := values[i].(int64)
	return number
}
