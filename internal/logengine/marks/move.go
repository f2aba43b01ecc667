package marks

import (
	"context"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
)

// Replace withdraws what publishing the named IDs and the timers with that stamp would.
func Replace(ctx context.Context, logs Labelled, topic string, keys []driver.ID, stamp envelope.Stamp) error {
	own, timers := splitTimers(keys)
	if err := (writer{logs.Marks(topic), time.Now}).write(ctx, marksOf(own, stamp), false); err != nil {
		return err
	}
	return appendMarks(ctx, logs.Marks(topic+TimersSuffix), TimerTier, marksOf(timers, stamp))
}

// Imported is [Stored] for records from another broker. Those for all groups replace the earlier imports of their named IDs.
func Imported(ctx context.Context, log Appender, records []envelope.Record) error {
	var marks []mark
	for i := range records {
		if r := &records[i]; r.ID.Named() && r.Group == "" { // the marks of one record have one origin, and the lowest spares each copy
			marks = append(marks, mark{keyOf(r.ID), envelope.Stamp{Clock: r.Stamp.Clock}})
		}
	}
	return writer{log, time.Now}.write(ctx, marks, false)
}
