//go:build unix

package main

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/anydelay/anydelay/internal/testkit/broker"
)

func (sh *shell) wantFirstAttempts(lines []line) {
	sh.Helper()
	for _, l := range lines {
		if l.Attempt != 1 {
			sh.Fatalf("a failure was counted: %+v", l)
		}
	}
}

func TestCountLeavesTheRestUntouched(t *testing.T) {
	sh := newShell(t)
	sh.publish(numbered(100, "0s"))
	lines := append(sh.take(7), sh.take(93)...)
	sh.wantFirstAttempts(lines)
	distinct := map[string]bool{}
	for _, l := range lines {
		distinct[l.Body] = true
	}
	if len(distinct) != 100 {
		t.Errorf("%d distinct messages", len(distinct))
	}
	sh.wantStored(0)
}

func TestForOrCountWhicheverComesFirst(t *testing.T) {
	sh := newShell(t)
	sh.publish(numbered(1, "0s") + numbered(1, "1h"))
	sh.consume("--count", "1", "--for", "1d").exits(0).prints("order-0")
	began := time.Now()
	if lines := sh.consume("--count", "1", "--for", "300ms").exits(0).lines(); len(lines) > 0 || time.Since(began) < 300*time.Millisecond {
		t.Errorf("got %+v after %s", lines, time.Since(began))
	}
}

func TestClosedStdoutLosesNothingAndCountsNoFailure(t *testing.T) {
	sh := newShell(t)
	sh.publish(numbered(1, "0s"))
	r, w := sh.pipe()
	head := sh.consume("--max-attempts", "1").to(w).start()
	first, err := bufio.NewReader(r).ReadString('\n')
	sh.check(err)
	sh.wantFirstAttempts(sh.parse(first))
	r.Close()
	head.exits(0) // though no other message comes

	sh.publish(numbered(50, "0s"))
	sh.consume("--max-attempts", "1").to(w).exits(0)
	sh.consume("--max-attempts", "1", "--", "cat").to(w).exits(0)
	unwritable := sh.open(sh.write("read-only", ""))
	sh.consume("--max-attempts", "1").to(unwritable).exits(1).says("handed back")
	sh.wantFirstAttempts(sh.take(50))
}

func TestReaderThatLeavesMidwayCostsOnlyWhatWasWritten(t *testing.T) {
	sh := newShell(t)
	// No pipe holds one of these lines, so none is written before it is read.
	sh.publish(strings.Repeat(`{"in":"0s","body":"`+strings.Repeat(`\u0001`, 200_000)+`"}`, 6))
	r, w := sh.pipe()
	head := sh.consume("--max-attempts", "1").to(w).start()
	_, err := bufio.NewReader(r).ReadString('\n')
	sh.check(err)
	r.Close()
	head.exits(0)
	sh.wantFirstAttempts(sh.take(5))
	sh.wantStored(0)
}

func TestCommandGetsTheMessageAndNoShell(t *testing.T) {
	sh := newShell(t)
	id := sh.ok("publish", topic, "$(touch body); *", "--in", "0s", "--key", "$(touch key)").ids()[0]
	script := `cat; echo "|$ANYDELAY_ID|$ANYDELAY_KEY|$ANYDELAY_DUE|$ANYDELAY_ATTEMPT|$1"`
	got := sh.consume("--count", "1", "--", "sh", "-c", script, "sh", "$HOME *").exits(0).stdout.String()
	due := sh.dueOf(id).UTC().Format("2006-01-02T15:04:05.000Z")
	if want := "$(touch body); *|" + id + "|$(touch key)|" + due + "|1|$HOME *\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	sh.wantStored(0)
}

func TestFailedCommandIsRetried(t *testing.T) {
	sh := newShell(t)
	sh.publish(numbered(1, "0s"))
	sh.consume("--count", "2", "--", "sh", "-c", `echo "try $ANYDELAY_ATTEMPT"; [ "$ANYDELAY_ATTEMPT" = 2 ]`).
		exits(0).prints("try 1\ntry 2\n").says("exit status 1")
	sh.wantStored(0)
}

// blockedCommand starts a consumer of two messages, and returns once the first
// one's command runs. That goes on until there is a file named "go", or the test has ended.
func (sh *shell) blockedCommand(flags ...string) *process {
	sh.publish(numbered(2, "0s"))
	script := `echo started; until [ -e go ] || [ ! -e test.db ]; do sleep 0.05; done; echo finished`
	p := sh.consume(append(flags, "--concurrency", "1", "--max-attempts", "1", "--", "sh", "-c", script)...)
	p.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	sh.await("the command", p.start().stdout.has("started"))
	return p
}

func TestSignalDrains(t *testing.T) {
	t.Parallel()
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM} {
		t.Run(signal.String(), func(t *testing.T) {
			sh := newShell(t)
			p := sh.blockedCommand("--drain", "1h")
			sh.check(syscall.Kill(-p.Process.Pid, signal)) // to the whole group, as a terminal does
			sh.await("the drain", p.stderr.has("draining"))
			sh.write("go", "")
			if got := p.exits(0).stdout.String(); got != "started\nfinished\n" {
				t.Errorf("the commands printed %q", got)
			}
			sh.wantFirstAttempts(sh.take(1))
			sh.wantStored(0)
		})
	}
}

