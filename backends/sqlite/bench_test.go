package sqlite

import (
	"context"
	"math/rand/v2"
	"os"
	"runtime"
	"strconv"
	"testing"
	"time"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/internal/cli/workload"
)

// The benchmarks do a fixed amount of work, each on a new file:
//
//	go test ./backends/sqlite -run '^$' -bench . -benchtime 1x

const (
	callers = 64
	burst   = 100_000
)

type bench struct {
	*testing.B
	path  string
	topic workload.Topic
}

func newBench(b *testing.B) bench {
	path := tempPath(b)
	client, err := delay.Open(b.Context(), urlOf(path))
	check(b, err)
	b.Cleanup(func() { check(b, client.Close()) })
	return bench{b, path, workload.Topic{Client: client, Name: "topic"}}
}

func (b bench) publish(p workload.Publishing) float64 {
	calls, err := workload.Publish(b.Context(), b.topic, p)
	check(b, err)
	return calls.PerSecond
}

func (b bench) drain(count int) float64 {
	drained, err := workload.Drain(b.Context(), b.topic, count)
	if err != nil || drained.Faults != (workload.Faults{}) {
		b.Fatalf("%+v, %v", drained.Faults, err)
	}
	return drained.PerSecond
}

func (b bench) lateness() workload.Punctuality {
	punctuality, err := workload.Lateness(b.Context(), b.topic,
		workload.Load{PerSecond: 1000, Count: 10_000, MinDelay: time.Second, MaxDelay: 3 * time.Second})
	if err != nil || punctuality.Faults != (workload.Faults{}) {
		b.Fatalf("%+v, %v", punctuality.Faults, err)
	}
	return punctuality
}

// bareInserts is the rate of one synced INSERT a message, into a table with an index by time.
func bareInserts(b *testing.B) float64 {
	db := outside(b, tempPath(b))
	db.SetMaxOpenConns(1)
	execOutside(b, db, `PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
		CREATE TABLE jobs (due INTEGER, body BLOB); CREATE INDEX jobs_by_due ON jobs (due)`)
	calls, err := workload.Call(b.Context(), callers, 3000, func(ctx context.Context, number int) error {
		_, err := db.ExecContext(ctx, "INSERT INTO jobs VALUES (?, ?)", time.Now().UnixMilli(), workload.Body(number, workload.BodySize))
		return err
	})
	check(b, err)
	return calls.PerSecond
}

// scattered spreads due times at random over the hour that begins after d.
func scattered(d time.Duration) func(int) time.Time {
	return func(int) time.Time { return time.Now().Add(d + rand.N(time.Hour)) }
}

// BenchmarkPublishAndDrain compares with a bare INSERT. Scattered due times are
// the worst case, since each message then touches a page of its own.
func BenchmarkPublishAndDrain(tb *testing.B) {
	for _, c := range []struct {
		name string
		workload.Publishing
	}{
		{"Singly", workload.Publishing{Count: burst, Callers: callers, Due: workload.In(0)}},
		{"Batches", workload.Publishing{Count: 2 * burst, Callers: 2, Batch: 1000, Due: workload.In(0)}},
		{"SinglyScattered", workload.Publishing{Count: burst, Callers: callers, Due: scattered(-time.Hour)}},
		{"BatchesScattered", workload.Publishing{Count: burst, Callers: 2, Batch: 1000, Due: scattered(-time.Hour)}},
	} {
		tb.Run(c.name, func(tb *testing.B) {
			for tb.Loop() {
				b, bare := newBench(tb), bareInserts(tb)
				publish := b.publish(c.Publishing)
				drain := b.drain(c.Count)
				b.ReportMetric(bare, "inserts/s")
				b.ReportMetric(publish, "published/s")
				b.ReportMetric(drain, "drained/s")
				b.ReportMetric(publish/bare, "publish/insert")
				b.ReportMetric(drain/bare, "drain/insert")
			}
		})
	}
}

// BenchmarkReplaceTimers wants replace/publish of 0.7 or more. The two files take
// turns, so that a change in the machine's load falls on both.
func BenchmarkReplaceTimers(tb *testing.B) {
	const names, rounds, perRound = 100_000, 10, 5000
	due := scattered(time.Hour)
	plain := func(n int) delay.Message {
		return delay.At(due(n), workload.Body(n, workload.BodySize))
	}
	timer := func(n int) delay.Message {
		return delay.Timer(strconv.Itoa(n), due(n), workload.Body(n, workload.BodySize))
	}
	fill := func(message func(int) delay.Message) bench {
		b, batch := newBench(tb), make([]delay.Message, 1000)
		for n := 0; n < names; n += len(batch) {
			for i := range batch {
				batch[i] = message(n + i)
			}
			check(b, b.topic.Client.Publish(b.Context(), b.topic.Name, batch...))
		}
		return b
	}
	rate := func(b bench, message func(int) delay.Message) float64 {
		calls, err := workload.Call(b.Context(), callers, perRound, func(ctx context.Context, _ int) error {
			return b.topic.Client.Publish(ctx, b.topic.Name, message(rand.N(names)))
		})
		check(b, err)
		return calls.PerSecond / rounds
	}
	for tb.Loop() {
		messages, timers := fill(plain), fill(timer)
		var published, replaced float64
		for range rounds {
			published += rate(messages, plain)
			replaced += rate(timers, timer)
		}
		tb.ReportMetric(published, "published/s")
		tb.ReportMetric(replaced, "replaced/s")
		tb.ReportMetric(replaced/published, "replace/publish")
	}
}

// BenchmarkLateness wants p99/timer of 3 or less.
func BenchmarkLateness(b *testing.B) {
	for b.Loop() {
		punctuality := newBench(b).lateness()
		b.ReportMetric(punctuality.Late.Millis(50), "p50-ms")
		b.ReportMetric(punctuality.Late.Millis(99), "p99-ms")
		b.ReportMetric(punctuality.Timer.Millis(99), "timer-p99-ms")
		b.ReportMetric(punctuality.Ratio(99), "p99/timer")
	}
}

// BenchmarkMillionWaiting wants each ratio within 0.8 to 1.2. The two files take
// turns, so that a change in the machine's load falls on both.
func BenchmarkMillionWaiting(tb *testing.B) {
	type side struct {
		bench
		heap, publish, lateness float64
	}
	fill := func(waiting int) *side {
		s, before := &side{bench: newBench(tb)}, liveHeap()
		s.bench.publish(workload.Publishing{Count: waiting, Callers: 2, Batch: 1000, Due: workload.In(2 * time.Hour)})
		s.lateness = s.bench.lateness().Ratio(99)
		s.heap = liveHeap() - before
		return s
	}
	for tb.Loop() {
		few, many := fill(100_000), fill(1_000_000)
		stored, err := os.Stat(many.path)
		check(tb, err)
		for range 5 {
			for _, s := range []*side{few, many} {
				s.publish += s.bench.publish(workload.Publishing{Count: 10_000, Callers: callers, Due: workload.In(time.Hour)})
			}
		}
		tb.ReportMetric(float64(stored.Size())/1e6, "B/message")
		tb.ReportMetric(many.publish/few.publish, "publish-1M/100k")
		tb.ReportMetric(many.lateness/few.lateness, "p99-1M/100k")
		tb.ReportMetric((many.heap-few.heap)/1e6, "more-heap-MB")
	}
}

func liveHeap() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}
