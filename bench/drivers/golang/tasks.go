package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/anydelay/anydelay/bench/internal/job"
	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/internal/cli/workload"
)

func (s system) measure(ctx context.Context, q queue, j job.Job) (job.Result, error) {
	load := workload.Load{
		PerSecond: j.PerSecond, Count: j.Count, BodySize: j.BodySize,
		MinDelay: milliseconds(j.MinDelayMs), MaxDelay: milliseconds(j.MaxDelayMs),
	}
	publishing := workload.Publishing{
		Count: j.Count, Callers: j.Callers, Batch: j.Batch, BodySize: j.BodySize, Timers: j.Task == job.SetTimers,
		Due: func(int) time.Time { return time.Now().Add(load.MinDelay + rand.N(load.MaxDelay-load.MinDelay+1)) },
	}
	switch j.Task {
	case job.Publish, job.SetTimers:
		calls, err := workload.Publish(ctx, q, publishing)
		return job.Result{PerSecond: calls.PerSecond}, err
	case job.Drain:
		drained, err := workload.Drain(ctx, q, j.Count)
		if j.UntilSettled {
			drained.PerSecond = drained.SettledPerSecond
		}
		return handled(drained, err)
	case job.EndToEnd:
		return handled(workload.EndToEnd(ctx, q, publishing))
	case job.Lateness:
		punctuality, err := workload.Lateness(ctx, q, load)
		result := withFaults(punctuality.Faults)
		result.LateMs, result.TimerMs = allMillis(punctuality.Late), allMillis(punctuality.Timer)
		return result, err
	case job.Open:
		return s.reopen(ctx, q, j, publishing)
	case job.Cancel:
		return cancel(ctx, q, publishing)
	case job.CountWaiting:
		return countWaiting(ctx, q)
	case job.List, job.Inspect:
		return look(ctx, q, j.Task)
	}
	return job.Result{}, fmt.Errorf("unknown task %q", j.Task)
}

// reopen times connecting and publishing one message, to a topic that exists.
func (s system) reopen(ctx context.Context, first queue, j job.Job, p workload.Publishing) (job.Result, error) {
	publish := func(q queue) error { return q.Publish(ctx, delay.At(p.Due(0), workload.Body(0, p.BodySize))) }
	if err := publish(first); err != nil {
		return job.Result{}, err
	}
	open := func() (queue, error) { return s.open(ctx, j) }
	if existing, ok := first.(interface{ redial() (queue, error) }); ok {
		open = existing.redial
	}
	took := make(workload.Samples, j.Count)
	for i := range took {
		began := time.Now()
		q, err := open()
		if err != nil {
			return job.Result{}, err
		}
		err = publish(q)
		took[i] = time.Since(began)
		if err := errors.Join(err, q.Close()); err != nil {
			return job.Result{}, err
		}
	}
	slices.Sort(took)
	return job.Result{Millis: took.Millis(50)}, nil
}

// cancel cancels IDs that were never published, which a log backend cannot know.
func cancel(ctx context.Context, q queue, p workload.Publishing) (job.Result, error) {
	topic, ok := q.(anydelayQueue)
	if !ok {
		return job.Result{}, errors.New("only anydelay cancels")
	}
	_, err := workload.Call(ctx, p.Callers, (p.Count+p.Batch-1)/p.Batch, func(ctx context.Context, call int) error {
		ids := make([]delay.ID, min(p.Batch, p.Count-call*p.Batch))
		for i := range ids {
			ids[i] = delay.At(p.Due(0), nil).ID
		}
		return topic.Client.Cancel(ctx, topic.Name, ids...)
	})
	return job.Result{}, err
}

func countWaiting(ctx context.Context, q queue) (job.Result, error) {
	topic, ok := q.(anydelayQueue)
	if !ok {
		return job.Result{}, errors.New("only anydelay counts what waits")
	}
	stats, err := topic.Client.Stats(ctx, topic.Name)
	return job.Result{Waiting: int(stats.Scheduled)}, err
}

func handled(drained workload.Drained, err error) (job.Result, error) {
	result := withFaults(drained.Faults)
	result.PerSecond, result.Millis = drained.PerSecond, millis(drained.First)
	return result, err
}

func withFaults(f workload.Faults) job.Result {
	return job.Result{Lost: f.Lost, Early: f.Early, Duplicated: f.Duplicated}
}

func milliseconds(n int) time.Duration { return time.Duration(n) * time.Millisecond }

func millis(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }

func allMillis(samples workload.Samples) []float64 {
	all := make([]float64, len(samples))
	for i, d := range samples {
		all[i] = millis(d)
	}
	return all
}
