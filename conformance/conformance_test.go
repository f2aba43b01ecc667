package conformance

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/handling"
	"github.com/anydelay/anydelay/internal/testkit/bubble"
)

// recorder is a reporter that keeps what it is told.
type recorder struct {
	mu       sync.Mutex
	failures []string
	skipped  string
	cleanups []func()
}

func (*recorder) Helper()             {}
func (*recorder) Logf(string, ...any) {}
func (r *recorder) Cleanup(f func())  { r.cleanups = append(r.cleanups, f) }
func (r *recorder) Failed() bool      { return r.String() != "" }

func (r *recorder) String() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return strings.Join(r.failures, "\n")
}

func (r *recorder) Errorf(format string, args ...any) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.failures = append(r.failures, fmt.Sprintf(format, args...))
}

func (r *recorder) Fatalf(format string, args ...any) {
	r.Errorf(format, args...)
	runtime.Goexit()
}

func (r *recorder) Skipf(format string, args ...any) {
	r.skipped = fmt.Sprintf(format, args...)
	runtime.Goexit()
}

// runOnModel runs the chosen cases together in fake time, on a broker with the given flaws.
func runOnModel(t *testing.T, f flaws, settings settings, chosen func(name string) bool) map[string]*recorder {
	results := map[string]*recorder{}
	bubble.Test(t, func(*testing.T) {
		broker := newModelBroker(f)
		s := newSuite(broker.harness(), settings)
		s.launcher = broker
		defer time.Sleep(waitTimeout) // for the goroutines that a defect leaves behind
		defer s.close(&recorder{})
		process := handling.WithNewProcess(context.Background())
		s.newClient = func(b driver.Backend, opts ...delay.Option) client {
			if f.discardsLogs {
				opts = append(opts, delay.WithLogger(slog.New(slog.DiscardHandler)))
			}
			return apply[client](f.client, inProcess{delay.New(b, opts...), process})
		}
		var runs []func()
		for name, tc := range allCases() {
			if !chosen(name) {
				continue
			}
			r, position := &recorder{}, s.timeline.enter()
			results[name] = r
			runs = append(runs, func() {
				defer position.leave()
				defer func() {
					for _, cleanup := range slices.Backward(r.cleanups) {
						cleanup()
					}
				}()
				s.runCase(r, tc, position)
			})
		}
		var running sync.WaitGroup
		for _, run := range runs {
			running.Go(run)
		}
		s.timeline.run(&recorder{})
		running.Wait()
	})
	return results
}

func allCases() map[string]testCase {
	cases := map[string]testCase{}
	for _, p := range promises() {
		for _, tc := range p.cases {
			cases[p.name+"/"+tc.name] = tc
		}
	}
	return cases
}

func TestSoundBackendPasses(t *testing.T) {
	t.Parallel()
	for name, r := range runOnModel(t, flaws{}, settings{seed: 1}, func(string) bool { return true }) {
		if r.Failed() {
			t.Errorf("%s fails without a defect: %v", name, r)
		}
		// The model has every field, so only the clean restart is left out, and it must show.
		if (name == brokerStoppedCase) != (r.skipped != "") {
			t.Errorf("%s has the reason %q to be skipped", name, r.skipped)
		}
	}
}

func TestEachCaseHasADefect(t *testing.T) {
	for name := range allCases() {
		catches := func(d defect) bool { return d.caughtBy[name] != "" }
		if !slices.ContainsFunc(defects(), catches) {
			t.Errorf("no defect shows that %s can fail", name)
		}
	}
}

// soakRow runs a small soak, and returns its row of the report by column.
func soakRow(t *testing.T, f flaws) (map[string]string, *recorder) {
	t.Helper()
	soak := settings{seed: 2, soakMessages: 2000, soakFaults: 8, soakReport: filepath.Join(t.TempDir(), "soak.md")}
	r := runOnModel(t, f, soak, func(name string) bool { return name == randomRunCase })[randomRunCase]
	report, err := os.ReadFile(soak.soakReport)
	if err != nil {
		t.Fatal(err, r)
	}
	lines, row := strings.Split(string(report), "\n"), map[string]string{}
	for i, column := range strings.Split(lines[0], "|") {
		row[strings.TrimSpace(column)] = strings.TrimSpace(strings.Split(lines[2], "|")[i])
	}
	return row, r
}

