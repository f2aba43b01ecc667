package wire

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"slices"
	"time"

	"github.com/segmentio/kafka-go/protocol"
)

// This file is Kafka's record batch, version 2. kafka-go's own codec takes a
// 64 KiB page for each batch, and does not tell where an emptied batch ends.

// Positions in a batch's head.
const (
	lengthAt       = 8
	magicAt        = 16
	checksumAt     = 17
	attributesAt   = 21
	lastDeltaAt    = 23
	firstTimeAt    = 27
	countAt        = 57
	batchHeadBytes = 61
)

var (
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
	errCorrupt = errors.New("a record batch is corrupt")
)

// Record is a record that was read. A nil Key or Value is Kafka's null.
// Both share memory with the rest of the broker's answer.
type Record struct {
	Offset     int64
	Time       int64 // Unix milliseconds
	Key, Value []byte
}

// size is at least what the message takes in a batch.
func (m *Message) size() int {
	const recordOverhead, headerOverhead = 24, 8
	size := recordOverhead + len(m.Key) + len(m.Value)
	for _, h := range m.Headers {
		size += headerOverhead + len(h.Key) + len(h.Value)
	}
	return size
}

// appendBatch appends the length of a batch, and the batch.
func appendBatch(b []byte, messages []*Message, at time.Time, s sequence) []byte {
	order := binary.BigEndian
	start := len(b) + 4
	b = append(b, make([]byte, 4+lastDeltaAt)...)
	b = order.AppendUint32(b, uint32(len(messages)-1))
	b = order.AppendUint64(order.AppendUint64(b, uint64(at.UnixMilli())), uint64(at.UnixMilli()))
	b = order.AppendUint32(order.AppendUint16(order.AppendUint64(b, uint64(s.producer)), uint16(s.epoch)), uint32(s.next))
	b = order.AppendUint32(b, uint32(len(messages)))

	var head, tail []byte
	for i, m := range messages {
		head = binary.AppendVarint(append(head[:0], 0, 0), int64(i)) // no attributes, and the batch's time
		head = appendLength(append(appendLength(head, m.Key), m.Key...), m.Value)
		tail = binary.AppendVarint(tail[:0], int64(len(m.Headers)))
		for _, h := range m.Headers {
			tail = append(binary.AppendVarint(tail, int64(len(h.Key))), h.Key...)
			tail = append(appendLength(tail, h.Value), h.Value...)
		}
		b = binary.AppendVarint(b, int64(len(head)+len(m.Value)+len(tail)))
		b = append(append(append(b, head...), m.Value...), tail...)
	}

	batch := b[start:]
	order.PutUint32(b[start-4:], uint32(len(batch)))
	order.PutUint32(batch[lengthAt:], uint32(len(batch)-lengthAt-4))
	order.PutUint32(batch[lengthAt+4:], ^uint32(0)) // no leader epoch
	batch[magicAt] = 2
	order.PutUint32(batch[checksumAt:], crc32.Checksum(batch[attributesAt:], castagnoli))
	return b
}

func appendLength(b, field []byte) []byte {
	if field == nil {
		return binary.AppendVarint(b, -1)
	}
	return binary.AppendVarint(b, int64(len(field)))
}

// readBatches returns the records from an offset on, and the offset after the last
// whole batch. A broker cuts the final batch short where its answer is full.
func readBatches(data []byte, from int64) (records []Record, next int64, err error) {
	order := binary.BigEndian
	for next = from; len(data) >= batchHeadBytes; {
		base, size := int64(order.Uint64(data)), lengthAt+4+int64(order.Uint32(data[lengthAt:]))
		if size > int64(len(data)) {
			break
		}
		batch := data[:size]
		if size < batchHeadBytes || batch[magicAt] != 2 || order.Uint32(batch[checksumAt:]) != crc32.Checksum(batch[attributesAt:], castagnoli) {
			err = errCorrupt
		} else {
			records, err = appendRecords(records, batch, next)
		}
		if err != nil {
			return nil, from, fmt.Errorf("offset %d: %w", base, err)
		}
		next, data = max(next, base+int64(order.Uint32(batch[lastDeltaAt:]))+1), data[size:]
	}
	return records, next, nil
}

func appendRecords(records []Record, batch []byte, from int64) ([]Record, error) {
	order := binary.BigEndian
	attributes := protocol.Attributes(order.Uint16(batch[attributesAt:]))
	if attributes.Control() {
		return records, nil
	}
	body := fields{rest: batch[batchHeadBytes:]}
	if compression := attributes.Compression(); compression != 0 {
		codec := compression.Codec()
		if codec == nil {
			return nil, errCorrupt
		}
		reader := codec.NewReader(bytes.NewReader(body.rest))
		defer reader.Close()
		var err error
		if body.rest, err = io.ReadAll(reader); err != nil {
			return nil, fmt.Errorf("%w: %w", errCorrupt, err)
		}
	}

	const minRecordBytes = 7 // bounds a count that is wrong
	records = slices.Grow(records, int(min(int64(order.Uint32(batch[countAt:])), int64(len(body.rest)/minRecordBytes))))
	base, firstTime := int64(order.Uint64(batch)), int64(order.Uint64(batch[firstTimeAt:]))
	for len(body.rest) > 0 {
		f := fields{rest: body.bytes()}
		f.number() // the attributes, one byte that is always 0
		record := Record{Time: firstTime + f.number(), Offset: base + f.number(), Key: f.bytes(), Value: f.bytes()}
		if f.broken {
			return nil, errCorrupt
		}
		if record.Offset >= from {
			records = append(records, record)
		}
	}
	return records, nil
}

// fields reads zigzag varints, and byte strings that have one for their length.
type fields struct {
	rest   []byte
	broken bool
}

func (f *fields) number() int64 {
	value, n := binary.Varint(f.rest)
	if n <= 0 {
		*f = fields{broken: true}
		return 0
	}
	f.rest = f.rest[n:]
	return value
}

func (f *fields) bytes() []byte {
	n := f.number()
	if n > int64(len(f.rest)) {
		*f = fields{broken: true}
	}
	if n < 0 || f.broken {
		return nil
	}
	field := f.rest[:n:n]
	f.rest = f.rest[n:]
	return field
}
