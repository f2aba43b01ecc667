package main

import (
	"context"
	"database/sql"
	"fmt"
	"log/slog"
	"time"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/cron"
)

// bank keeps one schedule in the broker for each contract, whose handler is in due.go.
// The database is the source of truth, and the sweep (sweep.go) sends again
// whatever it shows to be unfinished.
type bank struct {
	db       *sql.DB
	timers   delay.DelayPublisher
	dispatch delay.Handler // has a due transfer booked, through Kafka or directly
}

// terms are what a customer signs.
type terms struct {
	Payer    string `json:"payer"`
	Payee    string `json:"payee"`
	Cents    int64  `json:"cents"`
	Schedule string `json:"schedule"` // a cron spec, in UTC
	Times    int    `json:"times"`    // 0 for no end
}

type contract struct {
	ID int64 `json:"id"`
	terms
	Opened  int       `json:"opened"`
	Active  bool      `json:"active"`
	NextDue time.Time `json:"next_due,omitzero"` // zero unless Active
}

func timerName(contract int64) string { return fmt.Sprint("contract-", contract) }

func (t terms) schedule(contract int64) (delay.Message, error) {
	return cron.Schedule(timerName(contract), t.Schedule, time.UTC, fmt.Append(nil, contract))
}

const selectContract = `SELECT id, payer, payee, cents, schedule, times, opened, active, next_due FROM contracts WHERE id = ?`

func scanContract(row *sql.Row) (c contract, err error) {
	var nextDue int64
	err = row.Scan(&c.ID, &c.Payer, &c.Payee, &c.Cents, &c.Schedule, &c.Times, &c.Opened, &c.Active, &nextDue)
	if c.Active {
		c.NextDue = time.Unix(nextDue, 0).UTC()
	}
	return c, err
}

func (b *bank) contract(ctx context.Context, id int64) (contract, error) {
	return scanContract(b.db.QueryRowContext(ctx, selectContract, id))
}

// sign starts a contract, and may be repeated with the same terms.
func (b *bank) sign(ctx context.Context, id int64, t terms) (contract, error) {
	if t.Payer == "" || t.Payee == "" || t.Payer == t.Payee || t.Times < 0 {
		return contract{}, fmt.Errorf("%w: a contract needs a payer, another payee, and times that are not negative", errBadRequest)
	}
	if err := checkCents(t.Cents); err != nil {
		return contract{}, err
	}
	schedule, err := t.schedule(id)
	if err != nil {
		return contract{}, fmt.Errorf("%w: %w", errBadRequest, err)
	}

	// The database comes first, or a transfer that is due at once would find no
	// contract. After a crash in between, either the caller repeats the call or
	// the sweep finds the first transfer overdue.
	_, err = b.db.ExecContext(ctx, `
		INSERT INTO contracts (id, payer, payee, cents, schedule, times, next_due) VALUES (?, ?, ?, ?, ?, ?, ?)
		ON CONFLICT DO NOTHING`, id, t.Payer, t.Payee, t.Cents, t.Schedule, t.Times, schedule.ID.Due().Unix())
	if err != nil {
		return contract{}, err
	}
	c, err := b.contract(ctx, id)
	if err != nil {
		return contract{}, err
	}
	if c.terms != t {
		return contract{}, errTaken
	}
	if !c.Active {
		return c, nil
	}
	return c, b.timers.Publish(ctx, dueTopic, schedule)
}

// end stops a contract's future transfers. Those that have been recorded are still booked.
func (b *bank) end(ctx context.Context, id int64) (contract, error) {
	if _, err := b.db.ExecContext(ctx, `UPDATE contracts SET active = FALSE WHERE id = ?`, id); err != nil {
		return contract{}, err
	}
	c, err := b.contract(ctx, id)
	if err == nil {
		b.cancelSchedule(ctx, id) // last, or a crash would leave an active contract without one
	}
	return c, err
}

// cancelSchedule may fail, since the next occurrence then finds the contract ended and tries again.
func (b *bank) cancelSchedule(ctx context.Context, id int64) {
	ctx, stop := context.WithTimeout(ctx, 2*time.Second)
	defer stop()
	if err := b.timers.Cancel(ctx, dueTopic, delay.TimerID(timerName(id))); err != nil {
		slog.Warn("the schedule will fire, and find the contract ended", "contract", id, "error", err)
	}
}
