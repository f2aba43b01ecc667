package report

import (
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
)

// Metric is something that is measured. Its name ends in its unit.
type Metric string

// The metrics. Those called round are for one round delay, and the others for random delays.
const (
	Publish       Metric = "publishPerSecond"
	Batch         Metric = "batchPerSecond"
	Replace       Metric = "replacePerSecond"
	Drain         Metric = "drainPerSecond"
	EndToEnd      Metric = "endToEndPerSecond"
	P50           Metric = "p50Ms"
	P99           Metric = "p99Ms"
	Worst         Metric = "worstMs"
	Timer         Metric = "timerP99Ms"
	RoundP99      Metric = "roundP99Ms"
	RoundTimer    Metric = "roundTimerP99Ms"
	Early         Metric = "earlyPercent"
	Earliest      Metric = "earliestMs"
	Bytes         Metric = "bytes"
	Open          Metric = "openMs"
	Memory        Metric = "memoryMB"
	SmallBacklog  Metric = "smallBacklogMB"
	LargeBacklog  Metric = "largeBacklogMB"
	CancelsStart  Metric = "cancelsStartSeconds"
	CancelsMemory Metric = "cancelsMB"
	Waiting       Metric = "waitingMessages"
)

// The rates of publishing with long, odd delays while a consumer runs in the namespace.
const (
	PublishWithConsumer Metric = "publishWithConsumerPerSecond"
	BatchWithConsumer   Metric = "batchWithConsumerPerSecond"
)

type column struct {
	metric Metric
	title  string
}

// columns are the metrics in the order of the tables.
var columns = []column{
	{Waiting, "Waiting"},
	{Publish, "Publish (msg/s)"},
	{Batch, "In batches (msg/s)"},
	{Replace, "Replace a timer (msg/s)"},
	{PublishWithConsumer, "Publish, with a consumer (msg/s)"},
	{BatchWithConsumer, "In batches, with a consumer (msg/s)"},
	{Drain, "Drain (msg/s)"},
	{EndToEnd, "End to end (msg/s)"},
	{P50, "Late, p50 (ms)"},
	{P99, "Late, p99 (ms)"},
	{Worst, "Late, worst (ms)"},
	{Timer, "Go timer, p99 (ms)"},
	{RoundP99, "Round delay, p99 (ms)"},
	{Early, "Early (%)"},
	{Earliest, "Early, worst (ms)"},
	{Bytes, "Bytes a message"},
	{Open, "Open and publish (ms)"},
	{Memory, "Client memory (MB)"},
}

func (m Metric) isRate() bool { return strings.HasSuffix(string(m), "PerSecond") }

// beats reports whether a is better than b. Nothing beats or is beaten by NaN.
func (m Metric) beats(a, b float64) bool {
	if m.isRate() {
		return a > b
	}
	return a < b
}

// median is NaN for no values, as is every figure that was not measured.
func median(values []float64) float64 {
	if len(values) == 0 {
		return math.NaN()
	}
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// figure writes three significant digits.
func figure(value float64) string {
	if math.IsNaN(value) {
		return ""
	}
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(value, 'e', 2, 64), 64)
	return humanize.Commaf(rounded)
}
