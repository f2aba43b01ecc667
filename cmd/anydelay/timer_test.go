//go:build unix

package main

import (
	"fmt"
	"strings"
	"testing"
)

func TestTimerIsReplacedWhateverItsDueTime(t *testing.T) {
	sh := newShell(t)
	sh.ok("publish", topic, "overdue", "--timer", "chat 7", "--in", "0s")
	sh.ok("publish", topic, "later", "--timer", "chat 7", "--in", "1h")
	id := sh.ok("publish", topic, "last", "--timer", "chat 7", "--in", "0s").ids()[0]
	printed := sh.consume("--count", "1").exits(0)
	if got := printed.lines()[0]; got.ID != id || got.Timer != "chat 7" || got.Body != "last" {
		t.Errorf("got %+v", got)
	}
	sh.wantStored(0)

	sh.publish(printed.stdout.String() + printed.stdout.String()) // an output line sets its timer again
	sh.wantStored(1)
	sh.consume("--count", "1", "--max-attempts", "1", "--", "false").exits(0)
	letter := sh.ok("dead", "list", topic, "-g", group).prints(`"timer":"chat 7"`).stdout.String()

	sh.publish(`{"timer": "chat 7", "body": "newer", "in": "0s"}`)
	sh.command("cancel", topic, "-").piped(letter).exits(0)
	if got := sh.take(1)[0]; got.Body != "newer" {
		t.Errorf("got %+v", got)
	}
}

func TestFileEndsWithEachTimersLastLine(t *testing.T) {
	sh := newShell(t)
	const timers, lines = 3, 9000 // more than two batches
	var file strings.Builder
	for i := range lines {
		fmt.Fprintf(&file, `{"timer":"t%d","body":"%d","in":"0s"}`+"\n", i%timers, i)
	}
	ids := sh.ok("publish", topic, "--file", sh.write("timers.jsonl", file.String())).ids()
	if len(ids) != lines {
		t.Fatalf("%d IDs for %d lines", len(ids), lines)
	}
	got := map[string]line{}
	for _, l := range sh.take(timers) {
		got[l.Timer] = l
	}
	for i := lines - timers; i < lines; i++ {
		if l := got[fmt.Sprint("t", i%timers)]; l.Body != fmt.Sprint(i) || l.ID != ids[i] {
			t.Errorf("got %+v, want line %d", l, i)
		}
	}
	sh.wantStored(0)
}

func TestCancelByTimerOrName(t *testing.T) {
	sh := newShell(t)
	for _, name := range []string{"a", "b,c", "d", "42", "kept"} {
		sh.ok("publish", topic, name, "--timer", name, "--in", "0s")
	}
	sh.publish(`{"body": "", "name": "rent", "due": "2020-01-31T08:00:00Z"}`)
	sh.ok("cancel", topic, "--name", "rent", "--due", "2020-01-31T09:00:00Z")
	sh.ok("cancel", topic, "--timer", "kept\r").says(`white space around "kept\r"`)
	sh.command("cancel", topic, "-").piped(`{"timer": " kept"}`).exits(0).says(`white space around " kept"`)
	sh.wantStored(6)

	sh.ok("cancel", topic, "--name", "rent", "--due", "2020-01-31 09:00", "--tz", "Europe/Berlin")
	sh.ok("cancel", topic, "--timer", "a", "--timer", "b,c", "--timer", "unknown").says("cancelled 3 timers")
	sh.command("cancel", topic, "-").piped(`{"timer": "d", "body": "d", "in": "0s"}` + "\n{\n  \"timer\": 42\n}\n").exits(0)
	sh.command("cancel", topic, "-").from(sh.open(sh.write("bad", `{"timer": "kept"}`+"\n"+`{"timer": ""}`))).exits(2).says("line 2", "nothing was cancelled")
	sh.wantStored(1)
	if got := sh.take(1)[0]; got.Timer != "kept" {
		t.Errorf("got %+v", got)
	}
}
