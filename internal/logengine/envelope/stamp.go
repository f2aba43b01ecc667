package envelope

import (
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/stamps"
)

// Stamp orders the calls on one ID.
type Stamp = driver.Stamp

// NewStamp returns a stamp that is higher than any earlier one of this process.
func NewStamp() Stamp { return stamps.At(time.Now()) }
