package doctest

// The manual's recipes, word for word.

import (
	"context"
	"database/sql"
	"errors"
	"time"

	"github.com/anydelay/anydelay/delay"
)

// placeOrder may be repeated after an error or a crash.
func placeOrder(ctx context.Context, db *sql.DB, p delay.DelayPublisher, order string) error {
	timeout := delay.After(30*time.Minute, nil)
	_, err := db.ExecContext(ctx, `INSERT INTO orders (id, state, timeout) VALUES ($1, 'draft', $2)
		ON CONFLICT (id) DO UPDATE SET timeout = $2 WHERE orders.state = 'draft'`, order, timeout.ID)
	if err != nil {
		return err
	}
	if err := p.Publish(ctx, "orders.timeout", timeout); err != nil {
		return err
	}
	err = db.QueryRowContext(ctx, `UPDATE orders SET state = 'unpaid'
		WHERE id = $1 AND timeout = $2 AND state = 'draft' RETURNING id`, order, timeout.ID).Scan(&order)
	if errors.Is(err, sql.ErrNoRows) {
		return errors.New("the order has expired, or another call has placed it")
	}
	return err
}

func expireOrder(ctx context.Context, db *sql.DB, d delay.Delivery) error {
	_, err := db.ExecContext(ctx, `UPDATE orders SET state = 'expired' WHERE timeout = $1 AND state IN ('draft', 'unpaid')`, d.ID)
	return err
}
