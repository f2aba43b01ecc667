package kafka

import (
	"bytes"
	"cmp"
	"container/heap"
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/anydelay/anydelay/backends/kafka/internal/group"
	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
	"github.com/anydelay/anydelay/internal/logengine"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/shared/concur"
)

// Before a partition moves, its handlers get finishTimeout to end by themselves,
// and then releaseTimeout to be told that their claims are lost and to hand them back.
const finishTimeout, releaseTimeout = time.Second, 1500 * time.Millisecond

// entry is a [logengine.Delivery]: a record of a ready topic, from when it is read until it is settled.
type entry struct {
	record    envelope.Record
	partition *readyPartition
	offset    int64
	// redelivered is set if an earlier owner of the partition may have died while it held the record.
	redelivered bool
}

func (e *entry) Record() *envelope.Record { return &e.record }

func (e *entry) Redelivered() (redelivered, maybeReleased bool) { return e.redelivered, false }

func (e *entry) State() logengine.State {
	switch {
	case e.partition.cursor.State() == logengine.Lost:
		return logengine.Lost
	case e.partition.revoking.Load():
		return logengine.Revoking
	}
	return logengine.Held
}

// readyPartition is a receiver's [group.Processor] for one partition.
//
// Each of its entries is queued in the receiver, held by the engine, or settled, and Release
// queues a held one again. Once the cursor is no longer owned, an entry that leaves the queue
// is withheld, and goes to the next owner. receiver.mu guards the queue, buffered and withheld.
type readyPartition struct {
	receiver *receiver
	cursor   *group.Cursor
	held     atomic.Int64
	revoking atomic.Bool // set finishTimeout after the cursor is revoked

	buffered logengine.Backpressure
	withheld []*entry
}

func (p *readyPartition) Process(ctx context.Context, records []wire.Record) (int, error) {
	isOurs := p.receiver.group.selector()
	entries, redeliveredBelow := make([]*entry, 0, len(records)), p.cursor.RedeliveredBelow()
	taken, err := p.receiver.transport.decodeAll(ctx, p.cursor, records, func(r wire.Record, record *envelope.Record) {
		if isOurs(record) {
			record.Payload = bytes.Clone(record.Payload) // or one slow handler would keep a whole fetch in memory
			entries = append(entries, &entry{*record, p, r.Offset, r.Offset < redeliveredBelow})
		} else {
			p.cursor.Settle(r.Offset)
		}
	})

	p.receiver.mu.Lock()
	defer p.receiver.mu.Unlock()
	for _, e := range entries {
		p.enqueue(e)
	}
	return taken, err
}

func (p *readyPartition) enqueue(e *entry) {
	heap.Push(&p.receiver.queue, heapItem{e.record.At.UnixMilli(), e.offset, e})
	if p.buffered.Add(len(e.record.Payload)) {
		p.cursor.Pause()
	}
	p.receiver.wake.Raise()
}

// hold takes an entry that has left the queue, and reports whether the engine may have it.
func (p *readyPartition) hold(e *entry) bool {
	if p.buffered.Remove(len(e.record.Payload)) {
		p.cursor.Resume()
	}
	p.held.Add(1) // before the check, or Revoke could miss it
	if !p.cursor.Owned() {
		p.held.Add(-1)
		p.withheld = append(p.withheld, e)
		return false
	}
	return true
}

func (p *readyPartition) Revoke(ctx context.Context) {
	p.awaitHeld(ctx, finishTimeout)
	p.revoking.Store(true)
	p.awaitHeld(ctx, releaseTimeout)
	// While the partition is left in use, its next owner takes all that it finds for redelivered.
	if movedRedelivered := p.closeGaps(ctx); p.held.Load() == 0 && !movedRedelivered {
		p.cursor.EndUse()
	}
}

func (p *readyPartition) awaitHeld(ctx context.Context, timeout time.Duration) {
	for began := time.Now(); p.held.Load() > 0 && time.Since(began) <= timeout && ctx.Err() == nil; {
		concur.Sleep(ctx, 10*time.Millisecond)
	}
}

// closeGaps is for a partition whose settled offsets are too scattered for a commit to list, so that the
// next owner would repeat some. It writes the unsettled records among them again, for this group alone, and settles them.
// It reports whether any of them was redelivered, which its copy does not show.
func (p *readyPartition) closeGaps(ctx context.Context) (movedRedelivered bool) {
	r := p.receiver
	from, to := p.cursor.Scattered()
	r.mu.Lock()
	entries := p.withheld
	r.queue = slices.DeleteFunc(r.queue, func(item heapItem) bool {
		if item.entry.partition == p {
			entries = append(entries, item.entry)
		}
		return item.entry.partition == p
	})
	heap.Init(&r.queue)
	p.withheld = nil
	r.mu.Unlock()

	entries = slices.DeleteFunc(entries, func(e *entry) bool { return e.offset < from || e.offset >= to })
	records := make([]envelope.Record, len(entries))
	for i, e := range entries {
		records[i], records[i].Group = e.record, r.group.Address()
	}
	var failure error
	for i, write := range r.transport.sendRecords(ctx, records, wire.AllReplicas) {
		err := write.Wait(ctx)
		if failure = cmp.Or(failure, err); err == nil {
			p.cursor.Settle(entries[i].offset)
		}
	}
	if failure != nil {
		r.transport.logger.Warn("could not hand over a partition exactly; recent messages may come again", "partition", p.cursor.String(), "error", failure)
	}
	return slices.ContainsFunc(entries, func(e *entry) bool { return e.redelivered })
}

// heapItem is an entry with its sort keys, so that comparing follows no pointer.
type heapItem struct {
	at, offset int64
	entry      *entry
}

// entryHeap has the entry that comes due first on top.
type entryHeap []heapItem

func (h entryHeap) Len() int      { return len(h) }
func (h entryHeap) Swap(a, b int) { h[a], h[b] = h[b], h[a] }
func (h *entryHeap) Push(q any)   { *h = append(*h, q.(heapItem)) }

func (h entryHeap) Less(a, b int) bool {
	return h[a].at < h[b].at || h[a].at == h[b].at && h[a].offset < h[b].offset
}

func (h *entryHeap) Pop() any {
	last := len(*h) - 1
	q := (*h)[last]
	(*h)[last], *h = heapItem{}, (*h)[:last]
	return q
}
