package envelope

import (
	"encoding/binary"
	"strings"

	"github.com/anydelay/anydelay/internal/shared/fields"
)

// detailsPrefix begins an error text that holds tagged fields. No UTF-8 text begins with it.
const detailsPrefix = "\xff"

const (
	errorTag    fields.Tag = 2
	noteTag     fields.Tag = 4
	redrivenTag fields.Tag = 6
	snoozedTag  fields.Tag = 8
	importedTag fields.Tag = 10
)

// details is what a record that is not dead keeps in its error text, since an envelope cannot take
// fields. The first release carries that text through a retry, and overwrites it in a dead letter.
type details struct {
	lastError, note string
	// redriven is the clock of a stamp from a timer's last redrive, or 0.
	redriven int64
	// snoozed is the stamp of a timer's retry that has a note, or zero: see [Record.Snooze].
	snoozed Stamp
	// imported says that a timer came from another broker.
	imported bool
}

func (d details) text() string {
	if d.note == "" && d.redriven == 0 && !d.imported && !strings.HasPrefix(d.lastError, detailsPrefix) {
		return d.lastError
	}
	m := fields.Map{}
	if d.lastError != "" {
		m[errorTag] = d.lastError
	}
	if d.note != "" {
		m[noteTag] = d.note
	}
	if d.redriven != 0 {
		m[redrivenTag] = string(binary.BigEndian.AppendUint64(nil, uint64(d.redriven)))
	}
	if d.snoozed != (Stamp{}) {
		m[snoozedTag] = string(binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(nil, uint64(d.snoozed.Clock)), d.snoozed.Origin))
	}
	if d.imported {
		m[importedTag] = ""
	}
	return string(m.Append([]byte(detailsPrefix)))
}

func readDetails(text string) details {
	block, found := strings.CutPrefix(text, detailsPrefix)
	if !found {
		return details{lastError: text}
	}
	m, _, _ := fields.Read([]byte(block)) // the frame's checksum has passed, and a message runs well enough without them
	d := details{lastError: m[errorTag], note: m[noteTag]}
	_, d.imported = m[importedTag]
	if clock := m[redrivenTag]; len(clock) == 8 {
		d.redriven = int64(binary.BigEndian.Uint64([]byte(clock)))
	}
	if stamp := []byte(m[snoozedTag]); len(stamp) == 12 {
		d.snoozed = Stamp{Clock: int64(binary.BigEndian.Uint64(stamp)), Origin: binary.BigEndian.Uint32(stamp[8:])}
	}
	return d
}
