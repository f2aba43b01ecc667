package main

import (
	"context"
	"log/slog"
	"time"

	"github.com/anydelay/anydelay/delay/cron"
)

// stuckAfter is how long after its due time a transfer is presumed to have lost
// its message. Presuming so wrongly costs a duplicate, and nothing else.
const stuckAfter = time.Minute

// serveSweep runs on every replica. Each shard of a sweep goes to one of them.
func (b *bank) serveSweep(ctx context.Context, client cron.Client, spec string) error {
	return cron.Serve(ctx, client, cron.Job{Name: "transfers.sweep", Spec: spec, Shards: 4}, b.sweep)
}

// sweep sends again a shard's failed transfers, and those that are stuck. It
// keeps no state of its own, so a crash or an overlapping run does no harm.
func (b *bank) sweep(ctx context.Context, run cron.Run) error {
	if time.Since(run.Due) > time.Minute {
		return nil // runs pile up in an outage, and one fresh run does the work of them all
	}
	unfinished, err := collect(ctx, b.db, func(t *unfinishedTransfer) []any { return []any{&t.Contract, &t.Due, &t.unopened} }, `
		SELECT contract, due, FALSE FROM transfers
		WHERE contract % ?1 = ?2 AND status != 'booked' AND (status = 'failed' OR due < ?3)
		UNION ALL
		SELECT id, next_due, TRUE FROM contracts WHERE id % ?1 = ?2 AND active AND next_due < ?3`,
		run.Shards, run.Shard, run.Due.Add(-stuckAfter).Unix())
	if err != nil {
		return err
	}
	for _, t := range unfinished {
		if err := b.finish(ctx, t); ctx.Err() != nil {
			return ctx.Err()
		} else if err != nil {
			slog.Warn("left for the next sweep", "contract", t.Contract, "due", t.Due, "error", err)
		}
	}
	return nil
}

type unfinishedTransfer struct {
	transfer
	unopened bool // so its contract may have no schedule
}

// finish advances a transfer directly. If it were published instead, then while Kafka
// is down every sweep would add a copy that keeps retrying.
func (b *bank) finish(ctx context.Context, t unfinishedTransfer) error {
	c, err := b.advance(ctx, t.transfer)
	if err != nil || !t.unopened || !c.Active {
		return err
	}
	schedule, err := c.schedule(c.ID)
	if err != nil {
		return err
	}
	return b.timers.Publish(ctx, dueTopic, schedule)
}
