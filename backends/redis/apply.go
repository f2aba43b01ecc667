package redis

import (
	"context"
	"slices"

	"github.com/anydelay/anydelay/delay/driver"
)

// Identity is a random name that the namespace keeps, since a server's own ID changes with a restart or a failover.
func (b *backend) Identity(ctx context.Context) (string, error) {
	if b.evictsExpiring.Load() {
		b.logger.Warn("if Redis fills up during a move, it may evict stamps, and a cancelled message may then be moved: " +
			"set maxmemory-policy to noeviction")
	}
	return await(ctx, b, func() (string, error) {
		return identityScript.Run(ctx, b.client, []string{identityKey(b.topics.namespace)}, randomName()).Text()
	})
}

func (b *backend) Apply(ctx context.Context, topic string, c driver.Change) error {
	for _, keys := range batches(b, topic, c.Replace) {
		if err := b.apply(ctx, applyScript, topic, "replace", c.Stamp, keys, nil); err != nil {
			return err
		}
	}
	for _, keys := range batches(b, topic, c.Cancel) {
		if err := b.apply(ctx, applyScript, topic, "cancel", c.Stamp, keys, nil); err != nil {
			return err
		}
	}
	for _, records := range batches(b, topic, c.Put) {
		keys, args := make([]driver.ID, len(records)), make([]any, 0, 3*len(records))
		for i, record := range records {
			if keys[i] = record.Timer; record.Timer == (driver.ID{}) {
				keys[i] = record.ID
			}
			args = append(args, record.ID[:], record.ID.Due().UnixMicro(), record.Payload)
		}
		if err := b.apply(ctx, applyPutScript, topic, "put", c.Stamp, keys, args); err != nil {
			return err
		}
	}
	return nil
}

// apply runs a script until it has visited the earlier versions of the timers among the keys.
func (b *backend) apply(ctx context.Context, script *script, topic, action string, stamp driver.Stamp, keys []driver.ID, records []any) error {
	for from := ""; ; {
		own := []any{action, appendStamp(nil, stamp), packIDs(keys), b.topics.get(topic).batchSize(maxBatch), from}
		reply, err := b.write(ctx, script, topic, "", slices.Concat(scriptArgs(0), own, records))
		next, _ := reply.([]any)
		if from = textAt(next, 0); err != nil || from == "" {
			return err
		}
	}
}
