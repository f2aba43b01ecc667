package redis

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

// maxGroupImport keeps a script for one group, with its five arguments for each item, within maxSteps' limit.
const maxGroupImport = 500

// destination is where an imported item goes.
type destination struct {
	group string // or "" for all
	dead  bool
}

func (b *backend) Import(ctx context.Context, topic string, since time.Time, items []driver.Item) error {
	var destinations []destination
	var groups []string
	parts := map[destination][]*driver.Item{}
	for i := range items {
		item := &items[i]
		to := destination{item.Group, item.Group != "" && !item.FailedAt.IsZero()}
		if parts[to] == nil {
			destinations, groups = append(destinations, to), append(groups, to.group)
		}
		parts[to] = append(parts[to], item)
	}
	// Every script checks all the groups, so that the first stores nothing if one is missing.
	needed := strings.Join(groups, " ")
	for _, to := range destinations {
		most := maxBatch
		if to.group != "" {
			most = maxGroupImport
		}
		for part := range slices.Chunk(parts[to], b.topics.get(topic).batchSize(most)) {
			if _, err := b.write(ctx, importScript, topic, to.group, importArgs(since, needed, to, part)); err != nil {
				return err
			}
		}
	}
	return nil
}

func importArgs(since time.Time, groups string, to destination, items []*driver.Item) []any {
	var stamps, timers []byte
	hasTimers := slices.ContainsFunc(items, func(item *driver.Item) bool { return item.Timer != driver.ID{} })
	for _, item := range items {
		if stamps = appendStamp(stamps, item.Stamp); hasTimers {
			timers = append(timers, item.Timer[:]...)
		}
	}
	args := append(scriptArgs(6+5*len(items)),
		since.UnixMicro(), appendStamp(nil, driver.Stamp{Clock: since.UnixNano()}), groups, to.dead, stamps, timers)
	// The IDs are copied because the call may still be running when the caller reuses items.
	ids, now := make([]driver.ID, len(items)), time.Now()
	for i, item := range items {
		ids[i] = item.ID
		if due := item.ID.Due().UnixMicro(); to.group == "" {
			args = append(args, ids[i][:], due, item.Payload)
		} else {
			failure, note := attemptOf(item, now)
			args = append(args, ids[i][:], max(due, item.At.UnixMicro()), item.Payload, failure, note)
		}
	}
	return args
}

// attemptOf returns a group's item as entries for failures and notes. A first attempt that is due needs neither.
func attemptOf(item *driver.Item, now time.Time) (failure, note string) {
	if !item.FailedAt.IsZero() {
		return failureInfo{item.Failures, item.FailedAt, item.Error}.String(), ""
	}
	at := item.ID.Due()
	if item.At.After(at) {
		at = item.At
	} else if item.Failures == 0 && item.Error == "" && len(item.Note) == 0 && !at.After(now) {
		return "", ""
	}
	return failureInfo{item.Failures, at, item.Error}.String(), formatNote(item.Note)
}
