package report

import (
	"encoding/xml"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"pgregory.net/rapid"

	_ "github.com/anydelay/anydelay/internal/testkit/seeded"
)

type rounds = map[Metric][]float64

func redisRun() Run {
	return Run{Suite: "redis", Size: 1, Contenders: []*Contender{
		{Name: Anydelay, Rounds: rounds{
			Publish: {100, 90, 400}, Drain: {999, 999, 999}, P99: {2, 3, 4}, Timer: {1, 1, 2}, Early: {0, 0, 0}, Bytes: {300},
		}},
		{Name: TunedAsynq, Rounds: rounds{Publish: {10, 20, 900}, Drain: {100, 100, 100}, P99: {1, 1, 1}, Early: {0, 0, 5}, Bytes: {400}}},
		{Name: "steady", Rounds: rounds{Publish: {50, 50, 50}, Drain: {111, 111, 111}, P99: {6, 6, 6}, Early: {0, 0, 0}}},
		{Name: "lossy", AtMostOnce: true, Rounds: rounds{Drain: {1998, 1998, 1998}, P99: {30, 30, 30}}},
	}}
}

func wantLines(t *testing.T, text string, lines ...string) {
	t.Helper()
	for _, line := range lines {
		if !strings.Contains(text, line) {
			t.Errorf("no %q in:\n%s", line, text)
		}
	}
}

func TestTargetsAreQuotientsOfMedians(t *testing.T) {
	wantLines(t, Results{redisRun()}.Targets(),
		"| Publishing from 64 callers ÷ the best peer (steady) | ≥ 2 | 2 | 1.8 to 8 | met |",
		"| Draining ÷ tuned asynq | ≥ 10 | 9.99 |  | **missed** |",
		"| Draining ÷ the best peer (lossy) | ≥ 5 | 0.5 |  | **missed** |",
		"consumer's crash (steady) | ≥ 5 | 9 |  | met |",
		"a Go timer's | ≤ 2 | 3 | 2 to 3 | **missed** |",
		"never early (steady) | < 1 | 0.5 | 0.333 to 0.667 | met |",
		"| Early messages (%) | ≤ 0 | 0 |  | met |",
		"asynq's | ≤ 0.75 | 0.75 |  | met |",
		"| sqlite | Draining ÷ River | ≥ 10 |  |  | not measured |",
	)
}

func TestEveryWinOfAPeerIsListed(t *testing.T) {
	want := `| Suite | What | Peer | Its figure | anydelay's |
| --- | --- | --- | --- | --- |
| redis | Drain (msg/s) | lossy (at most once) | 2,000 | 999 |
| redis | Late, p99 (ms) | asynq, tuned (fires early) | 1 | 3 |
`
	if got := (Results{redisRun()}).peersWins(); got != want {
		t.Errorf("got:\n%swant:\n%s", got, want)
	}
}

func TestAChangeEitherWayMissesTheMillionTarget(t *testing.T) {
	run := Run{Suite: "kafka-million", Size: 0.5, Contenders: []*Contender{
		{Name: Few, Rounds: rounds{Publish: {100}, P99: {1}, Memory: {10}}},
		{Name: Many, Rounds: rounds{Publish: {79}, P99: {1.19}, Memory: {13}}},
	}}
	wantLines(t, Results{run}.Targets(),
		"| 0.79 |  | **missed** at size 0.5 |", "| 1.19 |  | met at size 0.5 |", "| 1.3 |  | **missed** at size 0.5 |")
}

func TestAFailedRunReplacesTheLastAndShowsNoFigure(t *testing.T) {
	failed := redisRun()
	failed.Error = "3 were lost"
	text := Results{redisRun()}.With(failed).markdown("plot.svg")
	wantLines(t, text, "| Draining ÷ tuned asynq | ≥ 10 |  |  | **run failed** |", "3 were lost")
	if strings.Contains(text, "999") || strings.Contains(text, "| met") {
		t.Errorf("figures of a failed run:\n%s", text)
	}
}

func TestSuitesUnderLoadShareOneTable(t *testing.T) {
	run := func(suite string, r rounds) Run {
		return Run{Suite: suite, Size: 1, Contenders: []*Contender{{Name: Anydelay, Rounds: r}}}
	}
	failed := run("redis-link", rounds{P99: {777}, Timer: {1}})
	failed.Error = "3 were lost"
	text := Results{
		run("rabbitmq-link", rounds{P99: {2, 4, 8}, Timer: {1, 1, 1}}), run("kafka-link", rounds{P99: {12}, Timer: {2}}), failed,
		run("rabbitmq-topics", rounds{IdleSockets: {100}}), run("kafka-topics", rounds{IdleSockets: {100}}),
	}.markdown("plot.svg")
	wantLines(t, text,
		"| ≤ 5 | 4 (2 to 8), met | 6, **missed** | **run failed** |",
		"| ≤ 67 on Kafka | 100 | 100, **missed** |  |",
		"| < 100 | not measured |  |  |",
		"`redis-link` failed, so it has no figures:\n\n    3 were lost",
	)
	if strings.Contains(text, "###") || strings.Contains(text, "777") {
		t.Errorf("a table of one suite, or figures of a failed run:\n%s", text)
	}
}

