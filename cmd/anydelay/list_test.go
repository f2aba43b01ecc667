//go:build unix

package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/creack/pty"
	"github.com/stretchr/testify/assert"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/testkit/broker"
)

// everyKind has a line of each kind that can wait, and three for addRetries.
const everyKind = `{"body":"plain","in":"3h","key":"customer-7","headers":{"a":"b"}}
{"body_base64":"/wA=","in":"4h","key_base64":"/g==","headers_base64":{"c":"/w=="}}
{"body":"named","due":"2030-01-31T09:00:00Z","name":"rent"}
{"body":"timer","in":"2h","timer":"chat-7","key":"customer-7"}
{"body":"fails","in":"0s"}
{"body":"fails too","in":"0s","timer":"chat-8"}
{"body":"snoozes","in":"0s","timer":"chat-9"}
`

// client is a program on the shell's broker.
func (sh *shell) client() *delay.Client {
	sh.Helper()
	client, err := delay.Open(sh.timeoutContext(), strings.ReplaceAll(sh.env["ANYDELAY_BROKER"], "sqlite:", "sqlite:"+sh.dir+"/"), delay.WithLogger(slog.New(slog.DiscardHandler)))
	sh.check(err)
	sh.Cleanup(func() { client.Close() })
	return client
}

// addRetries has the group put off that many due messages for five hours: by a snooze if the body says so, and otherwise by a failure.
func (sh *shell) addRetries(group string, count int) {
	sh.Helper()
	ctx, done := context.WithCancel(sh.timeoutContext())
	defer done()
	sh.check(sh.client().Consume(ctx, topic, func(_ context.Context, d delay.Delivery) error {
		if count--; count == 0 {
			done()
		}
		if string(d.Body) == "snoozes" {
			return delay.Snooze(5 * time.Hour)
		}
		return delay.RetryAfter(5*time.Hour, errors.New("the bank says no"))
	}, delay.Group(group), delay.Concurrency(1)))
	if count > 0 {
		sh.Fatalf("%d messages did not come", count)
	}
}

// export returns the lines of list, in order.
func (sh *shell) export(args ...string) string {
	sh.Helper()
	return strings.Join(slices.Sorted(strings.Lines(sh.ok(append([]string{"list", topic}, args...)...).stdout.String())), "")
}

func (sh *shell) importing(lines string) *process {
	return sh.command("publish", topic, "--file", "-", "--keep-ids").piped(lines)
}

func bodies(lines []line) (texts []string) {
	for _, l := range lines {
		texts = append(texts, l.Body)
	}
	return texts
}

func TestListAndGet(t *testing.T) {
	sh := newShell(t)
	ids := sh.publish(everyKind)
	sh.addRetries(group, 3)
	sh.ok("publish", "chats", "x", "--in", "1h")
	assert.Equal(t, "chats\norders\n", sh.ok("topics").stdout.String())
	assert.Equal(t, 7, strings.Count(sh.export(), "\n"))
	assert.Equal(t, []string{"timer", "plain"}, bodies(sh.ok("list", topic, "--soonest", "2").lines()))
	sh.ok("list", "ordres").says("there is no topic ordres")

	plain := sh.ok("get", topic, ids[0]).hides("group").lines()[0]
	assert.Equal(t, []any{ids[0], "customer-7", "b", plain.Due}, []any{plain.ID, plain.Key, plain.Headers["a"], plain.At})
	retry := sh.ok("get", topic, "--timer", "chat-8").lines()[0]
	assert.Equal(t, []any{ids[5], group, 1, "the bank says no"}, []any{retry.ID, retry.Group, retry.Attempts, retry.Error})
	assert.GreaterOrEqual(t, retry.At.Sub(retry.Due), 5*time.Hour)
	assert.NotEmpty(t, sh.ok("get", topic, "--timer", "chat-9").lines()[0].Note)

	sh.command("cancel", topic, "-").piped(sh.export("--key", "customer-7")).exits(0).says("cancelled 2 IDs")
	assert.Empty(t, sh.command("get", topic, ids[0]).exits(1).says(ids[0]+" is not waiting").stdout.String())
	sh.command("get", topic, "--timer", "chat-7").exits(1).says(`the timer "chat-7" is not waiting`)
	assert.Equal(t, 5, strings.Count(sh.export(), "\n"))
}

func TestListOutlastsTheTimeoutAndEndsWithItsReader(t *testing.T) {
	sh := newShell(t)
	const count = 2500 // more than a pipe holds
	sh.publish(numbered(count, "1h"))
	for _, after := range []string{"read", "close", "interrupt"} {
		r, w := sh.pipe()
		p := sh.command("list", topic, "--timeout", "3s").to(w).start()
		w.Close()
		_, err := r.Read(make([]byte, 1))
		sh.check(err)
		switch after {
		case "read":
			time.Sleep(4 * time.Second)
			rest, _ := io.ReadAll(r)
			assert.Len(t, sh.parse("{"+string(rest)), count)
			p.exits(0)
		case "close":
			r.Close()
			assert.Empty(t, p.exits(0).stderr.String())
		case "interrupt":
			p.signal(os.Interrupt)
			time.Sleep(time.Second) // a signal is not seen at once
			rest, _ := io.ReadAll(r)
			assert.Less(t, len(sh.parse("{"+string(rest))), count)
			p.exits(1).says("interrupted; the list is incomplete")
		}
	}
}

