package memory

import (
	"container/heap"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

// entry is a topic's or a group's copy of a record.
type entry struct {
	driver.Record
	at        time.Time // when it is due, or retried
	failures  int
	lastError string
	note      []byte
	heapIndex int // in its dueQueue

	// These say who holds the entry, while it is claimed.
	holder *subscription
	claim  *driver.Claim
}

// dueQueue is a min-heap of entries by time, which can also remove one by ID.
type dueQueue struct {
	entries []*entry
	byID    map[driver.ID]*entry
}

func newQueue() *dueQueue { return &dueQueue{byID: map[driver.ID]*entry{}} }

func (q *dueQueue) put(e *entry) { heap.Push(q, e) }

func (q *dueQueue) remove(id driver.ID) {
	if e := q.byID[id]; e != nil {
		heap.Remove(q, e.heapIndex)
	}
}

// popDue removes the first entry if it is due.
func (q *dueQueue) popDue(now time.Time) *entry {
	if len(q.entries) == 0 || q.entries[0].at.After(now) {
		return nil
	}
	return heap.Pop(q).(*entry)
}

// untilFirst returns the time until the first entry is due, at most limit.
func (q *dueQueue) untilFirst(now time.Time, limit time.Duration) time.Duration {
	if len(q.entries) == 0 {
		return limit
	}
	return min(q.entries[0].at.Sub(now), limit)
}

func (q *dueQueue) countDue(now time.Time) int {
	count := 0
	for _, e := range q.entries {
		if !e.at.After(now) {
			count++
		}
	}
	return count
}

func (q *dueQueue) Len() int           { return len(q.entries) }
func (q *dueQueue) Less(a, b int) bool { return q.entries[a].at.Before(q.entries[b].at) }

func (q *dueQueue) Swap(a, b int) {
	q.entries[a], q.entries[b] = q.entries[b], q.entries[a]
	q.entries[a].heapIndex, q.entries[b].heapIndex = a, b
}

func (q *dueQueue) Push(x any) {
	e := x.(*entry)
	e.heapIndex = len(q.entries)
	q.entries = append(q.entries, e)
	q.byID[e.ID] = e
}

func (q *dueQueue) Pop() any {
	last := len(q.entries) - 1
	e := q.entries[last]
	q.entries[last], q.entries = nil, q.entries[:last]
	delete(q.byID, e.ID)
	return e
}
