// Package workload holds the measurements that benchmarks and "anydelay compare"
// share, so that every backend, bare program and peer gets the same work.
package workload

import (
	"context"
	"encoding/binary"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/anydelay/anydelay/delay"
)

// BodySize is the size of the bodies for which figures are given.
const BodySize = 256

// MinBodySize is the room that a body needs for its number.
const MinBodySize = 8

// Queue is one topic of anything that delays messages.
type Queue interface {
	// Publish returns once the messages are stored. It is called concurrently.
	Publish(ctx context.Context, msgs ...delay.Message) error
	// Consume calls handle, perhaps concurrently, with each due body until ctx ends.
	Consume(ctx context.Context, handle func(body []byte)) error
}

// Topic is a Queue on an anydelay client.
type Topic struct {
	Client  *delay.Client
	Name    string
	Options []delay.ConsumeOption
}

// Publish implements Queue.
func (t Topic) Publish(ctx context.Context, msgs ...delay.Message) error {
	return t.Client.Publish(ctx, t.Name, msgs...)
}

// Cancel implements CancelQueue.
func (t Topic) Cancel(ctx context.Context, id delay.ID) error {
	return t.Client.Cancel(ctx, t.Name, id)
}

// Consume implements Queue.
func (t Topic) Consume(ctx context.Context, handle func([]byte)) error {
	return t.Client.Consume(ctx, t.Name, func(_ context.Context, d delay.Delivery) error {
		handle(d.Body)
		return nil
	}, t.Options...)
}

// Body returns size bytes that begin with a number. The rest is random, so
// that no broker gains by compressing it.
func Body(number, size int) []byte {
	body := make([]byte, 0, size+8)
	body = binary.BigEndian.AppendUint64(body, uint64(number))
	for len(body) < size {
		body = binary.BigEndian.AppendUint64(body, rand.Uint64())
	}
	return body[:max(size, MinBodySize)]
}

// Number returns the number in a body, or -1.
func Number(body []byte) int {
	if len(body) < MinBodySize {
		return -1
	}
	return int(binary.BigEndian.Uint64(body))
}

// Samples are durations in ascending order.
type Samples []time.Duration

// Percentile returns the sample of the nearest rank, for p from 0 to 100.
func (s Samples) Percentile(p float64) time.Duration {
	if len(s) == 0 {
		return 0
	}
	rank := int(math.Ceil(p*float64(len(s))/100 - 1e-9))
	return s[min(max(rank, 1), len(s))-1]
}

// Millis is Percentile in milliseconds.
func (s Samples) Millis(p float64) float64 {
	return float64(s.Percentile(p)) / float64(time.Millisecond)
}

// Calls is the speed of many calls.
type Calls struct {
	PerSecond float64
	Latency   Samples
}

// Call makes count calls, numbered from 0, from callers goroutines that each
// wait for one call before they make the next.
func Call(ctx context.Context, callers, count int, call func(ctx context.Context, number int) error) (Calls, error) {
	latency := make(Samples, count)
	var taken atomic.Int64
	group, ctx := errgroup.WithContext(ctx)
	began := time.Now()
	for range callers {
		group.Go(func() error {
			for ctx.Err() == nil {
				number := int(taken.Add(1)) - 1
				if number >= count {
					return nil
				}
				called := time.Now()
				if err := call(ctx, number); err != nil {
					return err
				}
				latency[number] = time.Since(called)
			}
			return ctx.Err()
		})
	}
	if err := group.Wait(); err != nil {
		return Calls{}, err
	}
	perSecond := float64(count) / time.Since(began).Seconds()
	slices.Sort(latency)
	return Calls{PerSecond: perSecond, Latency: latency}, nil
}

// Publishing describes messages that are published as fast as they are taken.
type Publishing struct {
	Count    int
	Callers  int
	Batch    int  // messages a call; 0 is 1
	BodySize int  // 0 is the default BodySize
	Timers   bool // each message sets the timer that is named for its number
	// Due gives a message's due time, at the moment of publishing it.
	Due func(number int) time.Time
}

// Publish publishes numbered messages. PerSecond counts messages, Latency calls.
func Publish(ctx context.Context, q Queue, p Publishing) (Calls, error) {
	batch, size := max(p.Batch, 1), sizeOrDefault(p.BodySize)
	calls := (p.Count + batch - 1) / batch
	speed, err := Call(ctx, p.Callers, calls, func(ctx context.Context, call int) error {
		msgs := make([]delay.Message, min(batch, p.Count-call*batch))
		for i := range msgs {
			number := call*batch + i
			msgs[i] = delay.At(p.Due(number), Body(number, size))
			if p.Timers {
				msgs[i].Timer = TimerName(number)
			}
		}
		return q.Publish(ctx, msgs...)
	})
	speed.PerSecond *= float64(p.Count) / float64(calls)
	return speed, err
}

// TimerName returns the name of a numbered timer.
func TimerName(number int) string { return "chat-" + strconv.Itoa(number) }

// In returns a Publishing.Due that delays every message by d.
func In(d time.Duration) func(int) time.Time {
	return func(int) time.Time { return time.Now().Add(d) }
}

func sizeOrDefault(size int) int {
	if size == 0 {
		return BodySize
	}
	return size
}
