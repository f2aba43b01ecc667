// Package moving runs the mover for the command line: with a progress bar, a clean stop and a closing count.
package moving

import (
	"context"
	"log/slog"
	"os"
	"sync"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/cli/progress"
	"github.com/anydelay/anydelay/internal/move"
	"github.com/anydelay/anydelay/internal/shared/concur"
)

const (
	estimateTimeout = 5 * time.Second
	redrawInterval  = 200 * time.Millisecond
)

// Move is one run of the mover. It closes neither backend.
type Move struct {
	from   driver.Backend
	pair   *move.Pair
	logger *slog.Logger
}

// New refuses to move a broker onto itself. Once abort ends, the batches that are under way are given up.
func New(ctx, abort context.Context, from, to driver.Backend, logger *slog.Logger) (*Move, error) {
	drained, err := newDrainer(abort, from)
	if err != nil {
		return nil, err
	}
	pair, err := move.NewPair(ctx, to, drained, logger)
	return &Move{from: from, pair: pair, logger: logger}, err
}

// Run moves the topics, or with none the namespace, and draws a bar if terminal is one. Its error is nil only if nothing is left.
func (m *Move) Run(ctx context.Context, topics []string, patience time.Duration, terminal *os.File) (*Count, error) {
	count := newCount(topics)
	var drawer sync.WaitGroup
	drawing, stopDrawing := context.WithCancel(ctx)
	if bar := progress.New(terminal, "moving", -1); bar != nil {
		estimate := m.estimate(ctx, topics)
		drawer.Go(func() { draw(drawing, bar, count, estimate) })
	}
	_, err := m.pair.Move(ctx, move.Options{Topics: topics, Patience: patience, Progress: count.update})
	stopDrawing()
	drawer.Wait()
	return count, err
}

func draw(ctx context.Context, bar *progress.Bar, count *Count, total int64) {
	defer bar.Clear()
	for shown := int64(0); concur.Sleep(ctx, redrawInterval); {
		moved, left := count.Totals()
		if left >= 0 {
			total = moved + left
		}
		if moved > total || total == 0 {
			total = -1
		}
		bar.SetTotal(int(total))
		bar.Add(int(moved - shown))
		shown = moved
	}
}

// estimate is the bar's total until the first pass has counted what is left, or -1.
func (m *Move) estimate(ctx context.Context, topics []string) (total int64) {
	ctx, cancel := context.WithTimeout(ctx, estimateTimeout)
	defer cancel()
	lister, err := driver.As[driver.Lister](m.from)
	if len(topics) == 0 && err == nil {
		topics, err = lister.Topics(ctx)
	}
	var ladder int64 // of the whole namespace
	for i := 0; i < len(topics) && err == nil; i++ {
		var stats driver.Stats
		stats, err = m.from.Stats(ctx, topics[i])
		total, ladder = total+max(stats.Scheduled, 0)+max(stats.Kept, 0), max(ladder, stats.Ladder)
		for _, g := range stats.Groups {
			total += max(g.Due, 0) + max(g.Retrying, 0) + max(g.Dead, 0)
		}
	}
	if err != nil {
		m.logger.Debug("cannot estimate the size of the move", "error", err)
		return -1
	}
	return total + ladder
}

// Unknown returns those of the topics that neither broker has.
func (m *Move) Unknown(ctx context.Context, topics []string) (unknown []string, err error) {
	for _, topic := range topics {
		state, err := m.pair.Inspect(ctx, topic)
		if err != nil {
			return nil, err
		}
		if !state.Exists {
			unknown = append(unknown, topic)
		}
	}
	return unknown, nil
}
