// Package stamps makes the stamps that order a process's calls.
package stamps

import (
	"math"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

var (
	// The upper half is left free, since each move of a copy adds 1 to its origin.
	origin = 1 + rand.Uint32N(math.MaxInt32)
	last   atomic.Int64
)

// At returns a stamp for a call at that time, higher than any earlier one of this process. Its origin is never 0.
func At(now time.Time) driver.Stamp {
	for {
		previous := last.Load()
		if clock := max(now.UnixNano(), previous+1); last.CompareAndSwap(previous, clock) {
			return driver.Stamp{Clock: clock, Origin: origin}
		}
	}
}
