package relay

import (
	"encoding/binary"
	"fmt"
	"time"

	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/logengine/ladder"
	"github.com/anydelay/anydelay/internal/shared/fields"
)

// bucketsPerLevel bounds a histogram's size. It is exact, except while a bucket's bundles are leaving.
const bucketsPerLevel = 256

const (
	bucketsTag fields.Tag = 1
	nextTag    fields.Tag = 2
)

var countsFormat = envelope.Format{Kind: "adc", Version: 1}

// bucket counts the records of bundles that leave a level from one time to another, in Unix milliseconds.
// It leaves out one for each bundle, which the broker counts.
type bucket struct {
	level              ladder.Level
	first, last, count int64
}

type bucketKey struct {
	level ladder.Level
	index int64
}

// histogram is the bundled records on the levels, by when they leave.
type histogram map[bucketKey]bucket

func (h histogram) add(b bucket) {
	key := bucketKey{b.level, b.first / max(1, b.level.Hold().Milliseconds()/bucketsPerLevel)}
	if other, ok := h[key]; ok {
		b.first, b.last, b.count = min(b.first, other.first), max(b.last, other.last), b.count+other.count
	}
	h[key] = b
}

// total counts the records that have yet to leave. Those of one bucket are taken to leave evenly.
func (h histogram) total(now time.Time) (total int64) {
	for _, b := range h {
		switch left := b.last - now.UnixMilli(); {
		case left > b.last-b.first:
			total += b.count
		case left > 0:
			total += int64(float64(b.count) * float64(left) / float64(b.last-b.first))
		}
	}
	return max(total, 0) // a sweep may subtract a bundle that was never counted
}

// encode leaves out the buckets that have left. Unless next is 0 the record is a summary, of all entries before that offset.
func (h histogram) encode(now time.Time, next int64) []byte {
	var packed []byte
	for _, b := range h {
		if b.last > now.UnixMilli() {
			for _, n := range [...]int64{int64(time.Duration(b.level) / time.Second), b.first, b.last - b.first, b.count} {
				packed = binary.AppendUvarint(packed, uint64(n))
			}
		}
	}
	body := fields.Map{bucketsTag: string(packed)}
	if next > 0 {
		body[nextTag] = string(binary.AppendUvarint(nil, uint64(next)))
	}
	return countsFormat.Append(nil, body.Append)
}

// addRecord adds an entry or a summary, and returns its next. After an error it has added nothing.
func (h histogram) addRecord(record []byte) (next int64, err error) {
	body, _, err := countsFormat.OpenFields(record, bucketsTag)
	if err != nil {
		return 0, err
	}
	var buckets []bucket
	for packed := (reader{rest: []byte(body[bucketsTag])}); len(packed.rest) > 0; {
		b := bucket{level: ladder.Level(time.Duration(packed.number()) * time.Second), first: int64(packed.number())}
		b.last = b.first + int64(packed.number())
		if b.count = int64(packed.number()); packed.failed {
			return 0, fmt.Errorf("%w: its buckets are malformed", envelope.ErrDamaged)
		}
		buckets = append(buckets, b)
	}
	for _, b := range buckets {
		h.add(b)
	}
	offset, _ := binary.Uvarint([]byte(body[nextTag]))
	return int64(offset), nil
}
