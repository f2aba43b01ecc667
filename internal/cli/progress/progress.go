// Package progress draws a bar for work that turns out to be long, on terminals only.
package progress

import (
	"os"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"
)

// showAfter is how long work runs before its bar appears.
const showAfter = 400 * time.Millisecond

// Bar counts work. It is not safe for concurrent use. A nil Bar draws nothing.
type Bar struct {
	out         *os.File
	label       string
	total, done int
	started     time.Time
	drawn       *progressbar.ProgressBar // nil until showAfter has passed
}

// IsTerminal reports whether a person is likely to be watching the file.
func IsTerminal(file *os.File) bool { return term.IsTerminal(int(file.Fd())) }

// New starts a bar, which is nil unless out is a terminal. A negative total is an unknown one.
func New(out *os.File, label string, total int) *Bar {
	if total == 0 || !IsTerminal(out) {
		return nil
	}
	return &Bar{out: out, label: label, total: max(total, -1), started: time.Now()}
}

// Add counts n more items as done.
func (b *Bar) Add(n int) {
	if b == nil {
		return
	}
	b.done += n
	if b.drawn == nil {
		if time.Since(b.started) < showAfter {
			return
		}
		b.drawn = progressbar.NewOptions(b.total,
			progressbar.OptionSetWriter(b.out),
			progressbar.OptionSetDescription(b.label),
			progressbar.OptionSetWidth(24),
			progressbar.OptionShowCount(),
			progressbar.OptionSetPredictTime(false),
			progressbar.OptionThrottle(80*time.Millisecond),
			progressbar.OptionSetSpinnerChangeInterval(0), // no goroutine that draws on its own
		)
	}
	_ = b.drawn.Set(b.done) // a bar that cannot be drawn harms nothing
}

// SetTotal changes the total, for work whose size is an estimate.
func (b *Bar) SetTotal(total int) {
	if b != nil && total != b.total {
		b.Clear()
		b.total = total
	}
}

// Clear erases the bar, so that other text can be written. The next Add draws it again.
func (b *Bar) Clear() {
	if b != nil && b.drawn != nil {
		_ = b.drawn.Clear()
		b.drawn = nil
	}
}
