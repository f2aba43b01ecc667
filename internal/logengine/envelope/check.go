package envelope

import (
	"time"

	"github.com/anydelay/anydelay/internal/shared/fields"
)

var checkFormat = Format{Kind: "adt", Version: 1}

const (
	groupIDTag fields.Tag = 1
	lettersTag fields.Tag = 3
)

// Check asks for something to be checked against the marks of timers before those expire.
// It travels as the payload of another record.
type Check struct {
	// Record is a timer's record, which is to go on if it stands. With Letters, it has only a Topic and a Since.
	Record Record
	// GroupID is the one group that the record is for, or empty for all.
	GroupID string
	// Letters asks for a check of the group's dead letters, of which the last was at Record.Since.
	Letters bool
}

// Wrap returns a record that carries the check to a topic, where it is due at that time.
func (c Check) Wrap(topic string, at time.Time) Record {
	m := fields.Map{}
	if c.GroupID != "" {
		m[groupIDTag] = c.GroupID
	}
	if c.Letters {
		m[lettersTag] = ""
	}
	return Record{Copy: c.Record.Copy, Topic: topic, At: wholeMilliseconds(at), Payload: c.Record.Append(checkFormat.Append(nil, m.Append))}
}

// Unwrap returns the check that a record carries. Its errors are those of [Decode].
func (r *Record) Unwrap() (Check, error) {
	m, rest, err := checkFormat.OpenFields(r.Payload, groupIDTag, lettersTag)
	if err != nil {
		return Check{}, err
	}
	c := Check{GroupID: m[groupIDTag]}
	_, c.Letters = m[lettersTag]
	c.Record, err = Decode(rest)
	c.Record.FindTimer()
	return c, err
}
