package main

import (
	"context"
	"database/sql"
	"errors"
	"log/slog"
	"time"

	"github.com/anydelay/anydelay/delay"
)

const (
	// maxAttempts keeps retrying for about a day, with the default backoff.
	maxAttempts = 32
	// claimTime outlasts an SMTP conversation, whose few stages time out after 15 s each.
	claimTime = 2 * time.Minute
)

// deliver handles a timer: it claims the e-mail, sends it, and records the result.
//
// The record comes last, or a crash could lose the e-mail. So a crash just after
// the server has accepted it sends it again, with the same Message-ID. SMTP has
// no way to ask what a server has accepted.
func (m *mailer) deliver(ctx context.Context, d delay.Delivery) error {
	e, err := m.claim(ctx, d.Message)
	if errors.Is(err, sql.ErrNoRows) {
		return nil // put off, switched off, or sent already
	} else if err != nil {
		return err
	}

	msg, sendErr := compose(m.from, e)
	if sendErr == nil {
		sendErr = m.send(ctx, msg)
	}

	ctx = context.WithoutCancel(ctx) // what has happened is recorded even during a shutdown
	if sendErr == nil {
		slog.Info("sent", "name", e.Name)
		_, err := m.db.ExecContext(ctx, `UPDATE emails SET status = 'sent', error = '', busy_until = 0 WHERE name = ?`, e.Name)
		return err
	}
	status := "scheduled"
	if isPermanentRejection(sendErr) || d.Attempt >= maxAttempts {
		status, sendErr = "failed", delay.Permanent(sendErr)
	}
	_, err = m.db.ExecContext(ctx, `UPDATE emails SET status = ?, error = ?, busy_until = 0 WHERE name = ? AND revision = ? AND status != 'sent'`,
		status, sendErr.Error(), e.Name, e.revision)
	return errors.Join(sendErr, err)
}

// claim keeps changes, and a second copy of the timer, away from an e-mail while
// it is being sent. It takes a failed e-mail too, so that redriving its dead letter sends it.
func (m *mailer) claim(ctx context.Context, timer delay.Message) (email, error) {
	tx, err := m.db.BeginTx(ctx, nil)
	if err != nil {
		return email{}, err
	}
	defer func() { _ = tx.Rollback() }() // does nothing after Commit

	e, err := scanEmail(tx.QueryRowContext(ctx, selectEmail+`WHERE name = ? AND at <= ? AND status IN ('scheduled', 'failed')`,
		timer.Timer, timer.ID.Due().UnixMilli()))
	if err != nil {
		return email{}, err
	}
	if e.busy() {
		// An error, so that the timer is retried: whoever has the claim may have crashed.
		return email{}, errSending
	}
	if _, err := tx.ExecContext(ctx, `UPDATE emails SET busy_until = ? WHERE name = ?`, time.Now().Add(claimTime).Unix(), e.Name); err != nil {
		return email{}, err
	}
	return e, tx.Commit()
}
