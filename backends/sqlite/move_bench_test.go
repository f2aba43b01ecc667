package sqlite

import (
	"context"
	"strconv"
	"testing"
	"time"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/cli/workload"
	"github.com/anydelay/anydelay/internal/shared/payload"
)

// BenchmarkExportAndImport wants each ratio to be 0.5 or more.
func BenchmarkExportAndImport(tb *testing.B) {
	plain := func(due func(int) time.Time) func(int) delay.Message {
		return func(n int) delay.Message { return delay.At(due(n), workload.Body(n, workload.BodySize)) }
	}
	for _, c := range []struct {
		name    string
		message func(int) delay.Message
	}{
		{"Waiting", plain(workload.In(time.Hour))},
		{"Scattered", plain(scattered(time.Hour))},
		{"Due", plain(workload.In(0))},
		{"Timers", func(n int) delay.Message {
			return delay.Timer(strconv.Itoa(n), time.Now().Add(time.Hour), workload.Body(n, workload.BodySize))
		}},
	} {
		tb.Run(c.name, func(tb *testing.B) {
			for tb.Loop() {
				b, ctx := newBench(tb), tb.Context()
				from, to := open(tb, b.path, Config{}), open(tb, tempPath(tb), Config{})
				check(tb, from.CreateGroup(ctx, "topic", "group"))
				check(tb, to.CreateGroup(ctx, "topic", "group"))
				perSecond := func(work func()) float64 {
					began := time.Now()
					work()
					return burst / time.Since(began).Seconds()
				}
				published := perSecond(func() {
					_, err := workload.Call(ctx, 2, burst/batchSize, func(ctx context.Context, number int) error {
						batch := make([]delay.Message, batchSize)
						for i := range batch {
							batch[i] = c.message(number*batchSize + i)
						}
						return b.topic.Client.Publish(ctx, "topic", batch...)
					})
					check(tb, err)
				})
				var batches []driver.Batch
				exported := perSecond(func() { exportAll(tb, from, "topic", func(batch driver.Batch) { batches = append(batches, batch) }) })
				imported := perSecond(func() {
					_, err := workload.Call(ctx, maxExporting, len(batches), func(_ context.Context, number int) error {
						items, stamp := batches[number].Items, stampNow()
						for i := range items {
							items[i].Timer, items[i].Stamp = payload.TimerOf(items[i].Payload), stamp
						}
						return to.Import(ctx, "topic", time.Unix(0, stamp.Clock), items)
					})
					check(tb, err)
				})
				wantNothingLeft(tb, from)
				tb.ReportMetric(published, "published/s")
				tb.ReportMetric(exported/published, "export/publish")
				tb.ReportMetric(imported/published, "import/publish")
			}
		})
	}
}
