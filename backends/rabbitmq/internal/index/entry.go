// Package index keeps a readable copy of the records that wait, since a quorum queue cannot be browsed.
//
// Each batch is also appended to one of a few streams, by how long it will be needed, and the streams'
// retention deletes it some time after that. Delivery never depends on the index.
package index

import (
	"encoding/binary"
	"fmt"
	"time"

	"github.com/anydelay/anydelay/internal/logengine"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/shared/fields"
)

const (
	// maxEntryBytes bounds an entry that has more than one record.
	maxEntryBytes = 64 << 10
	// checksNeededFor is how long past its time a check may be unfinished, and so be its timer's only record.
	checksNeededFor = 8 * 24 * time.Hour

	keyTag      fields.Tag = 1
	lengthBytes            = 4
)

var (
	entryFormat  = envelope.Format{Kind: "adi", Version: 1}
	errMalformed = fmt.Errorf("%w: its records are malformed", envelope.ErrDamaged)
)

// neededUntil is when the index may forget a record.
func neededUntil(r *envelope.Record) time.Time {
	if r.Topic == logengine.CheckTopic {
		return r.At.Add(checksNeededFor)
	}
	return r.At
}

// entryHead begins an entry, whose records all have that routing key.
func entryHead(key string) []byte { return entryFormat.Append(nil, fields.Map{keyTag: key}.Append) }

// maxBytes is the most that a record adds to an entry.
func maxBytes(r *envelope.Record) int {
	const overhead = lengthBytes + 80
	return overhead + len(r.Topic) + len(r.Group) + len(r.Error) + len(r.Payload)
}

func appendRecord(entry []byte, r *envelope.Record) []byte {
	start := len(entry) + lengthBytes
	entry = r.Append(binary.BigEndian.AppendUint32(entry, 0))
	binary.BigEndian.PutUint32(entry[start-lengthBytes:], uint32(len(entry)-start))
	return entry
}

// decodeEntry appends records that share memory with the entry. After an error, which
// wraps [envelope.ErrDamaged] or [envelope.ErrNewer], it has appended those that came before.
func decodeEntry(records []envelope.Record, entry []byte) (key string, _ []envelope.Record, _ error) {
	head, rest, err := entryFormat.OpenFields(entry, keyTag)
	if err != nil {
		return "", records, err
	}
	key = head[keyTag]
	for len(rest) > 0 {
		if len(rest) < lengthBytes || int64(binary.BigEndian.Uint32(rest)) > int64(len(rest)-lengthBytes) {
			return key, records, errMalformed
		}
		end := lengthBytes + int(binary.BigEndian.Uint32(rest))
		r, err := envelope.Decode(rest[lengthBytes:end:end])
		if err != nil {
			return key, records, err
		}
		records, rest = append(records, r), rest[end:]
	}
	return key, records, nil
}
