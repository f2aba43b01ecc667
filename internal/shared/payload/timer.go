package payload

import (
	"crypto/sha256"
	"maps"
	"unicode/utf8"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/fields"
	"github.com/anydelay/anydelay/internal/shared/limits"
)

// timerTag holds a timer's name. It is required, since a consumer that ignored it would run replaced versions.
const timerTag fields.Tag = 1

// refusedTimer is the ID of every name that no timer may have.
var refusedTimer = driver.ID{0: 0xfe, 6: 0x80, 8: 0x80}

func isTimerName(name string) bool {
	return name != "" && len(name) <= limits.TimerBytes && utf8.ValidString(name)
}

// TimerID returns the ID that stands for all versions of a timer. [CheckCancel] refuses that of a wrong name.
func TimerID(name string) driver.ID {
	if !isTimerName(name) {
		return refusedTimer
	}
	return HashAsTimerID([]byte(name))
}

// HashAsTimerID is [TimerID] for any bytes.
func HashAsTimerID(key []byte) driver.ID {
	sum := sha256.Sum256(key)
	id := driver.ID(sum[:])
	id[0], id[6], id[8] = 0xfe, id[6]&0x0f|0x80, id[8]&0x3f|0x80
	return id
}

// Timer returns the name of the timer that the content sets, or "".
func (c Content) Timer() string { return c.Fields[timerTag] }

// WithTimer returns content that has no timer as that of one, unless the name is empty.
func (c Content) WithTimer(name string) Content {
	if name != "" {
		others := c.Fields
		c.Fields = fields.Map{timerTag: name}
		maps.Copy(c.Fields, others)
	}
	return c
}

// TimerOf returns the ID of the timer that a payload is a version of, or zero.
// It does not verify the checksum, and costs next to nothing for other messages.
func TimerOf(encoded []byte) driver.ID {
	if len(encoded) <= prefixSize || encoded[0] != fieldsVersion {
		return driver.ID{}
	}
	found, _, _ := fields.Read(encoded[prefixSize:]) // a damaged payload is no timer, and becomes a dead letter
	if name := found[timerTag]; name != "" {
		return TimerID(name)
	}
	return driver.ID{}
}
