package redis

import (
	"strconv"
	"strings"
	"time"
	"unsafe"

	"github.com/anydelay/anydelay/delay/driver"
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
	if textAt(e.failures, i) == "" {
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
