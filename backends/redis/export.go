package redis

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/concur"
)

const (
	exportBytes       = 1 << 20
	concurrentExports = 4
	// finishGrace is how long a batch may take to be removed or released after the context has ended.
	finishGrace = time.Second
)

type takeFunc = func(context.Context, driver.Batch) error

func (b *backend) Export(ctx context.Context, topics []string, everything bool, take takeFunc) (map[string]int64, error) {
	if everything {
		all, err := b.Topics(ctx)
		if err != nil {
			return nil, err
		}
		topics = slices.Concat(topics, all)
	}
	left := map[string]int64{}
	for _, topic := range slices.Compact(slices.Sorted(slices.Values(topics))) {
		err := b.exportTopic(ctx, topic, take)
		if err == nil {
			_, left[topic], err = b.inspect(ctx, topic)
		}
		if err != nil {
			return nil, err
		}
	}
	return left, nil
}

// exportSource is one of the sources of scripts/export_read.lua.
type exportSource struct {
	backend            *backend
	topic, group, name string
}

// exportTopic finishes each source before the next, since an ID can be in only one batch at a time.
func (b *backend) exportTopic(ctx context.Context, topic string, take takeFunc) error {
	for _, name := range []string{"scheduled", "kept"} {
		if err := (exportSource{b, topic, "", name}).export(ctx, take); err != nil {
			return err
		}
	}
	if err := b.prepareExport(ctx, topic); err != nil {
		return err
	}
	groups, err := b.Groups(ctx, topic)
	if err != nil {
		return err
	}
	for _, group := range slices.Sorted(maps.Keys(groups)) {
		for _, name := range []string{"queue", "dead"} {
			if err := (exportSource{b, topic, group, name}).export(ctx, take); err != nil {
				return err
			}
		}
	}
	return nil
}

// prepareExport puts what is due into the groups' queues, which no consumer may be there to do.
func (b *backend) prepareExport(ctx context.Context, topic string) error {
	for horizon := any(""); horizon != int64(0); {
		var err error
		args := append(scriptArgs(2), horizon, b.topics.get(topic).batchSize(maxBatch))
		if horizon, err = b.run(ctx, exportPrepareScript, topic, "", args); err != nil {
			return err
		}
	}
	return nil
}

// export reads a batch only once take can start on it, so that its hold is not spent waiting.
func (s exportSource) export(ctx context.Context, take takeFunc) error {
	var running sync.WaitGroup
	var mu sync.Mutex
	var firstErr error
	// failed keeps the first error, and reports whether there has been one.
	failed := func(err error) bool {
		mu.Lock()
		defer mu.Unlock()
		firstErr = cmp.Or(firstErr, err)
		return firstErr != nil
	}
	slots := make(chan struct{}, concurrentExports)
	for from, more := (cursor{}), true; more; more = from != (cursor{}) {
		if slots <- struct{}{}; failed(ctx.Err()) {
			break
		}
		batch, err := s.read(ctx, from)
		if errors.Is(err, driver.ErrNoGroup) {
			break // it has been deleted
		}
		if err != nil {
			failed(err)
			break
		}
		from = batch.next
		running.Go(func() {
			defer func() { <-slots }()
			taken := false
			if len(batch.Items) > 0 && !failed(ctx.Err()) {
				err := take(ctx, batch.Batch)
				failed(err)
				taken = err == nil
			}
			failed(s.finish(ctx, batch, taken))
		})
	}
	running.Wait()
	return firstErr
}

type exportBatch struct {
	driver.Batch
	label   string
	ids     []byte   // of the items, packed
	foreign []string // the entries that are no messages
	next    cursor
}

func (s exportSource) read(ctx context.Context, from cursor) (*exportBatch, error) {
	b := s.backend
	batch := &exportBatch{Batch: driver.Batch{Topic: s.topic, Checked: time.Now()}}
	args := append(scriptArgs(6), s.name, from.score, from.member, b.topics.get(s.topic).batchSize(maxBatch), exportBytes, randomName())
	// A reply that is given up on would leave its messages held.
	ctx, release := concur.WithGrace(ctx, finishGrace)
	defer release()
	reply, err := b.run(ctx, exportReadScript, s.topic, s.group, args)
	if err != nil {
		return nil, err
	}
	fields, _ := reply.([]any)
	if len(fields) != 4 {
		return nil, errBadReply
	}
	page, err := parseEntries(fields[2])
	batch.next, batch.label = parseCursor(fields[0]), textAt(fields, 1)
	batch.Items = make([]driver.Item, 0, len(page.members))
	stamps := []byte(textAt(fields, 3))
	for i := range page.members {
		p, sound := page.pending(i, s.group, batch.Checked)
		if !sound {
			batch.foreign = append(batch.foreign, page.member(i))
			continue
		}
		item := driver.Item{Pending: p, Stamp: stampAt(stamps, i)}
		if s.name == "dead" {
			// A letter whose entry in failures is damaged must still arrive as one.
			item.FailedAt, item.Note = cmp.Or(page.failure(i).at, p.At), nil
		}
		batch.Items, batch.ids = append(batch.Items, item), append(batch.ids, p.ID[:]...)
	}
	return batch, err
}

// finish removes a batch that was taken, and otherwise releases it. If that fails, its hold runs out.
func (s exportSource) finish(ctx context.Context, batch *exportBatch, taken bool) error {
	ctx, release := concur.WithGrace(ctx, finishGrace)
	defer release()
	run := func(action string, ids any) error {
		_, err := s.backend.run(ctx, exportFinishScript, s.topic, s.group, append(scriptArgs(4), s.name, batch.label, action, ids))
		return err
	}
	if len(batch.ids) > 0 {
		action := "release"
		if taken {
			action = "remove"
		}
		if err := run(action, batch.ids); err != nil {
			return err
		}
	}
	for _, member := range batch.foreign {
		if err := run("foreign", member); err != nil {
			return err
		}
	}
	if len(batch.foreign) > 0 {
		s.backend.logForeign(s.topic, len(batch.foreign))
	}
	return nil
}
