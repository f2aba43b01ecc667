package redis

import (
	"context"
	"crypto/rand"
	mathrand "math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/cli/workload"
	"github.com/anydelay/anydelay/internal/shared/payload"
	"github.com/anydelay/anydelay/internal/testkit/broker"
)

// The benchmarks do a fixed amount of work, on a server of their own:
//
//	go test ./backends/redis -run '^$' -bench . -benchtime 1x

const (
	callers = 64
	burst   = 200_000
)

type bench struct {
	*testing.B
	ctx    context.Context
	raw    *goredis.Client
	client *delay.Client
}

func newBench(b *testing.B) bench {
	server := broker.ForTest(b, broker.Redis)
	options, err := goredis.ParseURL(server.URL())
	check(b, err)
	options.PoolSize = callers
	raw := goredis.NewClient(options)
	b.Cleanup(func() { raw.Close() })
	client, err := delay.Open(b.Context(), server.URL())
	check(b, err)
	b.Cleanup(func() { check(b, client.Close()) })
	return bench{b, b.Context(), raw, client}
}

func (b bench) newTopic() workload.Topic { return workload.Topic{Client: b.client, Name: rand.Text()} }

func (b bench) publish(topic workload.Topic, p workload.Publishing) float64 {
	calls, err := workload.Publish(b.ctx, topic, p)
	check(b, err)
	return calls.PerSecond
}

func (b bench) drain(topic workload.Topic, count int) float64 {
	drained, err := workload.Drain(b.ctx, topic, count)
	check(b, err)
	b.wantNo(drained.Faults)
	return drained.PerSecond
}

func (b bench) lateness(topic workload.Topic) workload.Punctuality {
	punctuality, err := workload.Lateness(b.ctx, topic,
		workload.Load{PerSecond: 1000, Count: 10_000, MinDelay: time.Second, MaxDelay: 3 * time.Second})
	check(b, err)
	b.wantNo(punctuality.Faults)
	return punctuality
}

func (b bench) wantNo(faults workload.Faults) {
	if faults != (workload.Faults{}) {
		b.Fatalf("%+v", faults)
	}
}

func (b bench) info(name string) float64 {
	value, err := strconv.ParseFloat(parseInfo(b.raw.Info(b.ctx).Val())[name], 64)
	check(b, err)
	return value
}

// serverTime runs work, and returns the server's CPU time in microseconds for each of count messages.
func (b bench) serverTime(count int, work func()) float64 {
	used := func() float64 { return b.info("used_cpu_user") + b.info("used_cpu_sys") }
	before := used()
	work()
	return (used() - before) * 1e6 / float64(count)
}

// BenchmarkPublishAndDrain wants publish/zadd of 1.5 or more, and drain/publish of 1 or more.
func BenchmarkPublishAndDrain(tb *testing.B) {
	b := newBench(tb)
	for b.Loop() {
		zadd, err := workload.Call(b.ctx, callers, burst, func(ctx context.Context, number int) error {
			member := goredis.Z{Score: float64(time.Now().UnixMilli()), Member: workload.Body(number, workload.BodySize)}
			return b.raw.ZAdd(ctx, "bare", member).Err()
		})
		check(b, err)
		check(b, b.raw.Del(b.ctx, "bare").Err())

		topic := b.newTopic()
		var publish, drain float64
		b.ReportMetric(b.serverTime(burst, func() {
			publish = b.publish(topic, workload.Publishing{Count: burst, Callers: callers, Due: workload.In(time.Millisecond)})
		}), "server-µs/publish")
		b.ReportMetric(b.serverTime(burst, func() { drain = b.drain(topic, burst) }), "server-µs/drain")
		b.ReportMetric(zadd.PerSecond, "zadd/s")
		b.ReportMetric(publish, "published/s")
		b.ReportMetric(drain, "drained/s")
		b.ReportMetric(publish/zadd.PerSecond, "publish/zadd")
		b.ReportMetric(drain/publish, "drain/publish")
	}
}

// BenchmarkReplaceTimers wants replace/publish of 0.7 or more. Both start from a topic on which 100,000
// messages wait, and they take turns, so that both meet the same noise. The figures are medians.
func BenchmarkReplaceTimers(tb *testing.B) {
	const names, rounds = 100_000, 5
	due := func(int) time.Time { return time.Now().Add(time.Hour + mathrand.N(24*time.Hour)) }
	b := newBench(tb)
	for b.Loop() {
		check(b, b.raw.ConfigSet(b.ctx, "auto-aof-rewrite-percentage", "0").Err())
		results := map[string][]float64{}
		measure := func(name string, timers bool) (rate float64) {
			check(b, b.raw.FlushAll(b.ctx).Err())
			topic, empty := b.newTopic(), b.info("used_memory")
			b.publish(topic, workload.Publishing{Count: names, Callers: 2, Batch: 1000, Timers: timers, Due: due})
			bytes := (b.info("used_memory") - empty) / names
			server := b.serverTime(names, func() {
				rate = b.publish(topic, workload.Publishing{Count: names, Callers: callers, Timers: timers, Due: due})
			})
			for unit, value := range map[string]float64{name + "/s": rate, "server-µs/" + name: server, "B/" + name: bytes} {
				results[unit] = append(results[unit], value)
			}
			return rate
		}
		for range rounds {
			ratio := measure("timer", true) / measure("plain", false)
			results["replace/publish"] = append(results["replace/publish"], ratio)
		}
		for unit, values := range results {
			b.ReportMetric(slices.Sorted(slices.Values(values))[rounds/2], unit)
		}
	}
}

