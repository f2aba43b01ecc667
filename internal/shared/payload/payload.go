// Package payload encodes a message's key, headers and body as the opaque bytes
// that every backend stores. docs/formats.md has the layout.
package payload

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math/bits"
	"slices"

	"github.com/anydelay/anydelay/internal/shared/fields"
	"github.com/anydelay/anydelay/internal/shared/limits"
)

const (
	// A message without fields is written as plainVersion, the only one that the first release reads.
	plainVersion  = 1
	fieldsVersion = 2

	prefixSize = 5 // the version and the checksum
)

// knownTags are the fields that this release understands.
var knownTags = []fields.Tag{timerTag}

var (
	// ErrDamaged means that the bytes are not a payload of any version.
	ErrDamaged = errors.New("the stored record is damaged or foreign")
	// ErrNewer means that only a later release can read the payload: it has a
	// higher version, or a required field that this release does not know.
	ErrNewer = errors.New("the stored record has a newer format: upgrade anydelay")

	castagnoli = crc32.MakeTable(crc32.Castagnoli)
)

// Content is a message without its ID.
type Content struct {
	Key     string
	Headers map[string]string
	Body    []byte
	// Fields is what later features add to a message. It is empty in most.
	Fields fields.Map
}

// Encode returns the content's payload in newly allocated memory.
func (c Content) Encode() []byte {
	size := prefixSize + stringSize(c.Key) + 1 + len(c.Body)
	for name, value := range c.Headers {
		size += stringSize(name) + stringSize(value)
	}
	encoded := make([]byte, prefixSize, size)
	encoded[0] = plainVersion
	if len(c.Fields) > 0 {
		encoded[0] = fieldsVersion
		encoded = slices.Grow(c.Fields.Append(encoded), size-prefixSize)
	}
	encoded = appendString(encoded, c.Key)
	encoded = binary.AppendUvarint(encoded, uint64(len(c.Headers)))
	for name, value := range c.Headers {
		encoded = appendString(appendString(encoded, name), value)
	}
	return Seal(append(encoded, c.Body...))
}

// Seal writes the checksum into a payload of any version, and returns it.
func Seal(encoded []byte) []byte {
	binary.BigEndian.PutUint32(encoded[1:], checksum(encoded))
	return encoded
}

// Decode reads a payload. The content shares no memory with it, so a handler
// that writes to its body cannot change a retry or another group's copy.
func Decode(encoded []byte) (Content, error) {
	if len(encoded) < prefixSize || encoded[0] == 0 || binary.BigEndian.Uint32(encoded[1:]) != checksum(encoded) {
		return Content{}, ErrDamaged
	}
	version := encoded[0]
	if version > fieldsVersion {
		return Content{}, fmt.Errorf("%w (version %d; this release reads up to %d)", ErrNewer, version, fieldsVersion)
	}
	var c Content
	r := reader{rest: encoded[prefixSize:]}
	if version == fieldsVersion {
		var err error
		if c.Fields, r.rest, err = fields.Read(r.rest); err != nil {
			return Content{}, ErrDamaged
		}
		// This check comes first, since a required field may change the meaning of the rest.
		if err := c.Fields.CheckKnown(knownTags...); err != nil {
			return Content{}, fmt.Errorf("%w (%w)", ErrNewer, err)
		}
	}
	c.Key = r.string()
	if count := r.uvarint(limits.Headers); count > 0 {
		c.Headers = make(map[string]string, count)
		for range count {
			name := r.string()
			c.Headers[name] = r.string()
		}
	}
	if r.failed {
		return Content{}, ErrDamaged
	}
	c.Body = append([]byte(nil), r.rest...)
	return c, nil
}

func checksum(encoded []byte) uint32 {
	return crc32.Update(crc32.Checksum(encoded[:1], castagnoli), castagnoli, encoded[prefixSize:])
}

func stringSize(s string) int { return (bits.Len(uint(len(s))|1)+6)/7 + len(s) }

func appendString(to []byte, s string) []byte {
	return append(binary.AppendUvarint(to, uint64(len(s))), s...)
}

// reader reads values in sequence. After the first malformed one it returns zero values.
type reader struct {
	rest   []byte
	failed bool
}

func (r *reader) uvarint(limit int) int {
	value, size := binary.Uvarint(r.rest)
	if size <= 0 || value > uint64(limit) {
		*r = reader{failed: true}
		return 0
	}
	r.rest = r.rest[size:]
	return int(value)
}

func (r *reader) string() string {
	length := r.uvarint(limits.HeaderBytes)
	if length > len(r.rest) {
		*r = reader{failed: true}
		return ""
	}
	s := string(r.rest[:length])
	r.rest = r.rest[length:]
	return s
}
