package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
	"github.com/anydelay/anydelay/internal/logengine/marks"
)

// markCheckInterval is shorter than a broker's restart, so the first read after one is checked.
const markCheckInterval = time.Second

// markLog is one topic's marks. They share partitions with other topics', and have its name as their key.
type markLog struct {
	transport *transport
	topic     string
	tiers     [marks.Tiers]markAnchors
}

// partition puts a topic's timers where its consumers read anyway, and the log of their cancels apart from that busier one.
func (l *markLog) partition(tier int) wire.Partition {
	topic, cancels := strings.CutSuffix(l.topic, marks.TimerCancelsSuffix)
	p := l.transport.names.marksOf(strings.TrimSuffix(topic, marks.TimersSuffix), tier)
	if cancels {
		p.Number = (p.Number + 1) % markPartitions
	}
	return p
}

func (l *markLog) Append(ctx context.Context, tier int, record []byte) error {
	t := l.transport
	if err := t.ensureNamespace(ctx); err != nil {
		return err
	}
	m := wire.Message{Partition: l.partition(tier).Number, Key: []byte(l.topic), Value: record}
	return t.write(ctx, t.marksSpec(tier), wireAcks[t.config.Acks], m)
}

func (l *markLog) Read(ctx context.Context, tier int, from marks.Position, visit func(int64, []byte) bool) (int64, error) {
	cluster, p := l.transport.cluster, l.partition(tier)
	return l.tiers[tier].guard(ctx, cluster, p, from, func() (int64, *wire.Record, error) {
		return scanMarks(ctx, cluster, p, from, func(r wire.Record) bool { return string(r.Key) != l.topic || visit(r.Offset, r.Value) })
	})
}

// scanMarks returns the offset to go on from, or 0 if visit stopped it, and the last record that it saw, or nil.
func scanMarks(ctx context.Context, cluster *wire.Cluster, p wire.Partition, from marks.Position, visit func(wire.Record) bool) (int64, *wire.Record, error) {
	// A fetch would tell the end too, but a new leader may not yet know all that was acknowledged.
	end, err := cluster.Offset(ctx, wire.End, p)
	if err == nil && end > 0 && !from.Time.IsZero() {
		from.Offset, err = cluster.Offset(ctx, from.Time.UnixMilli(), p)
	}
	if err != nil || end < from.Offset && from.Time.IsZero() {
		return end, nil, err
	}
	var record wire.Record
	var last *wire.Record
	wanted := true
	next, err := cluster.Scan(ctx, p, from.Offset, end, func(r wire.Record) bool {
		record, last = r, &record
		wanted = visit(r)
		return wanted
	})
	if !wanted {
		return 0, last, nil
	}
	return next, last, err
}

// markAnchors notices that a partition of marks was truncated or recreated. Its
// new marks would otherwise be missed, since they lie below the reader's offset.
type markAnchors struct {
	mu sync.Mutex // guards the rest
	// anchors are the latest at the previous check, and the latest since, if any. The second
	// alone would not do, since it could already be from a recreated topic.
	anchors []wire.Anchor
	checked time.Time
}

// guard runs a scan, which returns as scanMarks does. The anchors are checked beside it, which adds no round trip to a claim's age.
func (a *markAnchors) guard(ctx context.Context, cluster *wire.Cluster, p wire.Partition, from marks.Position, scan func() (int64, *wire.Record, error)) (int64, error) {
	began := time.Now()
	a.mu.Lock()
	anchors, check := slices.Clone(a.anchors), began.Sub(a.checked) > markCheckInterval
	a.mu.Unlock()

	var checking sync.WaitGroup
	var failures [2]error
	if check {
		for i := range anchors {
			checking.Go(func() { failures[i] = cluster.Verify(ctx, p, &anchors[i]) })
		}
	}
	next, last, err := scan()
	checking.Wait()
	failure := cmp.Or(failures[:]...)
	var seen []wire.Anchor
	if err = cmp.Or(failure, err); last != nil {
		seen = append(seen, last.Anchor())
	} else if err == nil && next > 0 && len(anchors) == 0 {
		var anchor wire.Anchor
		if anchor, err = cluster.AnchorAt(ctx, p, next-1); err == nil {
			seen = append(seen, anchor)
		}
	}

	a.mu.Lock()
	defer a.mu.Unlock()
	if check && failure == nil && began.After(a.checked) {
		seen = append(seen, a.anchors...) // an overlapping call may have added one
		a.anchors, a.checked = anchors[max(0, len(anchors)-1):], began
		slices.SortFunc(seen, func(x, y wire.Anchor) int { return cmp.Compare(x.Offset, y.Offset) })
	}
	for _, anchor := range seen {
		if n := len(a.anchors); n == 0 || anchor.Offset > a.anchors[n-1].Offset {
			a.anchors = append(a.anchors[:min(n, 1)], anchor)
		}
	}
	if err != nil {
		a.checked = time.Time{}
	}
	switch missing := errors.Is(err, wire.ErrNoTopic); {
	case missing && from.Offset == 0:
		return 0, nil
	case missing || errors.Is(err, kafka.OffsetOutOfRange) || errors.Is(err, wire.ErrTruncated):
		a.anchors = nil // the reader starts afresh
		return 0, fmt.Errorf("%w: %w", marks.ErrGone, err)
	}
	return next, err
}
