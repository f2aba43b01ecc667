package marks

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/anydelay/anydelay/internal/shared/concur"
)

// refreshInterval is how often tails are read in the background. It leaves a slow read time to end within upperTierInterval.
const refreshInterval = 10 * time.Second

// Readers has one [Reader] for each topic that a client consumes, which its groups share. The
// topics of a partition share a tail for each tier but the late one, which few copies need.
// Once a topic shows a timer or a timer's mark, its Reader reads the marks of timers ahead of need.
type Readers struct {
	logs   Logs
	keep   time.Duration
	logger *slog.Logger

	mu         sync.Mutex // guards partitions, and their maps
	partitions map[int]*partition
}

// partition is the tails of one partition, which are kept fresh while it has topics.
type partition struct {
	topics     map[string]*sharedReader
	withTimers map[string]bool // the topics that have shown timers, consumed or not
	ctx        context.Context
	tails      [farTier + 1]*tail
	joined     [farTier + 1]concur.Signal
	cancel     context.CancelFunc
	refreshers sync.WaitGroup
	turn       concur.Semaphore // keeps an idle client from needing many connections at once
}

type sharedReader struct {
	reader           *Reader
	users            int
	stopReadingAhead context.CancelFunc // nil until it has begun
}

// NewReaders is for logs that have the [Retention] of keep.
func NewReaders(logs Logs, keep time.Duration, logger *slog.Logger) *Readers {
	return &Readers{logs: logs, keep: keep, logger: logger, partitions: map[int]*partition{}}
}

// Acquire returns a topic's Reader, and starts to follow its marks. Release may be called more than once.
func (rs *Readers) Acquire(topic string) (_ *Reader, release func()) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	number := rs.logs.MarksPartition(topic)
	p := rs.partitions[number]
	if p == nil {
		p = rs.startPartition(number)
		rs.partitions[number] = p
	}
	shared := p.topics[topic]
	if shared == nil {
		shared = &sharedReader{reader: NewReader(rs.logs, topic, rs.keep, rs.logger.With("topic", topic))}
		p.topics[topic] = shared
		shared.reader.timers.source = &tailSource{tail: p.tails[TimerTier], topic: topic + TimersSuffix}
		shared.reader.foundTimers = sync.OnceFunc(func() { rs.noteTimers(p, topic) })
		p.readAheadIfNeeded(topic)
		for tier, t := range p.tails {
			shared.reader.caches[tier].source = &tailSource{tail: t, topic: topic}
			p.joined[tier].Raise()
		}
	}
	shared.users++
	return shared.reader, sync.OnceFunc(func() {
		rs.mu.Lock()
		if shared.users--; shared.users == 0 {
			delete(p.topics, topic)
			if shared.stopReadingAhead != nil {
				shared.stopReadingAhead()
			}
		}
		last := len(p.topics) == 0 && rs.partitions[number] == p
		if last {
			delete(rs.partitions, number)
		}
		rs.mu.Unlock()
		if last {
			p.close()
		}
	})
}

// Find returns a topic's Reader if it has users, and otherwise nil.
func (rs *Readers) Find(topic string) *Reader {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if p := rs.partitions[rs.logs.MarksPartition(topic)]; p != nil && p.topics[topic] != nil {
		return p.topics[topic].reader
	}
	return nil
}

func (rs *Readers) noteTimers(p *partition, topic string) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	p.withTimers[topic] = true
	p.readAheadIfNeeded(topic)
}

// readAheadIfNeeded needs mu.
func (p *partition) readAheadIfNeeded(topic string) {
	shared := p.topics[topic]
	if shared == nil || !p.withTimers[topic] || shared.stopReadingAhead != nil {
		return
	}
	var ctx context.Context
	ctx, shared.stopReadingAhead = context.WithCancel(p.ctx)
	p.tails[TimerTier].hasTimers.Store(true)
	p.refreshers.Go(func() { shared.reader.readTimersAhead(ctx) })
}

func (rs *Readers) startPartition(number int) *partition {
	ctx, cancel := context.WithCancel(context.Background())
	p := &partition{topics: map[string]*sharedReader{}, withTimers: map[string]bool{}, ctx: ctx, cancel: cancel, turn: concur.NewSemaphore(1)}
	for tier := range p.tails {
		labels := func() (labels []string) {
			rs.mu.Lock()
			defer rs.mu.Unlock()
			for topic := range p.topics {
				if labels = append(labels, topic); tier == TimerTier {
					labels = append(labels, topic+TimersSuffix)
				}
			}
			return labels
		}
		t, joined := newTail(rs.logs, tier, number, labels, func(topic string) { rs.noteTimers(p, topic) }), concur.NewSignal()
		p.tails[tier], p.joined[tier] = t, joined
		p.refreshers.Go(func() { rs.refresh(ctx, t, joined, p.turn) })
	}
	return p
}

// refresh opens a tail for each topic that joins, and keeps it near the log's end, so that a message waits for neither.
func (rs *Readers) refresh(ctx context.Context, t *tail, joined concur.Signal, turn concur.Semaphore) {
	reach := func(asOf time.Time) error {
		for _, topic := range t.topics() {
			if !t.isLive(topic) {
				if _, err := t.view(ctx, topic, asOf); err != nil {
					return err
				}
			}
		}
		return nil
	}
	ticker := time.NewTicker(refreshInterval)
	defer ticker.Stop()
	for {
		var err error
		select {
		case <-joined:
			err = reach(time.Time{})
		case <-ticker.C:
			err = turn.Do(ctx, func() error { return reach(time.Now().Add(-time.Second)) })
		case <-ctx.Done():
			return
		}
		if err != nil && ctx.Err() == nil {
			rs.logger.Debug("could not read cancel marks ahead of need; the next message reads them, or reports why it cannot", "tier", t.tier, "error", err)
		}
	}
}

func (p *partition) close() {
	p.cancel()
	p.refreshers.Wait()
	for _, t := range p.tails {
		t.close()
	}
}

// Close stops following for the Readers that were not released.
func (rs *Readers) Close() {
	rs.mu.Lock()
	partitions := rs.partitions
	rs.partitions = map[int]*partition{}
	for _, p := range partitions {
		clear(p.topics) // so that none begins to read ahead
	}
	rs.mu.Unlock()
	for _, p := range partitions {
		p.close()
	}
}
