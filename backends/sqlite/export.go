package sqlite

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/concur"
)

const (
	// exportHorizon is longer than take may last. It is the lease of Export's claims, and
	// a message that is due within it is left until it can be claimed for each group.
	exportHorizon = 15 * time.Second
	// maxExporting is how many batches are with take at once.
	maxExporting = 4
	// finishTimeout is how long the outcome of a batch waits for the write lock once the call's context has ended.
	finishTimeout = time.Second

	// countDeliveries leaves out the claims on messages that are not yet due, which are counted as such.
	countDeliveries = `
		SELECT count(*) FROM anydelay_deliveries d INDEXED BY anydelay_deliveries_by_time WHERE grp = ?1 AND topic = ?2
		AND (id <= ?3 OR NOT EXISTS (SELECT 1 FROM anydelay_messages WHERE topic = d.topic AND id = d.id))`
)

// export is one pass over one topic.
type export struct {
	backend *backend
	topic   string
	take    func(context.Context, driver.Batch) error
	owner   int64 // of its row in anydelay_exports

	slots   concur.Semaphore
	taking  sync.WaitGroup
	writing concur.Semaphore // so that a consumer waits behind one of its transactions, not five

	mu  sync.Mutex
	err error // the first; guarded by mu
}

func (b *backend) Export(ctx context.Context, topics []string, everything bool, take func(context.Context, driver.Batch) error) (map[string]int64, error) {
	if everything {
		all, err := b.Topics(ctx)
		if err != nil {
			return nil, err
		}
		topics = slices.Concat(topics, all)
	}
	left := map[string]int64{}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(topics))) {
		x := &export{backend: b, topic: name, take: take, owner: newOwner(), slots: concur.NewSemaphore(maxExporting), writing: concur.NewSemaphore(1)}
		if err := x.run(ctx); err != nil {
			return nil, err
		}
		err := b.count(ctx, name, func(n *counter) {
			left[name] = n.scheduled() + n.kept()
			for _, g := range n.topic.groups {
				left[name] += n.backlog(g) + n.count(countDeliveries, g.key, n.topic.key, lastID(n.now))
			}
		})
		if err != nil {
			return nil, err
		}
	}
	if err := b.db.sync(); err != nil {
		return nil, err
	}
	return left, nil
}

func (x *export) run(ctx context.Context) error {
	groups, err := x.backend.Groups(ctx, x.topic)
	if err != nil {
		return err
	}
	began := lastID(x.backend.now())
	if len(groups) == 0 {
		x.drain(ctx, x.write, x.addKept)
		x.taking.Wait()
		x.fail(x.finish(ctx, x.releaseKept))
	} else {
		x.drain(ctx, x.write, (*exportBatch).addDeliveries)
	}
	for name := range groups {
		x.drain(ctx, x.write, func(batch *exportBatch, c *conn, t topic, _ row) error { return batch.addBacklog(c, t, name, began) })
	}
	x.drain(ctx, x.read, (*exportBatch).addScheduled)
	x.taking.Wait()
	if err = x.failure(); err != nil {
		x.backend.db.file.notifier.notify(x.backend.namespace, x.topic) // of what was released
	}
	return err
}

// fillFunc adds to a batch what comes after the last row of the previous one, which is nil at first.
type fillFunc func(batch *exportBatch, c *conn, t topic, after row) error

type transactFunc func(context.Context, func(*conn) error) error

// drain starts take on batch after batch, until one is not full or anything has failed.
func (x *export) drain(ctx context.Context, transact transactFunc, fill fillFunc) {
	for after, more := row(nil), true; more; {
		// The slot comes first, so that a batch's time runs only while take has it.
		if err := x.slots.Acquire(ctx); err != nil {
			x.fail(err)
			return
		}
		batch, err := x.nextBatch(ctx, transact, fill, after)
		if err != nil {
			x.slots.Release()
			x.fail(err)
			return
		}
		after, more = batch.last, batch.full
		x.taking.Go(func() {
			defer x.slots.Release()
			x.handOver(ctx, batch)
		})
	}
}

func (x *export) nextBatch(ctx context.Context, transact transactFunc, fill fillFunc, after row) (batch *exportBatch, err error) {
	if err := x.failure(); err != nil {
		return nil, err
	}
	read := func(limit int) error {
		checked := time.Now() // before the snapshot
		return transact(ctx, func(c *conn) error {
			batch = &exportBatch{Batch: driver.Batch{Topic: x.topic, Checked: checked}, owner: newOwner(), now: x.backend.now(), rowsLeft: limit}
			t, err := x.backend.findTopic(c, x.topic)
			if t.key == 0 || err != nil {
				return err
			}
			if err := fill(batch, c, t, after); err != nil {
				return err
			}
			return batch.addStamps(c, x.backend)
		})
	}
	limit := x.backend.db.deletionLimit()
	err = read(limit)
	for limit /= 2; isFull(err) && limit > 0; limit /= 2 {
		err = read(limit)
	}
	return batch, err
}

// handOver gives a batch to take, and then removes it or, if take has failed, releases it.
func (x *export) handOver(ctx context.Context, batch *exportBatch) {
	err := x.setAside(ctx, batch.damaged) // first, since removing the batch's range would delete them
	if len(batch.Items) == 0 {
		x.fail(err)
		return
	}
	if err == nil {
		// The items are needed afterwards, and take may change them.
		err = x.take(ctx, driver.Batch{Topic: x.topic, Checked: batch.Checked, Items: slices.Clone(batch.Items)})
	}
	x.fail(err)
	x.fail(splitWhenFull(batch.sources, func(part []source) error {
		return x.finish(ctx, func(c *conn, t topic) error {
			if err != nil {
				return t.release(c, batch.owner, part)
			}
			return x.remove(c, t, batch.owner, part)
		})
	}))
}

func (x *export) setAside(ctx context.Context, damaged row) error {
	if len(damaged) == 0 {
		return nil
	}
	if err := x.finish(ctx, func(c *conn, t topic) error { return t.setAside(c, damaged) }); err != nil {
		return err
	}
	x.backend.logDamaged(x.topic, damaged)
	return nil
}

// read runs beside the writes, but not on a nearly full disk: there each write needs a checkpoint, which a reader prevents.
func (x *export) read(ctx context.Context, query func(*conn) error) error {
	read := func() error { return x.backend.db.read(ctx, query) }
	if x.backend.db.nearlyFull() {
		return x.writing.Do(ctx, read)
	}
	return read()
}

func (x *export) write(ctx context.Context, change func(*conn) error) error {
	return x.writing.Do(ctx, func() error { return x.backend.db.write(ctx, change) })
}

// finish writes even if the context has ended, so that stopping a move leaves no duplicates and delays nothing.
func (x *export) finish(ctx context.Context, change func(*conn, topic) error) error {
	onTopic := func(c *conn) error {
		t, err := x.backend.findTopic(c, x.topic)
		if t.key == 0 || err != nil {
			return err
		}
		return change(c, t)
	}
	err := x.write(ctx, onTopic)
	if err == nil || ctx.Err() == nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), finishTimeout)
	defer cancel()
	return x.write(ctx, onTopic)
}

func (x *export) fail(err error) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.err == nil {
		x.err = err
	}
}

func (x *export) failure() error {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.err
}
