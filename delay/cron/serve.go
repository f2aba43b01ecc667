package cron

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/concur"
	"github.com/anydelay/anydelay/internal/limits"
)

const (
	// namedMargin is how long before it is due a named message can be published
	// again without coming twice.
	namedMargin = 2 * time.Second
	// shortestLead leaves a tick half a second to be stored.
	shortestLead = namedMargin + 500*time.Millisecond
	// horizon is how far ahead every occurrence is published, to bridge restarts.
	horizon = 10 * time.Second
	// longestSleep notices a wall clock that was set, or a machine that slept.
	longestSleep = time.Minute
	retryWait    = time.Second

	// A tick that is not in a replica's spec is passed on for a minute, in case
	// another replica's spec has it.
	passWait  = 250 * time.Millisecond
	maxPasses = int(time.Minute / passWait)

	tickGroup = "cron"
)

// Client is what Serve needs of a [delay.Client].
type Client interface {
	delay.DelayPublisher
	delay.DelayConsumer
}

// Serve calls run for each shard of each occurrence of the job, once, however many
// replicas serve it. As with any message, a crash can repeat a run. It blocks until
// ctx ends, then drains as Consume does and returns nil.
//
// Runs may overlap. After downtime, the occurrences that were already published
// run late (the next one, and any in the ten seconds after the last replica
// stopped) and the rest are skipped. A job's first occurrence is at least 2.5 s
// after its first start. A time of day that a clock change skips or repeats runs once.
//
// The options, and an error from run, work as for any handler: a failed shard is
// retried alone, and in the end becomes a dead letter of cron.NAME.run.
// A wrong job is a [delay.ErrInvalid].
func Serve(ctx context.Context, c Client, job Job, run func(context.Context, Run) error, opts ...delay.ConsumeOption) error {
	r, err := newReplica(c, job, run)
	if err != nil {
		return err
	}
	loops, ctx := errgroup.WithContext(ctx)
	loops.Go(func() error { return c.Consume(ctx, job.runTopic(), r.handleRun, opts...) })
	loops.Go(func() error {
		return c.Consume(ctx, job.tickTopic(), r.handleTick, delay.Group(tickGroup),
			delay.MaxAttempts(math.MaxInt32), delay.Backoff(func(int) time.Duration { return retryWait }))
	})
	loops.Go(func() error {
		if err := r.awaitTopic(ctx); err != nil {
			return err
		}
		return r.keepPublished(ctx)
	})
	return loops.Wait()
}

// replica is one Serve call.
type replica struct {
	client   Client
	job      Job
	schedule schedule
	run      func(context.Context, Run) error
}

func newReplica(c Client, job Job, run func(context.Context, Run) error) (*replica, error) {
	if run == nil {
		return nil, fmt.Errorf("%w: the function to run is nil", delay.ErrInvalid)
	}
	if err := job.check(); err != nil {
		return nil, err
	}
	s, err := job.schedule()
	if err == nil {
		_, err = s.next(time.Now())
	}
	return &replica{client: c, job: job, schedule: s, run: run}, err
}

// awaitTopic publishes a trial tick until one is stored. A broker can take seconds over
// a new topic, and a real tick that timed out meanwhile might run once for each replica.
func (r *replica) awaitTopic(ctx context.Context) error {
	for ctx.Err() == nil {
		now := time.Now().Truncate(time.Second)
		err := r.client.Publish(ctx, r.job.tickTopic(), delay.Named("trial", now, note{Due: now.Unix(), Trial: true}.encode()))
		if err == nil || isPermanent(err) {
			return err
		}
		concur.Sleep(ctx, retryWait)
	}
	return nil
}

func isPermanent(err error) bool {
	return errors.Is(err, delay.ErrInvalid) || errors.Is(err, delay.ErrClosed) || errors.Is(err, driver.ErrRefused)
}

// keepPublished publishes each occurrence when it becomes the next one, so that
// it survives downtime, and again as it comes within the horizon, which mends
// one that the broker lost or held up on its long way.
func (r *replica) keepPublished(ctx context.Context) error {
	var near, far time.Time // the last ticks published within the horizon, and beyond it
	for ctx.Err() == nil {
		after := time.Now().Add(shortestLead)
		if near.After(after) {
			after = near
		}
		due, err := r.schedule.next(after)
		if err != nil {
			return err
		}
		left := time.Until(due)
		if left > horizon && (due.Equal(far) || left > limits.Delay) {
			concur.Sleep(ctx, min(left-horizon, longestSleep))
			continue
		}
		switch err := r.publishTick(ctx, due); {
		case isPermanent(err):
			return err
		case err != nil && time.Until(due) <= namedMargin:
			// It ran out of time, and a pause would cost the next occurrence too.
		case err != nil:
			concur.Sleep(ctx, retryWait) // the consumers log the outage
		case left > horizon:
			far = due
		default:
			near = due
		}
	}
	return nil
}

func (r *replica) publishTick(ctx context.Context, due time.Time) error {
	ctx, cancel := context.WithDeadline(ctx, due.Add(-namedMargin))
	defer cancel()
	return r.client.Publish(ctx, r.job.tickTopic(), delay.Named("tick", due, note{Due: due.Unix()}.encode()))
}

// handleTick splits an occurrence into shards. Only one replica gets the tick,
// so replicas that disagree on the count cannot both split it.
func (r *replica) handleTick(ctx context.Context, d delay.Delivery) error {
	tick, err := readNote(d.Body)
	if err != nil || tick.Trial {
		return err
	}
	if !r.schedule.has(tick.due()) {
		return r.passOn(ctx, tick)
	}
	runs := make([]delay.Message, max(r.job.Shards, 1))
	for shard := range runs {
		runs[shard] = delay.At(tick.due(), note{Due: tick.Due, Shard: shard, Shards: len(runs)}.encode())
	}
	return r.client.Publish(ctx, r.job.runTopic(), runs...)
}

// passOn publishes a new message, since a retry would be logged as a failure,
// and a broker may route it back to this replica every time.
func (r *replica) passOn(ctx context.Context, tick note) error {
	if tick.Passes++; tick.Passes > maxPasses {
		return nil
	}
	return r.client.Publish(ctx, r.job.tickTopic(), delay.After(passWait, tick.encode()))
}

func (r *replica) handleRun(ctx context.Context, d delay.Delivery) error {
	n, err := readNote(d.Body)
	if err != nil {
		return err
	}
	if n.Shard < 0 || n.Shard >= n.Shards {
		return errForeign
	}
	return r.run(ctx, Run{Due: n.due().In(r.schedule.location), Shard: n.Shard, Shards: n.Shards, Attempt: d.Attempt})
}
