//go:build unix

package main

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/anydelay/anydelay/internal/testkit/broker"
)

func (sh *shell) move(args ...string) *process {
	return sh.command(append([]string{"move", "--from", "sqlite:test.db", "--to", "sqlite:new.db"}, args...)...)
}

// rows returns move's table without its heading, and with single spaces.
func (p *process) rows() string { return strings.Join(strings.Fields(p.stdout.String())[7:], " ") }

func TestMoveTakesEveryStateAndCountsIt(t *testing.T) {
	sh := newShell(t)
	sh.publish(everyKind)
	sh.addRetries(group, 3)
	sh.publish(numbered(3, "0s"))
	sh.consume("--count", "1", "--max-attempts", "1", "--", "false").exits(0)
	sh.ok("group", "pause", topic, group)
	sh.ok("publish", "chats", "x", "--in", "1h")
	lines, report := sh.export(), sh.inspect()

	named := sh.move("chats", "chast").exits(0).says("moved 1 message; nothing of these topics is left", "check their names: chast\n")
	assert.Equal(t, "chast 0 0 0 0 0 0 chats 1 1 0 0 0 0", named.rows())
	assert.Equal(t, lines, sh.export())

	terminal, shown := sh.terminal()
	p := sh.command("move", "--broker", "sqlite:new.db from sqlite:test.db")
	p.Stderr = terminal
	assert.Contains(t, p.exits(0).rows(), "orders 10 4 3 2 1 0")
	sh.await("the closing line", shown.has("anydelay: moved 10 messages; nothing is left in sqlite:test.db"))
	assert.Regexp(t, regexp.MustCompile(`moving +\d+% \|.*\d+/10`), shown.String())
	assert.Empty(t, sh.export())
	assert.Equal(t, lines, sh.export("-b", "sqlite:new.db"))
	moved := sh.inspect("-b", "sqlite:new.db")
	moved.Groups[0].LateMS = report.Groups[0].LateMS
	assert.Equal(t, report, moved)
}

func TestMoveFailsWhileAHandlerHoldsAMessage(t *testing.T) {
	sh := newShell(t)
	sh.publish(numbered(1, "0s") + numbered(2, "1h"))
	consumer := sh.consume("--count", "1", "--", "sh", "-c", "echo > started; until [ -e finish ]; do sleep 0.1; done").start()
	sh.await("the handler", func() bool { return sh.read("started") != "" })
	p := sh.move("--wait", "2s").exits(1).says("a handler is still running", "moved 2 messages; left in sqlite:test.db: 1.")
	assert.Equal(t, "orders 2 2 0 0 0 1", p.rows())

	p = sh.move().start()
	sh.await("the start", p.stderr.has("moving from"))
	p.signal(os.Interrupt).exits(1).says("interrupted", "Run this again").prints("LEFT")

	sh.write("finish", "")
	consumer.exits(0)
	sh.move().exits(0).says("moved 0 messages; nothing is left")
}

func TestMoveRefusesOneBrokerUnderTwoNames(t *testing.T) {
	sh := newShell(t)
	sh.publish(numbered(2, "1h"))
	sh.check(os.Symlink("test.db", sh.dir+"/new.db"))
	sh.move().exits(2).says("are the same")
	sh.command("stats", topic, "-b", "sqlite:./test.db from sqlite:test.db").exits(2).says("are the same")
	sh.wantStored(2)
	sh.ok("move", "--from", "sqlite:test.db", "--to", "sqlite:test.db?namespace=other").says("moved 2 messages")
}

func TestCommandsOnTwoBrokers(t *testing.T) {
	sh := newShell(t)
	old := sh.publish(`{"body":"old","in":"0s"} {"body":"cancelled","in":"1h"} {"body":"replaced","in":"1h","timer":"t"} {"body":"stays","in":"2h"}`)
	sh.write("anydelay.yaml", "use: new from old\nbrokers:\n  old: sqlite:test.db\n  new: sqlite:new.db")
	delete(sh.env, "ANYDELAY_BROKER")
	sh.command("list", topic).exits(1).says("no SQLite file new.db")
	sh.command("publish", topic, "x", "--in", "1h", "-b", "sqlite:new.db from olf").exits(2).says("names only old, new")

	sh.publish(`{"body":"new","in":"0s"} {"body":"timer","in":"1h","timer":"t"}`)
	sh.ok("cancel", topic, old[1], "-b", "new from sqlite:test.db")
	assert.Equal(t, []string{"timer"}, bodies(sh.parse(sh.export("-b", "new"))))
	assert.Equal(t, []string{"timer", "stays"}, bodies(sh.parse(sh.export())))
	assert.ElementsMatch(t, []string{"old", "new"}, bodies(sh.take(2)))
	sh.importing(sh.export()).exits(0).says("not added again: 2")
	assert.Equal(t, 2, sh.inspect().Waiting)
	sh.command("relay").exits(2).says("only Kafka and RabbitMQ need a relay")
	sh.command("forward", topic, "-g", group, "--to", "new from old").exits(2).says("one Kafka topic")
	sh.ok("purge", topic, "--yes")
	sh.wantStored(0)
}

func TestTwoBrokersShowNoPassword(t *testing.T) {
	sh := newShell(t)
	address := broker.FreeAddress(t)
	redis, rabbit := fmt.Sprintf(loginURLs["redis"], address), fmt.Sprintf(loginURLs["rabbitmq"], address)
	run := func(command, pair string) *process {
		args := strings.Fields(command)
		for i := range args {
			args[i] = strings.Replace(args[i], "PAIR", pair, 1)
		}
		return sh.command(append(args, "--verbose")...)
	}
	for _, pair := range []string{rabbit + " from " + redis, "sqlite:a from " + rabbit} {
		for _, command := range []string{"publish t x --in 1s", "consume t -g g", "relay", "move", "list t"} {
			run(command+" -b PAIR", pair).exits(1).says(address, "connection refused").hides(password)
		}
	}
	for _, pair := range []string{
		redis + " from " + rabbit + " from " + redis, "sqlite:a from x" + redis, "sqlite:a from redis://user:" + password,
		"sqlite:a from " + redis + "?x=1", redis + "?x=1 from " + rabbit, "x" + redis + " from old",
	} {
		for _, command := range []string{"PAIR", "list PAIR", "get t PAIR", "list t --soonest=PAIR", "move --from sqlite:a --to PAIR", "consume t -g g -b PAIR"} {
			run(command, pair).exits(2).hides(password[:4])
		}
	}
}

func TestRelayServesTheLogOfTwoBrokers(t *testing.T) {
	sh := newShell(t)
	url := broker.Shared(t, broker.Kafka).URLWith("namespace", "cli-relay-pair", "relay", "off", "levels", "2s", "partitions", "1")
	topic := uniqueName()
	sh.ok("group", "create", topic, group, "-b", url)
	sh.ok("publish", topic, "relayed", "--in", "4s", "-b", url)
	relay := sh.command("relay", "-b", "sqlite:new.db from "+url).start()
	sh.ok("consume", topic, "--group", group, "--count", "1", "-b", url).prints("relayed")
	relay.signal(os.Interrupt).exits(0).says("relaying on kafka://").hides("sqlite")
	sh.ok("group", "delete", topic, group, "-b", url)
}
