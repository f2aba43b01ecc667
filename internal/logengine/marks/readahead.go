package marks

import (
	"context"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/shared/concur"
)

const (
	// While reads of timers' marks each find busyMarks, they follow at busyInterval, before the tail's buffer fills.
	busyMarks    = 1000
	busyInterval = 100 * time.Millisecond

	// firstTimerSpan is how far back the first read goes. Each of the next goes four times as far.
	firstTimerSpan = 5 * time.Minute
)

// readTimersAhead keeps all marks of the last [TimerSpan] in the cache until ctx ends, so that no
// record waits for them. It reads the latest first, since those are all that short timers need.
func (r *Reader) readTimersAhead(ctx context.Context) {
	span, pause, known := firstTimerSpan, busyInterval, int64(0)
	for ctx.Err() == nil {
		now := r.now()
		q := newTimerQuery(r.timers, now.Add(-busyInterval), now)
		q.window = q.windowOf(envelope.Copy{ID: driver.ID{0: 0xfe}, Since: now.Add(-span)})
		err := r.timers.answer(ctx, q)
		if err == nil && span < TimerSpan {
			span = min(4*span, TimerSpan)
			continue
		}
		if err != nil && ctx.Err() == nil {
			r.logger.Debug("could not read the marks of timers ahead of need; the next timer reads them, or reports why it cannot", "error", err)
		}
		added := r.timers.added.Load()
		if pause = min(2*pause, refreshInterval); added-known >= busyMarks {
			pause = busyInterval
		}
		known = added
		concur.Sleep(ctx, pause)
	}
}
