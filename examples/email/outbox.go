package main

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/anydelay/anydelay/delay"
)

// runOutbox sets the timers of scheduled e-mails, and cancels those of e-mails that
// are off. It finds its work in the database, so it also finishes whatever
// a crash or an outage of the broker left undone.
func (m *mailer) runOutbox(ctx context.Context) error {
	for ctx.Err() == nil {
		more, err := m.syncTimers(ctx)
		if err != nil && ctx.Err() == nil {
			slog.Warn("timers are not published yet; trying again", "error", err)
		}
		if !more {
			select {
			case <-m.changed:
			case <-time.After(5 * time.Second):
			case <-ctx.Done():
			}
		}
	}
	return nil
}

func (m *mailer) syncTimers(ctx context.Context) (more bool, err error) {
	changed, err := m.readOutbox(ctx)
	if err != nil {
		return false, err
	}
	var set []delay.Message
	var off []delay.ID
	for _, e := range changed {
		switch e.Status {
		case "scheduled":
			set = append(set, delay.Timer(e.Name, e.At, nil))
		case "off":
			off = append(off, delay.TimerID(e.Name))
		}
	}
	if err := errors.Join(m.timers.Publish(ctx, timerTopic, set...), m.timers.Cancel(ctx, timerTopic, off...)); err != nil {
		return false, err
	}

	// The database is told last, or a crash could lose a timer. This way a crash
	// only repeats the calls. An e-mail that has changed meanwhile stays in the outbox.
	for _, e := range changed {
		if _, err := m.db.ExecContext(ctx, `UPDATE emails SET published = ? WHERE name = ?`, e.revision, e.Name); err != nil {
			return false, err
		}
	}
	return len(changed) > 0, nil
}

func (m *mailer) readOutbox(ctx context.Context) (changed []email, err error) {
	rows, err := m.db.QueryContext(ctx, selectEmail+`WHERE revision IS NOT published ORDER BY at LIMIT 500`)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	for rows.Next() {
		e, err := scanEmail(rows)
		if err != nil {
			return nil, err
		}
		changed = append(changed, e)
	}
	return changed, rows.Err()
}
