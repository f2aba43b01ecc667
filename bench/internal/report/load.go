package report

import (
	"math"
	"slices"
	"strings"
)

// The metrics that only the suites under load have. Those called worst are the greatest
// lateness of another topic's messages, and processor time is a percentage of one core.
const (
	SmallBurstWorst     Metric = "smallBurstWorstMs"
	SmallBurstBefore    Metric = "smallBurstEarlierWorstMs"
	SmallBurstTook      Metric = "smallBurstSeconds"
	LargeBurstWorst     Metric = "largeBurstWorstMs"
	LargeBurstBefore    Metric = "largeBurstEarlierWorstMs"
	LargeBurstTook      Metric = "largeBurstSeconds"
	CrashLoopWorst      Metric = "crashLoopWorstMs"
	CrashLoopDuplicates Metric = "crashLoopDuplicates"
	CrashWorst          Metric = "crashWorstMs"
	CrashDuplicates     Metric = "crashDuplicates"
	OutageDuplicates    Metric = "outageDuplicates"
	CancelsPeak         Metric = "cancelsPeakMB"
	NamedPeak           Metric = "namedPeakMB"
	OneTopicCPU         Metric = "oneTopicBrokerPercent"
	SpreadCPU           Metric = "spreadBrokerPercent"
	OneOfManyCPU        Metric = "oneOfManyBrokerPercent"
	IdleCPU             Metric = "idleClientPercent"
	IdleSockets         Metric = "idleSockets"
	ExtraFirings        Metric = "extraFirings"
)

// The metrics of a topic on which many messages wait. P99 is then the lateness while another process looks at it.
const (
	FewGet      Metric = "fewGetMicroseconds"
	ManyGet     Metric = "manyGetMicroseconds"
	FewSoonest  Metric = "fewSoonestMicroseconds"
	ManySoonest Metric = "manySoonestMicroseconds"
	List        Metric = "listPerSecond"
	QuietP99    Metric = "quietP99Ms"
	LookingPeak Metric = "lookingPeakMB"
	TargetBatch Metric = "targetBatchPerSecond" // of the broker that it is moved to
	Move        Metric = "movePerSecond"
	MovePeak    Metric = "movePeakMB"
)

// The rates of publishing to RabbitMQ with its index turned off.
const (
	UnindexedPublish Metric = "unindexedPublishPerSecond"
	UnindexedBatch   Metric = "unindexedBatchPerSecond"
)

// TimerCosts are the metrics of a topic on which timers were set many times.
type TimerCosts struct {
	Start, Peak Metric // of a new consumer
	RunningPeak Metric // of one that ran meanwhile
	Disk        Metric
}

// The topics whose costs are compared.
var (
	ManyNames = timerCosts("manyNames") // a million names, each set once
	FewNames  = timerCosts("fewNames")  // a thousand, set a million times in all
	FewSets   = timerCosts("fewSets")   // the same, set a tenth as often
)

func timerCosts(topic Metric) TimerCosts {
	return TimerCosts{topic + "StartSeconds", topic + "PeakMB", topic + "RunningPeakMB", topic + "DiskMB"}
}

func (c TimerCosts) rows(topic string) []loadRow {
	return []loadRow{
		{what: topic + ": a consumer's start (s)", of: ours(c.Start)},
		{what: "Its peak memory (MB)", of: ours(c.Peak)},
		{what: "That of a consumer that ran meanwhile (MB)", of: ours(c.RunningPeak)},
		{what: "The growth of the broker's disk (MB)", of: ours(c.Disk)},
	}
}

// loadBrokers are the columns of the table. In lower case, each begins the names of its suites.
var loadBrokers = []string{"RabbitMQ", "Kafka", "Redis", "SQLite"}

// A loadRow is one figure of a scenario, on each broker that has it.
type loadRow struct {
	what   string
	of, to operand
	bound  bound  // the zero bound is no target
	onlyOn string // the one broker to which the bound applies, or ""
}

var (
	logBrokers   = loadBrokers[:2]
	storeBrokers = loadBrokers[2:]
	p99Row       = loadRow{what: "p99 lateness (ms)", of: ours(P99)}
)

