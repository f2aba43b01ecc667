package main

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/anydelay/anydelay/bench/internal/job"
	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/internal/move"
)

// look lists or inspects a topic.
func look(ctx context.Context, q queue, task job.Task) (job.Result, error) {
	topic, ok := q.(anydelayQueue)
	if !ok {
		return job.Result{}, errors.New("only anydelay lists what waits")
	}
	if task == job.Inspect {
		report, err := topic.Client.Inspect(ctx, topic.Name)
		return job.Result{Waiting: int(report.Waiting)}, err
	}
	began, count := time.Now(), 0
	for _, err := range topic.Client.Waiting(ctx, topic.Name, delay.Filter{}) {
		if err != nil {
			return job.Result{}, err
		}
		count++
	}
	return job.Result{Waiting: count, PerSecond: float64(count) / time.Since(began).Seconds()}, nil
}

// moveNamespace times a whole move, with the passes that find nothing left.
func moveNamespace(ctx context.Context, url string) (job.Result, error) {
	backend, err := move.Open(ctx, url, slog.Default())
	if err != nil {
		return job.Result{}, err
	}
	pair, ok := backend.(*move.Pair)
	if !ok {
		return job.Result{}, errors.Join(errors.New(`a move needs "NEW from OLD"`), backend.Close())
	}
	began := time.Now()
	_, err = pair.Move(ctx, move.Options{})
	result := job.Result{Millis: millis(time.Since(began))}
	return result, errors.Join(err, pair.Close())
}
