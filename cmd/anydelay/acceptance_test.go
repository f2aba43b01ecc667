//go:build unix

package main

import (
	"bufio"
	"cmp"
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/anydelay/anydelay/internal/cli/workload"
)

// These tests take minutes, so they run only on a broker that the environment names.
const (
	brokerVariable = "ANYDELAY_ACCEPTANCE_BROKER" // a relative SQLite path is in a temporary folder
	spreadVariable = "ANYDELAY_ACCEPTANCE_SPREAD" // from the first due time to the last
	leadVariable   = "ANYDELAY_ACCEPTANCE_LEAD"   // from publishing to the first due time
)

func acceptanceShell(t *testing.T) (_ *shell, topic string) {
	url := os.Getenv(brokerVariable)
	if url == "" {
		t.Skipf("set %s to a broker's URL", brokerVariable)
	}
	sh := newSerialShell(t)
	sh.env["ANYDELAY_BROKER"] = url
	return sh, "acceptance." + rand.Text()[:8]
}

func (sh *shell) durationOf(variable, fallback string) time.Duration {
	d, err := time.ParseDuration(cmp.Or(os.Getenv(variable), fallback))
	if err != nil {
		sh.Fatalf("%s: %v", variable, err)
	}
	return d
}

// timed runs a long command to its end.
func (p *process) timed() time.Duration {
	p.sh.Helper()
	p.timeout = 10 * time.Minute
	began := time.Now()
	p.exits(0)
	return time.Since(began).Round(time.Millisecond)
}

func TestAcceptanceOrderTimeouts(t *testing.T) {
	const orders = 100_000
	sh, topic := acceptanceShell(t)
	spread, lead := sh.durationOf(spreadVariable, "1m"), sh.durationOf(leadVariable, "10s")
	// The stride is prime, so the file is not in order of due time, and paid orders are everywhere.
	delayOf := func(order int) time.Duration { return lead + spread/orders*time.Duration(order*7919%orders) }
	isPaid := func(order int) bool { return order%2 == 0 }
	var file strings.Builder
	for order := range orders {
		fmt.Fprintf(&file, `{"body":"order-%d","in":"%s"}`+"\n", order, delayOf(order))
	}

	publish := sh.command("publish", topic, "--file", sh.write("orders.jsonl", file.String()))
	began := time.Now()
	t.Logf("published %d in %s", orders, publish.timed())
	ids := publish.ids()
	if len(ids) != orders {
		t.Fatalf("publish printed %d IDs", len(ids))
	}
	orderOf := map[string]int{}
	var paid []string
	for order, id := range ids {
		if orderOf[id] = order; isPaid(order) {
			paid = append(paid, id)
		}
	}
	cancel := sh.command("cancel", topic, "-").from(sh.open(sh.write("paid.txt", strings.Join(paid, "\n"))))
	t.Logf("cancelled %d in %s", len(paid), cancel.timed())
	if over := time.Since(began) - lead; over > 0 {
		t.Logf("the consumers start %s after the first due time, which counts as lateness: see %s", over.Round(time.Millisecond), leadVariable)
	}

	victim := sh.command("consume", topic, "--group", group).to(sh.create("victim.jsonl")).start()
	survivor := sh.command("consume", topic, "--group", group).to(sh.create("survivor.jsonl")).start()
	time.Sleep(time.Until(began.Add(lead + spread/2)))
	sh.await("the first consumer to take a message", func() bool { return sh.read("victim.jsonl") != "" })
	killed := time.Now()
	victim.signal(syscall.SIGKILL).exits(-1)
	time.Sleep(time.Until(began.Add(lead + spread)))

	wholeLines := func(name string) []line {
		text := sh.read(name)
		return sh.parse(text[:strings.LastIndexByte(text, '\n')+1])
	}
	ofVictim := wholeLines("victim.jsonl")
	unpaid := orders - len(paid)
	for seen, changed := 0, time.Now(); seen < unpaid && time.Since(changed) < testTimeout; time.Sleep(2 * time.Second) {
		distinct := map[string]bool{}
		for _, l := range slices.Concat(ofVictim, wholeLines("survivor.jsonl")) {
			distinct[l.ID] = true
		}
		if len(distinct) > seen {
			seen, changed = len(distinct), time.Now()
		}
	}
	survivor.signal(syscall.SIGTERM).exits(0)
	sh.ok("group", "delete", topic, group)
	ofSurvivor := sh.parse(sh.read("survivor.jsonl"))

	var early, paidArrived, duplicates int
	var late, lateBeforeKill workload.Samples
	arrived := map[int]bool{}
	for _, l := range slices.Concat(ofVictim, ofSurvivor) {
		order, known := orderOf[l.ID]
		if !known || l.Body != fmt.Sprint("order-", order) {
			t.Fatalf("never published: %+v", l)
		}
		if l.Received.Before(l.Due) || l.Due.Before(began.Add(delayOf(order))) {
			early++
		}
		switch {
		case isPaid(order):
			paidArrived++
		case arrived[order]:
			duplicates++
		default:
			arrived[order] = true
			late = append(late, l.Received.Sub(l.Due))
			if l.Received.Before(killed) {
				lateBeforeKill = append(lateBeforeKill, l.Received.Sub(l.Due))
			}
		}
	}
	t.Logf("%d of %d unpaid orders arrived (%d lines from the killed consumer, %d from the other); %d paid, %d early, %d duplicates",
		len(arrived), unpaid, len(ofVictim), len(ofSurvivor), paidArrived, early, duplicates)
	t.Logf("lateness of all: %s", percentiles(late))
	t.Logf("lateness before the kill: %s", percentiles(lateBeforeKill))
	if logged := victim.stderr.String() + survivor.stderr.String(); logged != "" {
		t.Logf("the consumers logged:\n%.4000s", logged)
	}
	if len(arrived) != unpaid || paidArrived > 0 || early > 0 {
		t.Error("every unpaid order must arrive, none early, and no paid one")
	}
}