// BenchmarkBatches publishes 1,000 messages a call.
func BenchmarkBatches(tb *testing.B) {
	b := newBench(tb)
	for b.Loop() {
		topic := b.newTopic()
		b.ReportMetric(b.publish(topic, workload.Publishing{Count: burst, Callers: 2, Batch: 1000, Due: workload.In(0)}), "published/s")
		b.ReportMetric(b.drain(topic, burst), "drained/s")
	}
}

// BenchmarkLateness wants p99/timer of 2 or less.
func BenchmarkLateness(tb *testing.B) {
	b := newBench(tb)
	for b.Loop() {
		punctuality := b.lateness(b.newTopic())
		b.ReportMetric(punctuality.Late.Millis(50), "p50-ms")
		b.ReportMetric(punctuality.Late.Millis(99), "p99-ms")
		b.ReportMetric(punctuality.Timer.Millis(99), "timer-p99-ms")
		b.ReportMetric(punctuality.Ratio(99), "p99/timer")
	}
}

// BenchmarkIdle wants at most one command a second, those that scripts run included.
func BenchmarkIdle(tb *testing.B) {
	b := newBench(tb)
	for b.Loop() {
		const span = 2*maxPollInterval + time.Second
		ctx, cancel := context.WithCancel(b.ctx)
		consumed := make(chan error)
		go func() { consumed <- b.newTopic().Consume(ctx, func([]byte) {}) }()
		time.Sleep(time.Second) // connecting and joining the group are not idling
		before := commandsRun(b, b.raw)
		time.Sleep(span)
		b.ReportMetric(float64(commandsRun(b, b.raw)-before)/span.Seconds(), "commands/s")
		cancel()
		check(b, <-consumed)
	}
}

// BenchmarkMillionWaiting compares a topic on which a million messages wait with
// one on which 100,000 do, and reports the server's memory for each message.
func BenchmarkMillionWaiting(tb *testing.B) {
	b := newBench(tb)
	for b.Loop() {
		// A rewrite of the append-only file would fall on one measurement and not the other.
		check(b, b.raw.ConfigSet(b.ctx, "auto-aof-rewrite-percentage", "0").Err())
		measure := func(waiting int) (bytes, publish, p99 float64) {
			check(b, b.raw.FlushAll(b.ctx).Err())
			topic, empty := b.newTopic(), b.info("used_memory")
			b.publish(topic, workload.Publishing{Count: waiting, Callers: 2, Batch: 1000, Due: workload.In(2 * time.Hour)})
			bytes = (b.info("used_memory") - empty) / float64(waiting)
			p99 = b.lateness(topic).Late.Millis(99)
			return bytes, b.publish(topic, workload.Publishing{Count: 100_000, Callers: callers, Due: workload.In(time.Hour)}), p99
		}
		fewBytes, fewPublish, fewP99 := measure(100_000)
		bytes, publish, p99 := measure(1_000_000)
		b.ReportMetric(fewBytes, "B/message-of-100k")
		b.ReportMetric(bytes, "B/message-of-1M")
		b.ReportMetric(publish/fewPublish, "publish-1M/100k")
		b.ReportMetric(p99/fewP99, "p99-1M/100k")
	}
}

// BenchmarkMove wants export/publish and import/publish of 0.5 or more.
func BenchmarkMove(tb *testing.B) {
	b := newBench(tb)
	for b.Loop() {
		check(b, b.raw.ConfigSet(b.ctx, "auto-aof-rewrite-percentage", "0").Err())
		backend, err := newBackend(b.raw, Config{})
		check(b, err)
		for name, timers := range map[string]bool{"plain": false, "timer": true} {
			topic := b.newTopic()
			var publish float64
			server := b.serverTime(burst, func() {
				publish = b.publish(topic, workload.Publishing{Count: burst, Callers: 2, Batch: 1000, Timers: timers, Due: workload.In(time.Hour)})
			})
			b.ReportMetric(server, "server-µs/"+name+"-publish")
			measure := func(what string, work func()) {
				began := time.Now()
				b.ReportMetric(b.serverTime(burst, work), "server-µs/"+name+"-"+what)
				b.ReportMetric(burst/time.Since(began).Seconds()/publish, name+"-"+what+"/publish")
			}
			batches := make(chan driver.Batch, burst)
			measure("export", func() {
				_, err := backend.Export(b.ctx, []string{topic.Name}, false, func(_ context.Context, batch driver.Batch) error {
					batches <- batch
					return nil
				})
				check(b, err)
			})
			close(batches)
			measure("import", func() {
				var importers errgroup.Group
				importers.SetLimit(concurrentExports)
				for batch := range batches {
					importers.Go(func() error {
						for i := range batch.Items {
							batch.Items[i].Timer, batch.Items[i].Stamp = payload.TimerOf(batch.Items[i].Payload), stampNow()
						}
						return backend.Import(b.ctx, topic.Name, time.Now(), batch.Items)
					})
				}
				check(b, importers.Wait())
			})
		}
	}
}
