package relay

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/amqpconn"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/consume"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/topology"
	"github.com/anydelay/anydelay/internal/logengine"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/logengine/ladder"
	"github.com/anydelay/anydelay/internal/logengine/marks"
	"github.com/anydelay/anydelay/internal/shared/concur"
	"github.com/anydelay/anydelay/internal/shared/ratelog"
)

// The broker counts a bundle as one message. So whoever writes bundles also appends entries to the stream of
// counts, which say how many more records those hold, and when they leave their levels. Nothing is subtracted
// but what a sweep takes, so an error lasts no longer than its level. About one entry in summaryEvery is
// followed by a summary of the stream, which keeps reading it cheap however long the levels are.
const (
	entryLabel, summaryLabel = ":entry", ":summary"

	entryInterval = 250 * time.Millisecond
	summaryEvery  = 256
	// lastEntryTimeout bounds what closing a client adds while the broker is away.
	lastEntryTimeout = 2 * time.Second
)

// countsWriter writes one client's entries.
type countsWriter struct {
	ns   *topology.Namespace
	log  *ratelog.Logger
	wake concur.Signal

	mu   sync.Mutex
	sent []sentBundle

	flushing  concur.Semaphore // guards the rest
	inDoubt   []sentBundle
	unwritten histogram
}

type sentBundle struct {
	bucket
	write logengine.Write
}

func newCountsWriter(ns *topology.Namespace, log *ratelog.Logger) *countsWriter {
	return &countsWriter{ns: ns, log: log, wake: concur.NewSignal(), flushing: concur.NewSemaphore(1), unwritten: histogram{}}
}

// add counts records that a bundle holds beyond its first, if its write succeeds.
func (w *countsWriter) add(write logengine.Write, level ladder.Level, leaves time.Time, count int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.sent = append(w.sent, sentBundle{bucket{level, leaves.UnixMilli(), leaves.UnixMilli(), int64(count)}, write})
	w.wake.Raise()
}

func (w *countsWriter) run(ctx context.Context) {
	for {
		select {
		case <-w.wake:
		case <-ctx.Done():
			return
		}
		if err := w.flush(ctx); err != nil && ctx.Err() == nil {
			w.log.Warn("could not record how many messages are in bundles, so Stats counts too few; trying again", "error", err)
			w.wake.Raise()
		}
		concur.Sleep(ctx, entryInterval)
	}
}

func (w *countsWriter) close() {
	ctx, cancel := context.WithTimeout(context.Background(), lastEntryTimeout)
	defer cancel()
	if err := w.flush(ctx); err != nil {
		w.ns.Logger.Warn("could not record how many messages are in the last bundles; they will arrive, but Stats counts too few", "error", err)
	}
}

// flush writes an entry for the bundles that have been sent, if there are any.
func (w *countsWriter) flush(ctx context.Context) error {
	return w.flushing.Do(ctx, func() error {
		w.mu.Lock()
		w.inDoubt, w.sent = append(w.inDoubt, w.sent...), nil
		w.mu.Unlock()
		for ; len(w.inDoubt) > 0; w.inDoubt = w.inDoubt[1:] {
			b := w.inDoubt[0]
			if err := b.write.Wait(ctx); err == nil {
				w.unwritten.add(b.bucket)
			} else if !b.write.Failed() {
				return err
			}
		}
		if len(w.unwritten) == 0 {
			return nil
		}
		if err := w.append(ctx, entryLabel, w.unwritten.encode(time.Now(), 0)); err != nil {
			return err
		}
		clear(w.unwritten)
		if rand.IntN(summaryEvery) > 0 {
			return nil
		}
		return w.summarize(ctx)
	})
}

func (w *countsWriter) summarize(ctx context.Context) error {
	all, next, err := w.read(ctx)
	if err != nil {
		return err
	}
	return w.append(ctx, summaryLabel, all.encode(time.Now(), next))
}

func (w *countsWriter) append(ctx context.Context, label string, record []byte) error {
	err := w.ns.AppendToStream(ctx, w.ns.Client.Publishing, w.ns.Counts(), label, record)
	return errors.Join(err, w.restoreIfDeleted(ctx, err))
}

func (w *countsWriter) restoreIfDeleted(ctx context.Context, cause error) error {
	if !amqpconn.IsNotFound(cause) {
		return nil
	}
	conn, err := w.ns.Connect(ctx, w.ns.Client.Publishing)
	if err != nil {
		return err
	}
	w.log.Error("the stream of counts was deleted, and is declared again; Stats counts each earlier bundle as one message", "stream", w.ns.Counts())
	return w.ns.DeclareCounts(ctx, conn)
}

// read adds the entries that follow the last summary to it, and returns the offset after them.
func (w *countsWriter) read(ctx context.Context) (all histogram, next int64, err error) {
	conn, err := w.ns.Connect(ctx, w.ns.Client.Consuming)
	if err != nil {
		return nil, 0, err
	}
	var newer error
	add := func(to histogram, offset int64, record []byte) (int64, bool) {
		covered, err := to.addRecord(record)
		if errors.Is(err, envelope.ErrNewer) {
			newer = err
		} else if err != nil {
			w.log.Error("skipped a damaged or foreign record", "stream", w.ns.Counts(), "offset", offset)
		}
		return covered, err == nil
	}
	all = histogram{}
	_, err = consume.ScanStream(ctx, w.ns, conn, w.ns.Counts(), summaryLabel, marks.Position{}, func(offset int64, record []byte) bool {
		summary := histogram{}
		if covered, ok := add(summary, offset, record); ok && covered <= offset {
			all, next = summary, covered
		}
		return true
	})
	if err == nil {
		next, err = consume.ScanStream(ctx, w.ns, conn, w.ns.Counts(), entryLabel, marks.Position{Offset: next}, func(offset int64, record []byte) bool {
			add(all, offset, record)
			return true
		})
	}
	return all, next, errors.Join(err, newer, w.restoreIfDeleted(ctx, err))
}