func TestSoakReportsASoundBackend(t *testing.T) {
	t.Parallel()
	row, r := soakRow(t, flaws{})
	if r.Failed() {
		t.Errorf("the soak fails without a defect: %v", r)
	}
	for column, want := range map[string]string{
		"Backend": "conformance", "Seed": "2", "Lost": "0", "Early": "0", "Wrongly delivered": "0", "Duplicated without cause": "0",
		"Pauses": "3", "Poison messages": "2", "Not contained": "0", "Over the rate": "0", "Listed wrongly": "0",
		"Faults survived": "8 of 8: 1 broker killed, 1 broker stopped, 1 connections cut, 1 connections silent, " +
			"1 connections slow, 1 consumer killed, 1 publisher killed, 1 relay killed",
	} {
		if row[column] != want {
			t.Errorf("%s is %q, want %q", column, row[column], want)
		}
	}
	for column, want := range map[string]string{
		"Timer versions": `^\d+: \d+ cancelled by ID, \d+ cancelled by name, \d+ left alone, (\d+ purged, )?\d+ replaced$`,
		"Listings":       `^[1-9]\d+$`, "Purged": `^[1-9]\d+$`,
		"Snoozes": `^[1-9]\d+$`, "Deaths by poison": `^[2-8]$`, "Peak of the rate": `^[1-9]\d*%$`,
	} {
		if !regexp.MustCompile(want).MatchString(row[column]) {
			t.Errorf("%s is %q, want a match of %s", column, row[column], want)
		}
	}
}

func TestSoakNamesTheCausesOfAllowedDuplicates(t *testing.T) {
	t.Parallel()
	row, r := soakRow(t, flaws{repeats: &repetition{on: faultUndone, oldest: 4500 * time.Millisecond}})
	if want := "broker killed during handling"; !strings.Contains(row["By cause"], want) || row["Duplicated as allowed"] == "0" {
		t.Errorf("the report has %q by the causes %q, want some by %q: %v", row["Duplicated as allowed"], row["By cause"], want, r)
	}
}

func TestSoakCountsEachOffence(t *testing.T) {
	t.Parallel()
	row, _ := soakRow(t, flaws{
		put: dropEvery(50), outcome: everyNth(7, replaceAction(driver.Done, driver.Release)),
		client: func(c client) client { return earlyClient{c} }, // whose cancels miss, too
	})
	for _, column := range []string{"Lost", "Early", "Wrongly delivered", "Duplicated without cause"} {
		if n, err := strconv.Atoi(row[column]); err != nil || n == 0 {
			t.Errorf("%s is %q, want a count above 0", column, row[column])
		}
	}
}

func TestEachDefectIsCaught(t *testing.T) {
	t.Parallel()
	for _, d := range defects() {
		t.Run(d.name, func(t *testing.T) {
			t.Parallel()
			// A usual run skips the clean restart.
			settings := settings{seed: 1, full: d.caughtBy[brokerStoppedCase] != ""}
			results := runOnModel(t, d.flaws, settings, func(name string) bool { return d.caughtBy[name] != "" && name != randomRunCase })
			if d.caughtBy[randomRunCase] != "" {
				// The random run costs more than all other cases, so it has only the parts that the defect needs.
				f := d.flaws
				f.hasNoOutages = !f.forgets && (f.repeats == nil || f.repeats.on != faultUndone)
				f.lacksOptional = !slices.ContainsFunc(slices.Collect(maps.Keys(d.caughtBy)), isOptionalCase)
				maps.Copy(results, runOnModel(t, f, settings, func(name string) bool { return name == randomRunCase }))
			}
			for name, want := range d.caughtBy {
				switch r := results[name]; {
				case r == nil:
					t.Errorf("there is no case %s", name)
				case !strings.Contains(r.String(), want):
					t.Errorf("%s should fail and say %q, but says: %.1000s", name, want, r)
				}
			}
		})
	}
}

func TestEveryOffendingIDIsReported(t *testing.T) {
	var f findings
	msgs := dueNow("gone", 50)
	for _, m := range msgs {
		f.add(lost, m.ID, "is gone")
	}
	report := f.err("a group").Error()
	for _, m := range msgs {
		if !strings.Contains(report, m.ID.String()) {
			t.Errorf("the report leaves out %v:\n%s", m.ID, report)
		}
	}
}

func TestWrongVariableIsRefused(t *testing.T) {
	t.Setenv("ANYDELAY_SOAK_FAULTS", "many")
	if _, err := settingsFromEnv(); err == nil || !strings.Contains(err.Error(), "ANYDELAY_SOAK_FAULTS") {
		t.Errorf("got %v, want an error that names the variable", err)
	}
}
