// Package relay carries records through RabbitMQ's levels in bundles, one hop at a time.
//
// All records that are bound for one level at one moment wait equally long, so they travel as one AMQP
// message. It expires into a relay queue, where a relay plans each record's next hop by the real clock.
// Only the last step, to the groups' queues, is message by message. docs/rabbitmq.md has the topology.
package relay

import (
	"encoding/binary"
	"fmt"
	"time"

	"github.com/anydelay/anydelay/internal/logengine"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/shared/fields"
)

// maxBundleBytes bounds the records of a bundle that has more than one.
const maxBundleBytes = 64 << 10

const (
	indexTag  fields.Tag = 1
	leavesTag fields.Tag = 2

	maxKeyBytes = 255 // of any AMQP routing key
)

var (
	bundleFormat = envelope.Format{Kind: "adb", Version: 1}
	errMalformed = fmt.Errorf("%w: its index is malformed", envelope.ErrDamaged)
)

// bundle is the records of one AMQP message. Each has its routing key as its Topic.
// The index holds all that a relay needs, so it never looks into a record.
type bundle struct {
	records []*logengine.LevelRecord
	// leaves is when its level is to let it go. It is zero if the bundle took no level.
	leaves time.Time
}

func (b bundle) encode() []byte {
	var index []byte
	size := 0
	for _, r := range b.records {
		index = append(binary.AppendUvarint(index, uint64(len(r.Topic))), r.Topic...)
		index = binary.AppendUvarint(binary.AppendUvarint(index, uint64(r.At.UnixMilli())), uint64(len(r.Value)))
		size += len(r.Value)
	}
	head := fields.Map{indexTag: string(index)}
	if !b.leaves.IsZero() {
		head[leavesTag] = string(binary.AppendUvarint(nil, uint64(b.leaves.UnixMilli())))
	}
	const headOverhead = 40
	encoded := bundleFormat.Append(make([]byte, 0, headOverhead+len(index)+size), head.Append)
	for _, r := range b.records {
		encoded = append(encoded, r.Value...)
	}
	return encoded
}

// decodeBundle returns records that share memory with data. An error wraps [envelope.ErrDamaged] or [envelope.ErrNewer].
func decodeBundle(data []byte) (bundle, error) {
	head, values, err := bundleFormat.OpenFields(data, indexTag)
	if err != nil {
		return bundle{}, err
	}
	var b bundle
	if leaves, n := binary.Uvarint([]byte(head[leavesTag])); n > 0 {
		b.leaves = time.UnixMilli(int64(leaves))
	}
	for index := (reader{rest: []byte(head[indexTag])}); len(index.rest) > 0; {
		key := index.bytes(index.number())
		at, size := index.number(), index.number()
		if index.failed || len(key) == 0 || len(key) > maxKeyBytes || size > uint64(len(values)) {
			return bundle{}, errMalformed
		}
		b.records = append(b.records, &logengine.LevelRecord{Topic: string(key), At: time.UnixMilli(int64(at)), Value: values[:size:size]})
		values = values[size:]
	}
	if len(b.records) == 0 || len(values) > 0 {
		return bundle{}, errMalformed
	}
	return b, nil
}

// Pack returns bundles that hold records for one routing key, and are to take no level.
func Pack(key string, records []*envelope.Record) (bundles [][]byte) {
	var filling bundle
	size := 0
	for _, r := range records {
		value := r.Encode()
		if size += len(value); size > maxBundleBytes && len(filling.records) > 0 {
			bundles, filling, size = append(bundles, filling.encode()), bundle{}, len(value)
		}
		filling.records = append(filling.records, &logengine.LevelRecord{Topic: key, At: r.At, Value: value})
	}
	if len(filling.records) > 0 {
		bundles = append(bundles, filling.encode())
	}
	return bundles
}

// Unpack returns a bundle's records, each with its routing key as its Topic. They share
// memory with data. An error wraps [envelope.ErrDamaged] or [envelope.ErrNewer].
func Unpack(data []byte) ([]*logengine.LevelRecord, error) {
	b, err := decodeBundle(data)
	return b.records, err
}

// reader reads values in sequence. After the first malformed one it returns zero values.
type reader struct {
	rest   []byte
	failed bool
}

func (r *reader) number() uint64 {
	value, n := binary.Uvarint(r.rest)
	if n <= 0 {
		*r = reader{failed: true}
		return 0
	}
	r.rest = r.rest[n:]
	return value
}

func (r *reader) bytes(n uint64) []byte {
	if n > uint64(len(r.rest)) {
		*r = reader{failed: true}
		return nil
	}
	taken := r.rest[:n]
	r.rest = r.rest[n:]
	return taken
}