func timerRow(work string) loadRow {
	return loadRow{what: work + ": p99 lateness ÷ a Go timer's", of: ours(P99), to: ours(Timer), bound: atMost(5)}
}

var scenarios = []struct {
	name    string
	brokers []string
	rows    []loadRow
}{
	{"orders", logBrokers, []loadRow{
		timerRow("100,000 orders due over a minute, half cancelled"), p99Row,
		{what: "Publishing them (msg/s)", of: ours(Batch)},
	}},
	{"steady", logBrokers, []loadRow{timerRow("1,000 msg/s, one a call, with delays up to 90 s"), p99Row}},
	{"burst", logBrokers, []loadRow{
		{what: "100,000 due at one instant: another topic's worst lateness (ms)", of: ours(SmallBurstWorst), bound: below(1000)},
		{what: "The same while they are published and wait (ms)", of: ours(SmallBurstBefore)},
		{what: "The last of the burst (s)", of: ours(SmallBurstTook)},
		{what: "2,000 of 512 KiB due at one instant: another topic's worst lateness (ms)", of: ours(LargeBurstWorst), bound: below(1000)},
		{what: "The same while they are published and wait (ms)", of: ours(LargeBurstBefore)},
		{what: "The last of the burst (s)", of: ours(LargeBurstTook)},
	}},
	{"crash", logBrokers, []loadRow{
		{what: "Another topic's consumer is killed every 4 s: worst lateness (ms)", of: ours(CrashLoopWorst), bound: below(1000)},
		{what: "Duplicates", of: ours(CrashLoopDuplicates), bound: atMost(0)},
		{what: "It is killed once, after two minutes: worst lateness (ms)", of: ours(CrashWorst), bound: below(1000)},
		{what: "Duplicates", of: ours(CrashDuplicates), bound: atMost(0)},
	}},
	{"outage", loadBrokers[:1], []loadRow{
		{what: "The broker is down for 30 s: worst lateness from 10 s after its return (ms)", of: ours(Worst), bound: below(100)},
		{what: "Duplicates", of: ours(OutageDuplicates)},
	}},
	{"cancels", logBrokers, []loadRow{
		{what: "A consumer's start with a million cancels pending, made one a call (s)", of: ours(CancelsStart), bound: atMost(3)},
		{what: "Eight groups in one process, 2 million cancels pending: peak memory (MB)", of: ours(CancelsPeak), bound: atMost(120)},
		{what: "The same with 2 million named messages (MB)", of: ours(NamedPeak), bound: atMost(120)},
	}},
	{"topics", logBrokers, []loadRow{
		{what: "100 msg/s over 500 topics ÷ over the only topic: the broker's CPU", of: ours(SpreadCPU), to: ours(OneTopicCPU), bound: atMost(2)},
		{what: "The same ÷ over one of the 500", of: ours(SpreadCPU), to: ours(OneOfManyCPU)},
		{what: "The broker's CPU over 500 topics (% of a core)", of: ours(SpreadCPU)},
		{what: "500 idle topics in one process: its sockets", of: ours(IdleSockets), bound: atMost(67), onlyOn: "Kafka"},
		{what: "Its CPU (% of a core)", of: ours(IdleCPU), bound: atMost(3), onlyOn: "Kafka"},
	}},
	{"link", loadBrokers[:3], []loadRow{timerRow("A link of 100 ms each way"), p99Row}},
	{"timers", loadBrokers, []loadRow{
		timerRow("100,000 timers, each replaced 20 times"), p99Row,
		{what: "Handler calls beyond one for each timer's last version", of: ours(ExtraFirings), bound: atMost(0)},
		{what: "Setting them (msg/s)", of: ours(Batch)},
	}},
	{"names", logBrokers, slices.Concat(
		ManyNames.rows("A million timers"), FewNames.rows("1,000 timers, set a million times in all"),
		[]loadRow{{
			what: "The same ÷ set 100,000 times: a new consumer's peak memory", of: ours(FewNames.Peak), to: ours(FewSets.Peak), bound: below(1.2),
		}},
	)},
	{"waiting", storeBrokers, []loadRow{
		{what: "`get`, a million waiting ÷ 1,000", of: ours(ManyGet), to: ours(FewGet), bound: atMost(2)},
		{what: "`get` among a million (µs)", of: ours(ManyGet)},
		{what: "The soonest 50, a million waiting ÷ 1,000", of: ours(ManySoonest), to: ours(FewSoonest), bound: atMost(2)},
		{what: "The soonest 50 of a million (µs)", of: ours(ManySoonest)},
	}},
	{"waiting", logBrokers, []loadRow{{what: "Listing a million ÷ publishing in batches", of: ours(List), to: ours(Batch), bound: atLeast(0.5)}}},
	{"waiting", loadBrokers, []loadRow{
		{what: "Listing a million (msg/s)", of: ours(List)},
		{what: "Publishing them in batches, measured once (msg/s)", of: ours(Batch)},
		{what: "Listing and inspecting them: peak memory (MB)", of: ours(LookingPeak), bound: below(150)},
		{what: "p99 lateness of 1,000 msg/s meanwhile ÷ with nobody looking", of: ours(P99), to: ours(QuietP99), bound: atMost(2)},
		{what: "p99 lateness meanwhile (ms)", of: ours(P99)},
		{what: "A Go timer's meanwhile (ms)", of: ours(Timer)},
		{what: "Worst lateness meanwhile (ms)", of: ours(Worst)},
		{
			what: "Moving them ÷ the slower broker's batch rate, measured once: RabbitMQ to Kafka, Kafka to SQLite, Redis to RabbitMQ, SQLite to Redis",
			of:   ours(Move), to: lower(ours(Batch), ours(TargetBatch)), bound: atLeast(0.5),
		},
		{what: "Moving them (msg/s)", of: ours(Move)},
		{what: "The mover's peak memory (MB)", of: ours(MovePeak), bound: below(150)},
	}},
	{"index", loadBrokers[:1], []loadRow{
		{what: "Publishing from 64 callers ÷ with the index for listing turned off", of: ours(Publish), to: ours(UnindexedPublish), bound: atLeast(0.85)},
		{what: "The same in batches", of: ours(Batch), to: ours(UnindexedBatch), bound: atLeast(0.85)},
	}},
}

