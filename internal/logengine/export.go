package logengine

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/shared/concur"
	"github.com/anydelay/anydelay/internal/shared/counts"
	"github.com/anydelay/anydelay/internal/shared/limits"
)

const (
	maxConcurrentTakes           = 4
	maxBatchItems, maxBatchBytes = 1000, 1 << 20
	// maxGatheredBytes bounds the scanned records that wait for their topics' batches to fill.
	maxGatheredBytes = 4 << 20
)

type takeFunc = func(context.Context, driver.Batch) error

// export is one pass of a move. It follows the way of a record, from the ladder through a group's
// backlog to its dead letters, so that one which travels on meanwhile is taken or counted further down.
type export struct {
	backend    *Backend
	began      time.Time
	everything bool
	take       takeFunc

	mu     sync.Mutex // guards topics
	topics map[string]*topicExport
}

// Export implements [driver.Mover].
func (b *Backend) Export(ctx context.Context, topics []string, everything bool, take takeFunc) (map[string]int64, error) {
	turns := concur.NewSemaphore(maxConcurrentTakes)
	x := &export{backend: b, began: time.Now(), everything: everything, topics: map[string]*topicExport{}}
	x.take = func(ctx context.Context, batch driver.Batch) error {
		return turns.Do(ctx, func() error { return take(ctx, batch) })
	}
	for _, topic := range topics {
		x.topics[topic] = x.newTopicExport(topic)
	}
	if err := b.transport.StartRelay(ctx); err != nil {
		return nil, err
	}
	b.CheckTimers()

	unseen, err := b.transport.Sweep(ctx, x.sources(), everything, x.sweepPage)
	if err != nil {
		return nil, err
	}
	if err := x.scan(ctx); err != nil {
		return nil, err
	}
	overdueChecks, err := x.countOverdueChecks(ctx)
	if err != nil {
		return nil, err
	}
	tasks, tasksCtx := errgroup.WithContext(ctx)
	tasks.SetLimit(maxConcurrentTopics)
	for _, t := range x.topics {
		tasks.Go(func() error { return t.exportGroups(tasksCtx) })
	}
	if err := tasks.Wait(); err != nil {
		return nil, err
	}
	return x.left(counts.Add(unseen, overdueChecks)), nil
}

// left takes the count of records whose topics are not known.
func (x *export) left(unseen int64) map[string]int64 {
	left := map[string]int64{}
	if unseen != 0 && x.everything {
		left[""] = unseen
	}
	for topic, t := range x.topics {
		if left[topic] = t.left; unseen != 0 && !x.everything {
			left[topic] = -1
		}
	}
	return left
}

// sources returns the topics on which the records travel.
func (x *export) sources() []string { return append(slices.Collect(maps.Keys(x.topics)), CheckTopic) }

// topic returns nil for one that is not being moved.
func (x *export) topic(name string) *topicExport {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.topics[name] == nil && x.everything && name != CheckTopic && limits.CheckName("topic", name) == nil {
		x.topics[name] = x.newTopicExport(name)
	}
	return x.topics[name]
}

func (x *export) unwrapPage(page []envelope.Record) (map[string][]*scannedRecord, error) {
	return x.backend.unwrapPage(page, func(topic string) bool { return x.topic(topic) != nil })
}

// sweepPage is the [RecordFilter] for a Sweep.
func (x *export) sweepPage(ctx context.Context, page []envelope.Record) ([]bool, error) {
	byTopic, err := x.unwrapPage(page)
	if err != nil {
		return nil, err
	}
	keep := slices.Repeat([]bool{true}, len(page))
	for topic, records := range byTopic {
		gone, err := x.topic(topic).takeScanned(ctx, records, true)
		if err != nil {
			return nil, err
		}
		for _, r := range gone {
			keep[r.index] = false
		}
	}
	return keep, nil
}

// scan takes what a Scan shows, in batches of one topic each.
func (x *export) scan(ctx context.Context) error {
	type batch struct {
		records []*scannedRecord
		bytes   int
	}
	gathered, total, began := map[string]batch{}, 0, time.Now()
	tasks, tasksCtx := errgroup.WithContext(ctx)
	tasks.SetLimit(maxConcurrentTakes)
	flush := func(topic string) {
		full := gathered[topic]
		delete(gathered, topic)
		total -= full.bytes
		tasks.Go(func() error {
			_, err := x.topic(topic).takeScanned(tasksCtx, full.records, false)
			return err
		})
	}
	flushAll := func() {
		for topic := range gathered {
			flush(topic)
		}
	}
	topics, scansLevels := x.sources(), x.backend.config.ScansLevels
	if scansLevels && x.everything {
		topics = nil
	}
	err := x.backend.transport.Scan(tasksCtx, topics, func(_ context.Context, page []envelope.Record) error {
		byTopic, err := x.unwrapPage(page)
		for topic, records := range byTopic {
			for _, r := range records {
				// One that has come due meanwhile still counts: it could be retried before its group's backlog is counted.
				if !scansLevels && !r.isAhead(began) {
					continue
				}
				r.Payload = slices.Clone(r.Payload) // or it would keep all that was read with it
				size, b := scannedRecordBytes+len(r.Payload), gathered[topic]
				gathered[topic], total = batch{append(b.records, r), b.bytes + size}, total+size
				if len(b.records)+1 == maxBatchItems {
					flush(topic)
				}
			}
		}
		if total > maxGatheredBytes {
			flushAll()
		}
		if tasksCtx.Err() != nil {
			return tasksCtx.Err()
		}
		return err
	})
	if err == nil {
		flushAll()
	}
	if failure := tasks.Wait(); failure != nil {
		return failure
	}
	return err
}

// scannedRecordBytes is about the size of a [scannedRecord] without its payload.
const scannedRecordBytes = 300

// countOverdueChecks counts the timers that wait for a checker, of which the scan leaves out those that are overdue themselves.
func (x *export) countOverdueChecks(ctx context.Context) (int64, error) {
	groups, err := x.backend.transport.Groups(ctx, CheckTopic)
	if err != nil || groups[checkGroup] == nil {
		return 0, err
	}
	backlog, err := x.backend.transport.Backlog(ctx, CheckTopic, groups[checkGroup], func(_ context.Context, page []envelope.Record) ([]bool, error) {
		byTopic, err := x.unwrapPage(page)
		keep := make([]bool, len(page))
		for _, records := range byTopic {
			for _, r := range records {
				keep[r.index] = !r.isAhead(time.Now())
			}
		}
		return keep, err
	})
	return backlog.Unfinished, err
}

// takeItems hands over items in as many batches as the bounds require, and calls taken with the range of each.
func (x *export) takeItems(ctx context.Context, topic string, checked time.Time, items []driver.Item, taken func(from, to int) error) error {
	for from := 0; from < len(items); {
		to, bytes := from+1, len(items[from].Payload)
		for ; to < len(items) && to-from < maxBatchItems && bytes+len(items[to].Payload) <= maxBatchBytes; to++ {
			bytes += len(items[to].Payload)
		}
		if err := x.take(ctx, driver.Batch{Topic: topic, Checked: checked, Items: items[from:to:to]}); err != nil {
			return err
		}
		if err := taken(from, to); err != nil {
			return err
		}
		from = to
	}
	return nil
}