func TestExportAndImport(t *testing.T) {
	t.Parallel()
	for name, url := range map[string]func(*testing.T) string{
		"sqlite": func(*testing.T) string { return "sqlite:copy.db" },
		"redis":  func(t *testing.T) string { return broker.Shared(t, broker.Redis).URLWith("namespace", uniqueName()) },
		"rabbitmq": func(t *testing.T) string {
			return broker.Shared(t, broker.RabbitMQ).URLWith("namespace", uniqueName())
		},
		"kafka": func(t *testing.T) string {
			return broker.Shared(t, broker.Kafka).URLWith("namespace", uniqueName(), "levels", "2s,1h", "partitions", "1")
		},
	} {
		t.Run(name, func(t *testing.T) {
			sh := newShell(t)
			sh.ok("group", "create", topic, "audit")
			sh.ok("group", "create", topic, group)
			sh.publish(everyKind)
			sh.addRetries("audit", 3)
			sh.addRetries(group, 3)
			lines := sh.export()
			sh.command("publish", topic, "--file", sh.write("export.jsonl", lines)).exits(2).says("needs --keep-ids", "nothing was published")

			sh.env["ANYDELAY_BROKER"] = url(t)
			if name != "sqlite" {
				defer sh.removeNamespace("audit", group)
			}
			sh.ok("publish", topic, "another version", "--timer", "chat-8", "--in", "1h")
			first := sh.ok("publish", topic, "--file", "export.jsonl", "--keep-ids").says("imported 10 lines", "created group audit", "created group "+group)
			assert.Len(t, first.ids(), 10)
			assert.Equal(t, lines, sh.export())
			sh.importing(lines).exits(0).says("not added again: 9").hides("created")
			assert.Equal(t, lines, sh.export())

			sh.ok("purge", topic, "--yes")
			assert.Empty(t, sh.export())
			sh.importing(lines).exits(0).hides("not added")
			assert.Equal(t, lines, sh.export())

			// A retry reaches its own group alone, with its attempts, and not before its time.
			id, at := delay.After(-time.Hour, nil).ID, time.Now().Add(2*time.Second).Truncate(time.Millisecond)
			sh.importing(fmt.Sprintf(`{"id":"%s","body":"x","at":%q,"group":%q,"attempts":4}`, id, at.Format(time.RFC3339Nano), group)).exits(0)
			got := sh.take(1)[0]
			assert.Equal(t, []any{id.String(), 5, false}, []any{got.ID, got.Attempt, got.Received.Before(at)})
			assert.Zero(t, sh.inspect().Groups[0].Due)
		})
	}
}

func (sh *shell) removeNamespace(groups ...string) {
	ctx := sh.timeoutContext()
	backend, err := driver.Open(ctx, sh.env["ANYDELAY_BROKER"], slog.New(slog.DiscardHandler))
	sh.check(err)
	defer backend.Close()
	housekeeper, err := driver.As[driver.Housekeeper](backend)
	sh.check(err)
	sh.check(housekeeper.RemoveNamespace(ctx, driver.Usage{Topics: []string{topic}, Groups: groups}))
}

// inspected is what a script reads from "inspect --json" on a broker that can count.
type inspected struct {
	Waiting, Kept int
	NextDue       time.Time `json:"next_due"`
	Groups        []inspectedGroup
}

type inspectedGroup struct {
	Name                           string
	Due, Retrying, Dead, Consumers int
	LateMS                         int    `json:"late_ms"`
	LastError                      string `json:"last_error"`
	Paused                         bool
}

func (sh *shell) inspect(args ...string) (report inspected) {
	sh.Helper()
	decoder := json.NewDecoder(strings.NewReader(sh.ok(append([]string{"inspect", topic, "--json"}, args...)...).stdout.String()))
	decoder.DisallowUnknownFields()
	sh.check(decoder.Decode(&report))
	return report
}

func TestInspectSaysThatEveryMessageIsFailingAndWhy(t *testing.T) {
	sh := newShell(t)
	next := sh.publish(numbered(1, "2h") + numbered(20, "0s"))[0]
	sh.ok("inspect", topic).prints("NO GROUP     20 messages due")
	sh.addRetries(group, 20)
	sh.ok("inspect", topic).prints("\n\nFAILING      restock: all 20 of its unfinished messages failed, once,", "20  the bank says no", "1h to 3h")
	want := inspected{Waiting: 1, NextDue: sh.dueOf(next).UTC(), Groups: []inspectedGroup{{Name: group, Retrying: 20, LastError: "the bank says no"}}}
	assert.Equal(t, want, sh.inspect())
	assert.EqualValues(t, 20, sh.stats().Groups[0].Retrying)
	sh.ok("stats", topic).says("anydelay inspect orders")
	for _, command := range []string{"inspect ordres", "inspect ordres --json", "purge ordres --yes"} {
		assert.Empty(t, sh.command(strings.Fields(command)...).exits(1).says("there is no topic ordres").stdout.String())
	}
}

func TestPurgeAsksOnATerminalAndNeedsYesElsewhere(t *testing.T) {
	sh := newShell(t)
	sh.ok("group", "create", topic, group)
	sh.publish(numbered(3, "1h") + numbered(2, "0s"))
	sh.command("purge", topic).piped("y\n").exits(2).says("needs --yes", "nothing was purged")
	asked := func(answer string) *process {
		keyboard, terminal, err := pty.Open()
		sh.check(err)
		sh.Cleanup(func() { terminal.Close(); keyboard.Close() })
		p := sh.command("purge", topic).from(terminal).start()
		sh.await("the question", p.stderr.has("[y/N]"))
		_, err = keyboard.WriteString(answer)
		sh.check(err)
		return p.says("On sqlite:test.db, topic orders has 3 waiting, 2 due, 0 retrying and 0 dead")
	}
	asked("\n").exits(1).says("nothing was purged")
	asked("").signal(os.Interrupt).exits(1).says("interrupted; nothing was purged")
	asked("Yes\n").exits(0).says("purged topic orders")
	assert.Equal(t, inspected{Groups: []inspectedGroup{{Name: group}}}, sh.inspect())
}