func percentiles(samples workload.Samples) string {
	slices.Sort(samples)
	return fmt.Sprintf("p50 %.2f ms, p99 %.2f ms, worst %.2f ms", samples.Millis(50), samples.Millis(99), samples.Millis(100))
}

const millionLines = 1_000_000

// writeMillion holds nothing large, since a child's peak of memory starts from its parent's.
func (sh *shell) writeMillion(in string) string {
	file := bufio.NewWriter(sh.create("million.jsonl"))
	for i := range millionLines {
		fmt.Fprintf(file, `{"body":"%s","in":%q}`+"\n", base64.StdEncoding.EncodeToString(workload.Body(i, workload.BodySize*3/4)), in)
	}
	sh.check(file.Flush())
	return "million.jsonl"
}

// printsMillion runs a command that must print a million lines in bounded memory, and returns the file that has them.
func (sh *shell) printsMillion(args ...string) string {
	const limitInMB = 150
	out := args[0] + ".out"
	p := sh.command(args...).to(sh.create(out))
	took := p.timed()
	peakInMB := float64(p.ProcessState.SysUsage().(*syscall.Rusage).Maxrss) / 1e6
	if runtime.GOOS != "darwin" {
		peakInMB *= 1024
	}
	printed := 0
	for scanner := bufio.NewScanner(sh.open(out)); scanner.Scan(); {
		printed++
	}
	cpu := (p.ProcessState.UserTime() + p.ProcessState.SystemTime()).Round(time.Millisecond)
	sh.Logf("%s: %d lines in %s and %s of CPU, with a peak of %.0f MB", args[0], printed, took, cpu, peakInMB)
	if printed != millionLines || peakInMB >= limitInMB {
		sh.Errorf("%s must print %d lines in under %d MB", args[0], millionLines, limitInMB)
	}
	return out
}

func TestAcceptanceMillionLinesInBoundedMemory(t *testing.T) {
	sh, topic := acceptanceShell(t)
	sh.printsMillion("publish", topic, "--file", sh.writeMillion("0s"))
	sh.printsMillion("consume", topic, "--group", group, "--count", fmt.Sprint(millionLines))
	sh.ok("group", "delete", topic, group)
}

func TestAcceptanceMillionLinesAreExportedAndImportedInBoundedMemory(t *testing.T) {
	sh, topic := acceptanceShell(t)
	sh.printsMillion("publish", topic, "--file", sh.writeMillion("2h"))
	export := sh.printsMillion("list", topic)
	sh.command("purge", topic, "--yes").timed()
	sh.printsMillion("publish", topic, "--file", export, "--keep-ids")
	sh.command("purge", topic, "--yes").timed()
}
