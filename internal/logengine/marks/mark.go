package marks

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
)

const (
	marksPerRecord = 1000

	// severalOrigins is the origin of a mark that merges those of several processes.
	severalOrigins = 0
)

var (
	format       = envelope.Format{Kind: "adm", Version: 1}
	errMalformed = fmt.Errorf("%w: its marks are malformed", envelope.ErrDamaged)
)

// key is an ID in a form that is quick to compare. Keys sort by due time.
type key struct{ high, low uint64 }

func keyOf(id driver.ID) key {
	return key{binary.BigEndian.Uint64(id[:8]), binary.BigEndian.Uint64(id[8:])}
}

func (k key) id() (id driver.ID) {
	binary.BigEndian.PutUint64(id[:8], k.high)
	binary.BigEndian.PutUint64(id[8:], k.low)
	return id
}

func (k key) compare(other key) int {
	if k.high != other.high {
		return cmp.Compare(k.high, other.high)
	}
	return cmp.Compare(k.low, other.low)
}

type mark struct {
	key
	stamp envelope.Stamp
}

func (m mark) due() time.Time { return m.id().Due() }

// isReplaceable reports whether publishing under an ID writes marks, which stamps alone then put in order.
func isReplaceable(id driver.ID) bool { return id.Named() || id.IsTimer() }

// withdraws reports whether the mark withdraws a copy of its ID.
func (m mark) withdraws(c envelope.Copy) bool {
	if isReplaceable(c.ID) || m.stamp.Origin == c.Stamp.Origin {
		return m.stamp.Compare(c.Stamp) > 0
	}
	// Since is checked too, because a publisher whose clock was set back has stamps in the future.
	horizon := time.Unix(0, m.stamp.Clock).Add(skewMargin)
	return time.Unix(0, c.Stamp.Clock).Before(horizon) || c.Since.Before(horizon)
}

// merge returns one mark that withdraws every copy that either of two marks of one ID does.
func merge(older, newer mark) mark {
	if older.stamp.Compare(newer.stamp) > 0 {
		older, newer = newer, older
	}
	if !isReplaceable(newer.id()) && older.stamp.Origin != newer.stamp.Origin && newer.stamp.Clock-older.stamp.Clock < int64(skewMargin) {
		newer.stamp.Origin = severalOrigins
	}
	return newer
}

// encode packs marks of one origin into a record.
func encode(marks []mark) []byte {
	return format.Append(make([]byte, 0, 32+18*len(marks)), func(b []byte) []byte {
		b = binary.BigEndian.AppendUint32(b, marks[0].stamp.Origin)
		var clock int64
		for _, m := range marks {
			id := m.id()
			b = binary.AppendVarint(append(b, id[:]...), m.stamp.Clock-clock)
			clock = m.stamp.Clock
		}
		return b
	})
}

// decode appends a record's marks to dst.
func decode(dst []mark, record []byte) ([]mark, error) {
	body, rest, err := format.Open(record)
	if err != nil {
		return nil, err
	}
	if len(body) <= 4 || len(rest) > 0 {
		return nil, errMalformed
	}
	stamp := envelope.Stamp{Origin: binary.BigEndian.Uint32(body)}
	const idBytes = len(driver.ID{})
	for body = body[4:]; len(body) > 0; {
		step, n := binary.Varint(body[min(idBytes, len(body)):])
		if n <= 0 {
			return nil, errMalformed
		}
		stamp.Clock += step
		dst = append(dst, mark{keyOf(driver.ID(body)), stamp})
		body = body[idBytes+n:]
	}
	return dst, nil
}

// StampTime returns the clock of a record's first mark, or the zero time if it has none.
func StampTime(record []byte) time.Time {
	marks, err := decode(nil, record)
	if err != nil {
		return time.Time{}
	}
	return time.Unix(0, marks[0].stamp.Clock)
}