func TestMedianSplitsTheValuesInHalves(t *testing.T) {
	if !math.IsNaN(median(nil)) || median([]float64{4, 1, 2, 9}) != 3 {
		t.Error("want NaN for no values, and the mean of the middle two of an even number")
	}
	rapid.Check(t, func(t *rapid.T) {
		values := rapid.SliceOfN(rapid.Float64Range(-1e9, 1e9), 1, 9).Draw(t, "values")
		middle, under, over := median(values), 0, 0
		for _, v := range values {
			if v < middle {
				under++
			} else if v > middle {
				over++
			}
		}
		if max(under, over) > len(values)/2 {
			t.Errorf("%d are under %v and %d over", under, middle, over)
		}
	})
}

func TestSavingKeepsThePagesTextAndOtherSuites(t *testing.T) {
	path := filepath.Join(t.TempDir(), "page.md")
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	must(os.WriteFile(path, []byte(strings.ReplaceAll("Before\n"+beginMark+"stale\n"+endMark+"After\n", "\n", "\r\n")), 0o600))
	for _, run := range []Run{redisRun(), {Suite: "sqlite", Size: 1}} {
		page, err := OpenPage(path)
		must(err)
		page.Results = page.Results.With(run)
		must(page.Save())
	}
	text, err := os.ReadFile(path)
	must(err)
	wantLines(t, string(text), "Before\n"+beginMark, endMark+"After\n", "(page.svg)", "### sqlite", "| steady | 50 | 111 | 6 |")
	if strings.Contains(string(text), "stale") {
		t.Error("the old figures are still there")
	}
	svg, err := os.ReadFile(strings.TrimSuffix(path, ".md") + ".svg")
	must(err)
	must(xml.Unmarshal(svg, new(struct{})))
	wantLines(t, string(svg), ">steady<", ">2,000<")

	must(os.WriteFile(path, []byte("Somebody's own page\n"), 0o600))
	if _, err := OpenPage(path); err == nil {
		t.Error("a page with no place for results was accepted")
	}
}

func TestTimersHaveTheirTargets(t *testing.T) {
	wantLines(t, Results{
		{Suite: "redis-replace", Size: 1, Contenders: []*Contender{
			{Name: Anydelay, Rounds: rounds{Publish: {100}, Replace: {60}}}, {Name: "BullMQ", Rounds: rounds{Replace: {20}}},
		}},
		{Suite: "kafka-replace", Size: 1, Contenders: []*Contender{{Name: Anydelay, Rounds: rounds{Publish: {100}, Replace: {60}}}}},
		{Suite: "sqlite-timers", Size: 1, Contenders: []*Contender{{Name: Anydelay, Rounds: rounds{ExtraFirings: {2}}}}},
		{Suite: "kafka-names", Size: 1, Contenders: []*Contender{{Name: Anydelay, Rounds: rounds{FewNames.Peak: {33}, FewSets.Peak: {30}}}}},
	}.Targets(),
		"plain publishing | ≥ 0.7 | 0.6 |  | **missed** |",
		"plain publishing | ≥ 0.45 | 0.6 |  | met |",
		"debounce (BullMQ) | ≥ 2 | 3 |  | met |",
		"| ≤ 0 | not measured | not measured | not measured | 2, **missed** |",
		"| < 1.2 | not measured | 1.1, met |",
	)
}

func TestAMoveIsJudgedByTheSlowerBroker(t *testing.T) {
	run := func(suite string, r rounds) Run {
		return Run{Suite: suite, Size: 1, Contenders: []*Contender{{Name: Anydelay, Rounds: r}}}
	}
	wantLines(t, Results{
		run("rabbitmq-waiting", rounds{Move: {60}, Batch: {100}, TargetBatch: {300}, List: {40}}),
		run("kafka-waiting", rounds{Move: {20}, Batch: {300}, TargetBatch: {50}, List: {600}}),
		run("redis-waiting", rounds{Move: {60}, Batch: {100}, FewGet: {10}, ManyGet: {21}}),
		run("sqlite-waiting", rounds{Move: {60}, TargetBatch: {100}, FewGet: {10}, ManyGet: {20}}),
	}.Targets(),
		"| ≥ 0.5 | 0.6, met | 0.4, **missed** | not measured | not measured |",
		"publishing in batches | ≥ 0.5 | 0.4, **missed** | 2, met |  |  |",
		"÷ 1,000 | ≤ 2 |  |  | 2.1, **missed** | 2, met |",
	)
}
