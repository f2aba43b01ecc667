package delay

import (
	"encoding/binary"
	"time"

	"github.com/anydelay/anydelay/internal/shared/fields"
)

const (
	occurrenceTag fields.Tag = 2
	snoozesTag    fields.Tag = 4
)

// note is what a group remembers of a message from one delivery to the next, as [driver.Outcome.Note].
type note struct {
	occurrence time.Time // of a schedule
	snoozes    int       // since it was published, or its occurrence began
}

func (n note) encode() []byte {
	if n.occurrence.IsZero() && n.snoozes == 0 {
		return nil
	}
	encoded := fields.Map{}
	putTime(encoded, occurrenceTag, n.occurrence)
	putNumber(encoded, snoozesTag, uint64(n.snoozes))
	return encoded.Append(nil)
}

// decodeNote takes a damaged note for none. That restarts the count of snoozes,
// and cron.Repeat then works out the occurrence from the delivery's time.
func decodeNote(encoded []byte) note {
	if len(encoded) == 0 {
		return note{}
	}
	found, _, _ := fields.Read(encoded)
	return note{occurrence: getTime(found, occurrenceTag), snoozes: int(getNumber(found, snoozesTag))}
}

// putNumber leaves out a zero, which is what getNumber returns for a missing field.
func putNumber(m fields.Map, tag fields.Tag, n uint64) {
	if n != 0 {
		m[tag] = string(binary.AppendUvarint(nil, n))
	}
}

func getNumber(m fields.Map, tag fields.Tag) uint64 {
	n, _ := binary.Uvarint([]byte(m[tag]))
	return n
}

func putTime(m fields.Map, tag fields.Tag, t time.Time) { putNumber(m, tag, uint64(ceilMilli(t))) }

func getTime(m fields.Map, tag fields.Tag) time.Time {
	if milli := getNumber(m, tag); milli != 0 {
		return time.UnixMilli(int64(milli))
	}
	return time.Time{}
}
