package main

import (
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"strconv"
	"time"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/cron"
)

const dueTopic = "transfers.due"

// transfer is the key of a row that says what has become of it.
type transfer struct {
	Contract int64 `json:"contract"`
	Due      int64 `json:"due"` // in Unix seconds
}

// message is what is forwarded. It is named, so a transfer has the same ID each time that it is sent.
func (t transfer) message() delay.Message {
	body, _ := json.Marshal(t) // two integers cannot fail
	msg := delay.Named(timerName(t.Contract), time.Unix(t.Due, 0), body)
	msg.Key = strconv.FormatInt(t.Contract, 10) // chooses the partition
	return msg
}

// onDue handles one occurrence of a contract's schedule.
func (b *bank) onDue(ctx context.Context, d delay.Delivery, occurrence time.Time) error {
	id, err := strconv.ParseInt(string(d.Body), 10, 64)
	if err != nil {
		return delay.Permanent(err)
	}
	c, err := b.advance(ctx, transfer{id, occurrence.Unix()})
	if err == nil && !c.Active {
		b.cancelSchedule(ctx, id) // last, since that also ends the retries
	}
	return err
}

// advance records a due transfer and hands it over. After a crash between the two
// the occurrence comes again, so each is harmless to repeat, and the second is not
// skipped because the first was done already.
func (b *bank) advance(ctx context.Context, t transfer) (contract, error) {
	c, err := b.open(ctx, t)
	if err != nil {
		return c, err
	}
	var unbooked bool // false too if its contract ended before it was due
	err = b.db.QueryRowContext(ctx, `SELECT EXISTS (SELECT 1 FROM transfers WHERE contract = ? AND due = ? AND status != 'booked')`,
		t.Contract, t.Due).Scan(&unbooked)
	if err != nil || !unbooked {
		return c, err
	}
	return c, b.dispatch(ctx, delay.Delivery{Message: t.message()})
}

// open records a contract's transfers up to t, and returns the contract as it then is. Each notice is
// in the same transaction, so there is exactly one. Transfers before t are left to record only if
// publishing the schedule again has replaced their occurrences. The sweep sends those.
func (b *bank) open(ctx context.Context, t transfer) (c contract, err error) {
	err = transact(ctx, b.db, func(tx *sql.Tx) error {
		if c, err = scanContract(tx.QueryRowContext(ctx, selectContract, t.Contract)); err != nil {
			return fmt.Errorf("contract %d: %w", t.Contract, err)
		}
		for c.Active && c.NextDue.Unix() <= t.Due {
			notice := fmt.Sprintf("%d cents to %s are due at %s", c.Cents, c.Payee, c.NextDue.Format(time.RFC3339))
			if _, err := tx.ExecContext(ctx, `INSERT INTO notices VALUES (?, ?)`, c.Payer, notice); err != nil {
				return err
			}
			if _, err := tx.ExecContext(ctx, `INSERT INTO transfers VALUES (?, ?, 'pending')`, c.ID, c.NextDue.Unix()); err != nil {
				return err
			}
			if c.NextDue, err = (cron.Job{Spec: c.Schedule}).Next(c.NextDue); err != nil {
				return err
			}
			c.Opened++
			c.Active = c.Opened != c.Times
			_, err := tx.ExecContext(ctx, `UPDATE contracts SET next_due = ?, opened = ?, active = ? WHERE id = ?`,
				c.NextDue.Unix(), c.Opened, c.Active, c.ID)
			if err != nil {
				return err
			}
		}
		return nil
	})
	return c, err
}