func loadSuite(broker, scenario string) string { return strings.ToLower(broker) + "-" + scenario }

func isUnderLoad(suite string) bool {
	for _, s := range scenarios {
		if strings.HasSuffix(suite, "-"+s.name) {
			return true
		}
	}
	return false
}

// underLoad returns one table of all scenarios, and the errors of those that failed.
func (rs Results) underLoad() string {
	rows := [][]string{append([]string{"Suite", "What", "Target"}, loadBrokers...)}
	for _, s := range scenarios {
		suite := "`*-" + s.name + "`"
		for _, row := range s.rows {
			cells := []string{suite, row.what, row.bound.text}
			if row.onlyOn != "" {
				cells[2] += " on " + row.onlyOn
			}
			for _, broker := range loadBrokers {
				cell := ""
				if slices.Contains(s.brokers, broker) {
					cell = row.cell(broker, rs.run(loadSuite(broker, s.name)))
				}
				cells = append(cells, cell)
			}
			rows, suite = append(rows, cells), ""
		}
	}
	text := "Medians, with the range of the rounds.\n\n" + table(rows)
	for _, run := range rs {
		if isUnderLoad(run.Suite) && run.Error != "" {
			text += "\n" + run.failure("`"+run.Suite+"`")
		}
	}
	return text
}

func (row loadRow) cell(broker string, run Run) string {
	t := target{of: row.of, to: row.to, bound: row.bound}
	judged := row.bound.holds != nil && (row.onlyOn == "" || row.onlyOn == broker)
	if !judged {
		t.bound = atMost(math.Inf(1))
	}
	v := t.judge(run)
	if math.IsNaN(v.value) {
		return v.outcome
	}
	text := figure(v.value)
	if v.low != v.high {
		text += " (" + figure(v.low) + " to " + figure(v.high) + ")"
	}
	if judged {
		text += ", " + v.outcome
	}
	return text
}
