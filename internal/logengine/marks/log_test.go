package marks

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"log/slog"
	"sort"
	"sync"
	"testing"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	_ "github.com/anydelay/anydelay/internal/testkit/seeded"
)

const (
	day  = 24 * time.Hour
	year = 365 * day
	keep = 14 * day
)

var errCut = errors.New("connection cut")

// memoryLog is a topic's logs, with a clock of its own and retention to the nanosecond.
type memoryLog struct {
	mu    sync.Mutex
	time  time.Time // zero for the real time
	tiers [Tiers][]storedRecord

	labelled map[string]*memoryLog
	clock    *memoryLog // of a labelled log

	appendTakes  time.Duration
	appendFails  [Tiers]bool
	cutReadAfter int // records; 0 for never

	reads, visits [Tiers]int
}

type storedRecord struct {
	at   time.Time
	data []byte
}

func newLog() *memoryLog { return &memoryLog{time: time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)} }

// Marks gives each other label a log of its own, on the same clock.
func (l *memoryLog) Marks(label string) Log {
	if label == "" {
		return l
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.labelled[label] == nil {
		if l.labelled == nil {
			l.labelled = map[string]*memoryLog{}
		}
		l.labelled[label] = &memoryLog{clock: l}
	}
	return l.labelled[label]
}

func (l *memoryLog) now() time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.nowLocked()
}

func (l *memoryLog) nowLocked() time.Time {
	if l.clock != nil {
		return l.clock.now()
	}
	if l.time.IsZero() {
		return time.Now()
	}
	return l.time
}

func (l *memoryLog) pass(d time.Duration) { l.time = l.time.Add(d) }

func (l *memoryLog) Append(_ context.Context, tier int, record []byte) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.pass(l.appendTakes)
	l.appendTakes = 0
	if l.appendFails[tier] {
		return errCut
	}
	l.tiers[tier] = append(l.tiers[tier], storedRecord{l.nowLocked(), record})
	return nil
}

func (l *memoryLog) Read(_ context.Context, tier int, from Position, visit func(int64, []byte) bool) (int64, error) {
	l.mu.Lock()
	records, now := l.tiers[tier], l.nowLocked()
	l.reads[tier]++
	l.mu.Unlock()
	seek := func(t time.Time) int64 {
		return int64(sort.Search(len(records), func(i int) bool { return !records[i].at.Before(t) }))
	}
	oldest, end, start := seek(now.Add(-Retention(tier, keep))), int64(len(records)), from.Offset
	switch {
	case end == 0:
		return 0, nil
	case !from.Time.IsZero():
		start = max(oldest, seek(from.Time))
	case start < oldest || start > end:
		return 0, ErrGone
	}
	for offset := start; offset < end; offset++ {
		if l.cutReadAfter > 0 && offset-start == int64(l.cutReadAfter) {
			return 0, errCut
		}
		l.mu.Lock()
		l.visits[tier]++
		l.mu.Unlock()
		if !visit(offset, records[offset].data) {
			return 0, nil
		}
	}
	return end, nil
}

// process publishes and cancels by a clock that is off by skew.
type process struct {
	log    *memoryLog
	origin uint32
	skew   time.Duration
	last   int64
}

func (p *process) now() time.Time { return p.log.now().Add(p.skew) }

func (p *process) stamp() envelope.Stamp {
	p.last = max(p.last+1, p.now().UnixNano())
	return envelope.Stamp{Clock: p.last, Origin: p.origin}
}

// store is the first half of publishing, and mark the second.
func (p *process) store(id driver.ID) envelope.Record {
	now := p.now().Truncate(time.Millisecond)
	return envelope.Record{Copy: envelope.Copy{ID: id, Stamp: p.stamp(), Since: now}, At: later(now, id.Due())}
}

func (p *process) mark(records ...envelope.Record) error {
	return writer{p.log, p.now}.stored(context.Background(), records)
}

func (p *process) cancel(ids ...driver.ID) error {
	return writer{p.log, p.now}.cancel(context.Background(), ids, p.stamp())
}

// consumer is a Reader that keeps what it logs.
type consumer struct {
	*Reader
	logged bytes.Buffer
}

func newConsumer(log *memoryLog, skew time.Duration) *consumer {
	c := new(consumer)
	c.Reader = NewReader(log, "", keep, slog.New(slog.NewTextHandler(&c.logged, nil)))
	c.now = func() time.Time { return log.now().Add(skew) }
	return c
}

func (c *consumer) expect(t *testing.T, record envelope.Record, want bool) {
	t.Helper()
	got, _, err := c.Withdrawn(t.Context(), []envelope.Copy{record.Copy}, 0)
	must(t, err)
	if got[0] != want {
		t.Fatalf("withdrawn is %t, want %t", got[0], want)
	}
}

func (c *consumer) held() (marks int) {
	for _, cache := range c.caches {
		cache.lock <- struct{}{}
		for _, block := range cache.marks.blocks {
			marks += block.len
		}
		cache.lock.Release()
	}
	return marks
}

// newID returns an unnamed ID that looks random, and differs for each n.
func newID(due time.Time, n int) (id driver.ID) {
	scrambled := uint64(n) * 0x9e3779b97f4a7c15
	binary.BigEndian.PutUint64(id[:8], uint64(due.UnixMilli())<<16|0x7000|scrambled>>52)
	binary.BigEndian.PutUint64(id[8:], scrambled)
	return id
}

func namedID(due time.Time, n int) driver.ID {
	id := newID(due.Truncate(time.Second), n)
	id[6] += 0x10
	return id
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
