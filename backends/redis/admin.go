package redis

import (
	"context"
	"iter"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/tally"
)

// A page of dead letters.
const (
	deadPageSize  = 200
	deadPageBytes = 1 << 20
)

func (b *backend) Stats(ctx context.Context, topic string) (driver.Stats, error) {
	reply, err := b.run(ctx, statsScript, topic, "", scriptArgs(0))
	if err != nil {
		return driver.Stats{}, err
	}
	counts, _ := reply.([]any)
	if len(counts) != 3 {
		return driver.Stats{}, errBadReply
	}
	stats := driver.Stats{Scheduled: numberAt(counts, 0), Kept: numberAt(counts, 1)}
	groups, _ := counts[2].([]any)
	for _, group := range groups {
		fields, _ := group.([]any)
		stats.Groups = append(stats.Groups, driver.GroupStats{
			Name: textAt(fields, 0), Due: numberAt(fields, 1), Dead: numberAt(fields, 2), Retrying: numberAt(fields, 3),
		})
	}
	return stats, nil
}

func (b *backend) DeadLetters(ctx context.Context, topic, group string) iter.Seq2[driver.DeadLetter, error] {
	return func(yield func(driver.DeadLetter, error) bool) {
		for from := "-"; ; {
			page, err := b.deadPage(ctx, topic, group, from)
			if err != nil {
				yield(driver.DeadLetter{}, err)
				return
			}
			for i := range page.members {
				record, isID := page.record(i)
				failure := page.failure(i)
				letter := driver.DeadLetter{Record: record, Failures: failure.failures, Error: failure.reason, FailedAt: failure.at}
				if isID && !yield(letter, nil) {
					return
				}
			}
			if len(page.members) == 0 {
				return
			}
			next := "(" + page.member(len(page.members)-1)
			if from != "-" && next <= from {
				return // BYLEX needs equal scores. An entry that another program wrote broke that, and paging would loop.
			}
			from = next
		}
	}
}

func (b *backend) deadPage(ctx context.Context, topic, group, from string) (entries, error) {
	reply, err := b.run(ctx, listDeadScript, topic, group, append(scriptArgs(3), from, deadPageSize, deadPageBytes))
	if err != nil {
		return entries{}, err
	}
	return parseEntries(reply)
}

func (b *backend) Redrive(ctx context.Context, topic, group string, ids []driver.ID) (int, error) {
	return b.redriveOrDiscard(ctx, topic, group, "redrive", ids)
}

func (b *backend) Discard(ctx context.Context, topic, group string, ids []driver.ID) (int, error) {
	return b.redriveOrDiscard(ctx, topic, group, "discard", ids)
}

// redriveOrDiscard asks the server even with no IDs, to learn whether the group exists.
func (b *backend) redriveOrDiscard(ctx context.Context, topic, group, action string, ids []driver.ID) (int, error) {
	total := 0
	for {
		size := min(len(ids), b.topics.get(topic).batchSize(maxBatch))
		args := append(scriptArgs(3), action, packIDs(ids[:size]), time.Now().UnixMicro())
		reply, err := b.run(ctx, redriveOrDiscardScript, topic, group, args)
		found, _ := reply.(int64)
		total += int(found)
		tally.Add(ctx, int(found))
		if ids = ids[size:]; err != nil || len(ids) == 0 {
			return total, err
		}
	}
}

// Purge is one atomic script, so it needs no clock and does not wait.
func (b *backend) Purge(ctx context.Context, topic string) error {
	_, err := b.write(ctx, purgeScript, topic, "", append(scriptArgs(2), b.name, b.purges.Add(1)))
	return err
}

func (b *backend) DeleteGroup(ctx context.Context, topic, group string) error {
	if _, err := b.run(ctx, deleteGroupScript, topic, group, scriptArgs(0)); err != nil {
		return err
	}
	return b.purgeGroup(ctx, topic, group)
}

// purgeGroup empties a deleted group's keys, in several scripts so that it does not block the server.
func (b *backend) purgeGroup(ctx context.Context, topic, group string) error {
	for {
		more, err := b.run(ctx, purgeGroupScript, topic, group, append(scriptArgs(1), b.topics.get(topic).batchSize(maxBatch)))
		if err != nil || more != int64(1) {
			return err
		}
	}
}

func (b *backend) CreateGroup(ctx context.Context, topic, group string) error {
	return b.ensureGroup(ctx, topic, group, func() (any, error) {
		return b.write(ctx, createGroupScript, topic, group, append(scriptArgs(1), b.durability != nil))
	})
}

// createGroup is CreateGroup for a consumer, which never waits for replicas or the disk.
func (b *backend) createGroup(ctx context.Context, topic, group string) error {
	return b.ensureGroup(ctx, topic, group, func() (any, error) {
		return b.run(ctx, createGroupScript, topic, group, append(scriptArgs(1), false))
	})
}

// ensureGroup runs the script that creates a group, after finishing any deletion that was interrupted.
func (b *backend) ensureGroup(ctx context.Context, topic, group string, create func() (any, error)) error {
	for {
		joined, err := create()
		if err != nil || joined != int64(0) {
			return err
		}
		if err := b.purgeGroup(ctx, topic, group); err != nil {
			return err
		}
	}
}
