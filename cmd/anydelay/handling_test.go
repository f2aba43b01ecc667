//go:build unix

package main

import (
	"io"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
)

func (sh *shell) deadLetters() []line {
	sh.Helper()
	return sh.ok("dead", "list", topic, "--group", group).lines()
}

func TestCommandGetsTopicTimerAndHeaders(t *testing.T) {
	sh := newShell(t)
	sh.env["ANYDELAY_TIMER"] = "inherited"
	sh.publish(`{"in":"0s","body":"","timer":"chat 7","headers":{"a":"\"\u0000\n"},"headers_base64":{"b":"/w=="}}` + numbered(1, "0s"))
	script := `printf '%s\n' "$ANYDELAY_TOPIC|$ANYDELAY_TIMER|$ANYDELAY_HEADERS|$ANYDELAY_HEADERS_BASE64"`
	sh.consume("--count", "2", "--", "sh", "-c", script).exits(0).prints(`orders|chat 7|{"a":"\"\u0000\n"}|{"b":"/w=="}`+"\n", "orders||{}|{}\n")

	sh.publish(`{"in":"0s","body":"","timer":"a\u0000b"}`)
	sh.consume("--count", "1", "--", "true").exits(0)
	if dead := sh.deadLetters(); len(dead) != 1 || !strings.Contains(dead[0].Error, "ANYDELAY_TIMER") {
		t.Errorf("got %+v", dead)
	}
}

func TestPermanentExitSkipsTheRetries(t *testing.T) {
	sh := newShell(t)
	sh.publish(`{"in":"0s","body":"65"} {"in":"0s","body":"66"} {"in":"0s","body":"1"}`)
	sh.consume("--count", "4", "--permanent-exit", "64,65", "--permanent-exit", "66", "--",
		"sh", "-c", `[ "$ANYDELAY_ATTEMPT" = 2 ] || { echo refused >&2; exit "$(cat)"; }`).exits(0)
	for _, l := range sh.deadLetters() {
		if l.Body == "1" || l.Attempts != 1 || l.Error != "exit status "+l.Body+": refused" {
			t.Errorf("got %+v", l)
		}
	}
	sh.wantStored(2)
}

func TestTimeoutEndsTheCommandAndItsChildren(t *testing.T) {
	t.Parallel()
	const untilTestEnds = `while [ -e test.db ]; do sleep 0.05; done`
	for name, onTerm := range map[string]string{"ignores the signal": "", "exits with 0": "exit 0", "exits with the permanent code": "exit 65"} {
		t.Run(name, func(t *testing.T) {
			sh := newShell(t)
			sh.publish(numbered(1, "0s"))
			r, w := sh.pipe()
			p := sh.consume("--handler-timeout", "500ms", "--max-attempts", "2", "--permanent-exit", "65", "--",
				"sh", "-c", `trap '`+onTerm+`' TERM; (trap '' TERM; `+untilTestEnds+`) & `+untilTestEnds).to(w).start()
			w.Close()
			sh.await("the dead letter", p.stderr.has("dead letter"))
			p.signal(syscall.SIGTERM).exits(0)
			sh.check(r.SetReadDeadline(time.Now().Add(testTimeout)))
			if _, err := io.Copy(io.Discard, r); err != nil {
				t.Errorf("a command or its child still holds stdout: %v", err)
			}
			if dead := sh.deadLetters(); len(dead) != 1 || dead[0].Attempts != 2 || !strings.Contains(dead[0].Error, "timed out") {
				t.Errorf("got %+v", dead)
			}
		})
	}
}

func TestTimeoutOnStdoutEndsTheConsumer(t *testing.T) {
	sh := newShell(t)
	sh.publish(`{"in":"0s","body":"` + strings.Repeat(`\u0001`, 200_000) + `"}`) // more than a pipe holds
	_, unread := sh.pipe()
	sh.consume("--handler-timeout", "200ms", "--max-attempts", "1").to(unread).exits(1).says("stdout", "--handler-timeout")
	if dead := sh.deadLetters(); len(dead) > 0 {
		t.Fatalf("the message is a dead letter: %s", dead[0].Error)
	}
	sh.wantFirstAttempts(sh.take(1))
}

func TestRateHoldsMessagesBack(t *testing.T) {
	sh := newShell(t)
	sh.publish(numbered(16, "0s"))
	began := time.Now()
	lines := sh.consume("--count", "16", "--rate", "4 per 500ms").exits(0).lines()
	last := slices.MaxFunc(lines, func(a, b line) int { return a.Received.Compare(b.Received) })
	if took := last.Received.Sub(began); took < time.Second {
		t.Errorf("four periods' messages came in %s", took)
	}
	sh.wantFirstAttempts(lines)
}

func TestMessageThatKillsItsConsumerBecomesADeadLetter(t *testing.T) {
	sh := newShell(t)
	sh.env["ANYDELAY_BROKER"] += "?lease=2s"
	sh.publish(numbered(1, "0s"))
	const maxCrashes = 1
	for deaths := 0; ; deaths++ {
		if deaths > maxCrashes+3 {
			t.Fatalf("no dead letter after %d deaths", deaths)
		}
		p := sh.consume("--max-crashes", "1", "--", "sh", "-c", `echo started; while [ -e test.db ]; do sleep 0.05; done`).start()
		sh.await("the command or the dead letter", func() bool { return p.stdout.has("started")() || p.stderr.has("now a dead letter")() })
		if !p.stdout.has("started")() {
			p.signal(syscall.SIGTERM).exits(0)
			break
		}
		p.signal(syscall.SIGKILL).exits(-1)
	}
	if dead := sh.deadLetters(); len(dead) != 1 || !strings.Contains(dead[0].Error, "crash") {
		t.Errorf("got %+v", dead)
	}
}

func TestGroupIsCreatedPausedAndResumed(t *testing.T) {
	sh := newShell(t)
	sh.command("group", "pause", topic, group).exits(1).says("no SQLite file")
	sh.ok("group", "create", topic, group).says("created group restock")
	sh.ok("group", "create", topic, "audit")
	sh.ok("group", "pause", topic, group).says("paused group restock")
	sh.ok("group", "create", topic, group) // changes nothing
	sh.publish(numbered(1, "0s"))
	sh.ok("consume", topic, "--group", "audit", "--count", "1").prints("order-0")
	sh.consume("--for", "1s").exits(0).hides("order-0")

	waiting := sh.consume("--count", "1").start()
	sh.ok("group", "resume", topic, group).says("resumed group restock")
	sh.wantFirstAttempts(waiting.exits(0).prints("order-0").lines())
}
