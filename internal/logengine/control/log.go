// Package control keeps what a group's consumers share on a broker that is a log: whether
// the group is paused, its reservations of time, and its start entries.
//
// Each is a log that all topics of a namespace share, and whose records have a group's ID as
// their key. A client follows a log once, and replays it in order, so all clients agree.
package control

import (
	"context"
	"encoding/binary"
	"fmt"
	"time"

	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/shared/fields"
)

// Log is one of a namespace's control logs.
type Log struct {
	Name string
	// Retention is how long the broker must keep a record, or 0 for as long as its group exists.
	Retention time.Duration
	// window is how far back a reader starts, or 0 for the beginning.
	window time.Duration
	format envelope.Format
}

var (
	// PauseLog is kept with the groups themselves, so it exists wherever they do. Only a key's last record need be kept.
	// It also has purges, under their topics' names, and the namespace's identity.
	PauseLog = Log{Name: "paused", format: envelope.Format{Kind: "adh", Version: 1}}

	// A reservation that is not long ends within a minute, and matters for a minute more. The rest allows for clocks.
	rateLog     = Log{Name: "rates", Retention: time.Hour, window: 150 * time.Second, format: envelope.Format{Kind: "adr", Version: 1}}
	longRateLog = Log{Name: "long-rates", Retention: 26 * time.Hour, window: 25 * time.Hour, format: envelope.Format{Kind: "adl", Version: 1}}
	startLog    = Log{Name: "starts", Retention: 2 * time.Hour, window: 70 * time.Minute, format: envelope.Format{Kind: "ads", Version: 1}}
)

// OwnLogs lists the logs that each need a topic or stream, which a transport creates when one is first used.
func OwnLogs() []Log { return []Log{rateLog, longRateLog, startLog} }

// Logs is a namespace's control logs. It is safe for concurrent use.
type Logs interface {
	// AppendControl returns once the broker has stored a record, with the present time as its timestamp.
	AppendControl(ctx context.Context, log Log, group string, record []byte) error
	// FollowControl returns a follower that has read nothing yet, and starts at that time or sooner.
	FollowControl(log Log, since time.Time, sink Sink) Follower
}

// Sink takes each record once, in order, and does not keep it. A nil record says that the group was deleted.
type Sink func(group string, record []byte)

// Follower reads one log. Its calls do not overlap, and only Close follows a failure.
type Follower interface {
	// CatchUp returns once the sink has had all that was stored before the call. After the first, it should take
	// one round trip. A log that does not exist is empty. If it was truncated, the error may wrap marks.ErrGone.
	CatchUp(ctx context.Context) error
	// Pushes reports whether the sink also gets records between calls. The answer never changes.
	Pushes() bool
	Close()
}

// All control records have a list of numbers, and some have more.
const (
	numbersTag  fields.Tag = 1
	consumerTag fields.Tag = 3
	entryTag    fields.Tag = 5
)

// encode returns a record with the numbers, and with further fields if those are not nil.
func (l Log) encode(further fields.Map, numbers ...*int64) []byte {
	var packed []byte
	for _, n := range numbers {
		packed = binary.AppendVarint(packed, *n)
	}
	if further == nil {
		further = fields.Map{}
	}
	further[numbersTag] = string(packed)
	return l.format.Append(nil, further.Append)
}

// decode fills in a record's numbers, and returns its fields.
func (l Log) decode(record []byte, numbers ...*int64) (fields.Map, error) {
	m, _, err := l.format.OpenFields(record, numbersTag, consumerTag, entryTag)
	if err != nil {
		return nil, err
	}
	packed := []byte(m[numbersTag])
	for _, number := range numbers {
		var size int
		if *number, size = binary.Varint(packed); size <= 0 {
			return nil, fmt.Errorf("%w: it lacks a number", envelope.ErrDamaged)
		}
		packed = packed[size:]
	}
	return m, nil
}