func TestSecondSignalAborts(t *testing.T) {
	sh := newShell(t)
	p := sh.blockedCommand("--drain", "1h").signal(os.Interrupt)
	sh.await("the drain", p.stderr.has("draining"))
	p.signal(os.Interrupt).exits(1).says("aborted").hides("finished")
	sh.take(2)
}

func TestCommandThatOutlastsTheDrainIsHandedBack(t *testing.T) {
	sh := newShell(t)
	sh.blockedCommand("--drain", "100ms").signal(syscall.SIGTERM).exits(0).hides("finished")
	sh.wantFirstAttempts(sh.take(2))
}

func TestKilledConsumerTakesItsCommandsAndTheirChildrenAlong(t *testing.T) {
	sh := newShell(t)
	sh.publish(`{"in":"0s","body":"leave a child"}`)
	const untilTestEnds = `while [ -e test.db ]; do sleep 0.05; done`
	script := `if [ "$(cat)" = "leave a child" ]; then
		(until [ -e go ] || [ ! -e test.db ]; do sleep 0.05; done; echo alive > left) >/dev/null 2>&1 &
	else
		trap '' TERM HUP; (echo started; ` + untilTestEnds + `) & ` + untilTestEnds + `
	fi`
	r, w := sh.pipe()
	p := sh.consume("--", "sh", "-c", script).to(w).start()
	w.Close()
	sh.await("the first command's success", func() bool { stats := sh.stats(); return len(stats.Groups) == 1 && stats.Groups[0].Due == 0 })
	sh.publish(numbered(2, "0s"))
	var stdout syncBuffer
	closed := make(chan struct{})
	go func() {
		defer close(closed)
		_, _ = io.Copy(&stdout, r)
	}()
	sh.await("both commands", stdout.has("started\nstarted\n"))

	p.signal(syscall.SIGKILL)
	select {
	case <-closed:
	case <-sh.timeoutContext().Done():
		t.Fatal("a command or its child still holds stdout")
	}
	sh.write("go", "")
	sh.await("what a finished command had left running", func() bool { return sh.read("left") != "" })
}

func TestConsumerThatCannotSettleStillEnds(t *testing.T) {
	t.Parallel()
	for name, flags := range map[string]string{"count": "--count 1", "signal": "--count 5"} {
		t.Run(name, func(t *testing.T) {
			sh := newShell(t)
			server := broker.ForTest(t, broker.Redis)
			sh.env["ANYDELAY_BROKER"] = "redis://" + server.Addr()
			sh.write("test.db", "") // the command runs while this exists
			p := sh.blockedCommand(strings.Fields(flags + " --drain 1s")...)
			sh.check(server.Kill(t.Context()))
			sh.write("go", "")
			if name == "signal" {
				p.signal(syscall.SIGTERM)
			}
			p.exits(0).says("--drain", "may come again")
		})
	}
}

func TestDeadLetters(t *testing.T) {
	sh := newShell(t)
	dead := func(action string, args ...string) *process {
		return sh.command(append([]string{"dead", action, topic, "--group", group}, args...)...)
	}
	ids := sh.publish(numbered(5, "0s"))
	sh.consume("--count", "5", "--max-attempts", "1", "--", "sh", "-c", `echo "no stock for $(cat)" >&2; exit 3`).exits(0)
	sh.ok("stats", topic).prints(group + "  0    5")
	if got, want := sh.ok("stats", topic, "--json").stdout.String(),
		`{"scheduled":0,"ladder":0,"kept":0,"groups":[{"name":"restock","due":0,"dead":5,"retrying":0}]}`+"\n"; got != want {
		t.Errorf("stats are %s, want %s", got, want)
	}
	letters := dead("list").exits(0).lines()
	for _, l := range letters {
		if l.Error != "exit status 3: no stock for "+l.Body || l.Attempts != 1 || l.FailedAt.IsZero() {
			t.Errorf("got %+v", l)
		}
	}
	if len(letters) != 5 {
		t.Fatalf("%d dead letters", len(letters))
	}

	dead("redrive", ids[0]).exits(0).prints("1 redriven")
	if got := sh.take(1)[0]; got.ID != ids[0] || got.Attempt != 1 {
		t.Errorf("got %+v", got)
	}
	dead("discard", ids[0], ids[1]).exits(0).prints("1 discarded").says("skipped 1 ID")
	listed, _, _ := strings.Cut(dead("list").exits(0).stdout.String(), "\n")
	dead("discard", "-").piped(listed).exits(0).prints("1 discarded")
	dead("discard", "-").piped("").exits(0).prints("0 discarded")
	dead("redrive", "--all").exits(0).prints("2 redriven")
	sh.take(2)
	sh.wantStored(0)
}

func TestGroupDelete(t *testing.T) {
	sh := newShell(t)
	sh.publish(numbered(3, "0s"))
	sh.take(1)
	sh.ok("group", "delete", topic, group)
	sh.ok("stats", topic).prints("no groups")
	sh.wantStored(0)
	for _, command := range []string{"group delete %s %s", "group pause %s %s", "group resume %s %s", "dead list %s -g %s", "dead redrive %s -g %s --all"} {
		sh.command(strings.Fields(fmt.Sprintf(command, topic, group))...).exits(1).says("no such group")
	}
}
