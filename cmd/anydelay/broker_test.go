//go:build unix

package main

import (
	"fmt"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/anydelay/anydelay/internal/testkit/broker"
)

const password = "hunter2"

// loginURLs lack only an address.
var loginURLs = map[string]string{
	"redis":    "redis://user:" + password + "@%s",
	"rabbitmq": "amqp://user:" + password + "@%s",
	"kafka":    "kafka://user:" + password + "@%s?sasl=plain",
}

func TestBrokerIsFlagThenEnvironmentThenConfigThenDefault(t *testing.T) {
	sh := newShell(t)
	wantFile := func(name string, flags ...string) *process {
		t.Helper()
		p := sh.ok(append([]string{"publish", topic, "x", "--in", "1h"}, flags...)...)
		if sh.read(name) == "" {
			t.Errorf("%s was not used: %s", name, p)
		}
		return p
	}
	delete(sh.env, "ANYDELAY_BROKER")
	wantFile("anydelay.db").says("no broker is set", "sqlite:anydelay.db")
	for _, name := range []string{"anydelay", "variable", "flag"} {
		sh.write(name+".yaml", fmt.Sprintf("use: a\nbrokers:\n  a: sqlite:%[1]s-a\n  b: sqlite:%[1]s-${SUFFIX}\n  c: sqlite:%[1]s-c\n", name))
	}
	wantFile("anydelay-a").hides("no broker is set")
	sh.env["ANYDELAY_CONFIG"] = "variable.yaml"
	wantFile("variable-a")
	wantFile("flag-a", "--config", "flag.yaml")
	sh.env["ANYDELAY_BROKER"] = "b"
	sh.command("stats", topic).exits(2).says("variable.yaml, line 4", "SUFFIX is not set")
	sh.env["SUFFIX"] = "b"
	wantFile("variable-b")
	wantFile("variable-c", "--broker", "c")
}

func TestOnlyCommandsThatStoreCreateAFile(t *testing.T) {
	sh := newShell(t)
	for _, command := range []string{
		"stats t", "cancel t -", "dead list t -g g", "dead redrive t -g g --all", "group delete t g",
		"topics", "list t", "get t --timer a", "inspect t", "purge t --yes", "move --from sqlite:test.db --to sqlite:new.db",
	} {
		sh.command(strings.Fields(command)...).exits(1).says("no SQLite file test.db")
	}
	sh.wantEmptyFolder()
}

func TestSQLitesOwnURINamesTheSameFileInEveryCommand(t *testing.T) {
	sh := newShell(t)
	sh.publish(numbered(1, "1h"))
	sh.env["ANYDELAY_BROKER"] = "sqlite:file:test.db"
	sh.wantStored(1)
}

func TestWrongConfigNamesItsLineAndNoPassword(t *testing.T) {
	sh := newShell(t)
	delete(sh.env, "ANYDELAY_BROKER")
	url := "redis://:" + password + "@cache.invalid"
	for config, cause := range map[string]string{
		"use: a\nbroker:\n  a: " + url:                  `line 2: unknown key "broker"`,
		"use: b\nbrokers:\n  a: " + url:                 `line 1: "use" is "b", but anydelay.yaml names only a`,
		"brokers:\n  - " + url:                          "line 2",
		"brokers:\n\ta: " + url:                         "spaces, not tabs",
		"use: a\nbrokers:\n  a: " + url + "?namespace=": `broker "a": parameter "namespace"`,
	} {
		sh.write("anydelay.yaml", config)
		sh.command("stats", topic).exits(2).says(cause).hides(password)
	}
}

func TestMisplacedOrMalformedURLShowsNoPassword(t *testing.T) {
	sh := newShell(t)
	url := "redis://user:" + password + "@" + sh.silentAddress()
	for _, command := range []string{
		"URL", "stats URL", "stats t URL", "cancel t URL", "consume t -g URL", "consume t -g g -- URL", "stats t --timeout=URL",
		"stats t --config URL", "publish t --file URL", "publish t x --in URL", "publish t x --in 1s -H URL", "stats t -URL",
		"relay URL", "relay -b URL", "forward t -g g --to URL", "compare URL?x=1", "compare --json URL",
		"stats t -b xURL", "stats t -b URL?x=1", "stats t -b URL/%zz", "stats t -b URL:1",
		"stats t -b redis://user:" + password, "stats t -b user:" + password + "@cache.invalid", "stats t -b redis://:" + password + "/#@cache.invalid",
	} {
		sh.command(strings.Fields(strings.ReplaceAll(command, "URL", url))...).exits(2).hides(password[:4])
	}
}

func TestConnectionStringShowsNoPasswordInAnyCommand(t *testing.T) {
	t.Parallel()
	address := broker.FreeAddress(t)
	for name, pasted := range map[string]string{
		"StackExchange": "redis+cluster://" + address + ",password=" + password + "=,ssl=True",
		"no scheme":     "localhost,password=" + password + "@" + password,
		"Azure":         "Endpoint=sb://" + address + "/;SharedAccessKeyName=root;SharedAccessKey=" + password + "=",
		"JAAS":          "kafka://" + address + `?sasl=plain PlainLoginModule required username="me" password="` + password + `"`,
		"SQLite":        "sqlite:shop.db;Password=" + password,
	} {
		t.Run(name, func(t *testing.T) {
			sh := newShell(t)
			run := func(command string) *process {
				args := strings.Fields(command)
				for i := range args {
					args[i] = strings.Replace(args[i], "PASTED", pasted, 1)
				}
				return sh.command(args...).exits(2).hides(password[:4])
			}
			for _, misplaced := range []string{"PASTED", "stats PASTED", "stats t --timeout=PASTED", "cancel t PASTED", "publish t -f PASTED"} {
				run(misplaced)
			}
			run("forward t -g g --to PASTED").says("connection string")
			sh.env["ANYDELAY_BROKER"] = pasted
			for _, command := range []string{"demo", "publish t x --in 1s", "consume t -g g", "stats t", "dead list t -g g", "relay", "compare"} {
				run(command + " --verbose").says("connection string")
			}
			sh.wantEmptyFolder()
			delete(sh.env, "ANYDELAY_BROKER")
			sh.write("anydelay.yaml", "use: a\nbrokers:\n  a: "+pasted)
			run("stats t").says("connection string")
		})
	}
}

func TestAnotherClientsURLGetsAdviceInEveryCommand(t *testing.T) {
	sh := newShell(t)
	address := broker.FreeAddress(t)
	for url, advice := range map[string]string{
		"SASL_SSL://" + address:                      "write kafka://USER:PASSWORD@" + address + "?tls=on&sasl=plain ",
		"kafka://" + address + ",kafka://" + address: "write kafka://" + address + "," + address + "\n",
		sh.dir + "/redis.sock":                       "write redis+unix://" + sh.dir + "/redis.sock\n",
	} {
		for _, command := range []string{"stats t -b", "relay -b", "compare", "forward t -g g --to"} {
			sh.command(append(strings.Fields(command), url)...).exits(2).says(advice)
		}
	}
}

func TestHostThatCannotBeOneIsSkippedWithAWarning(t *testing.T) {
	address := broker.FreeAddress(t)
	newShell(t).command("stats", topic, "-b", "amqp://"+address+", ${UNSET}").exits(1).says("skipping hosts", "[2]", "connection refused").hides("UNSET")
}

// silentAddress takes connections, and never answers.
func (sh *shell) silentAddress() string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	sh.check(err)
	sh.Cleanup(func() { listener.Close() })
	return listener.Addr().String()
}

func TestUnreachableBrokerFailsWithTheCause(t *testing.T) {
	t.Parallel()
	for name, url := range loginURLs {
		t.Run(name, func(t *testing.T) {
			sh := newShell(t)
			address := broker.FreeAddress(t)
			sh.env["ANYDELAY_BROKER"] = fmt.Sprintf(url, address)
			for _, command := range []string{
				"demo", "publish t x --in 1s", "publish t -f -", "cancel t -", "consume t -g g", "stats t",
				"dead list t -g g", "dead discard t -g g --all", "group delete t g",
			} {
				sh.command(strings.Fields(command+" --verbose")...).exits(1).says(address, "connection refused").hides(password)
			}
			sh.env["ANYDELAY_BROKER"] = fmt.Sprintf(url, sh.silentAddress())
			sh.command("stats", topic, "--timeout", "200ms").exits(1).says("gave up after 200ms").hides(password)
			// The backend's own limit comes long before the command's.
			sh.consume().exits(1).says("cannot open").hides("gave up after").hides(password)
		})
	}
}

func TestPassword(t *testing.T) {
	sh := newShell(t)
	const awkward = password + "/@#?%& :"
	server := broker.ForTest(t, broker.Redis, broker.WithPassword(awkward))
	delete(sh.env, "ANYDELAY_BROKER")
	sh.write("anydelay.yaml", "use: redis\nbrokers:\n  redis: redis://:${SECRET}@"+server.Addr())
	sh.env["SECRET"] = password
	sh.consume("--verbose").exits(1).says("cannot open redis", "WRONGPASS").hides(password)

	sh.env["SECRET"] = awkward
	sh.publish(numbered(1, "0s"))
	p := sh.consume("--verbose").start()
	sh.await("the first message", p.stdout.has("order-0"))
	sh.check(server.Kill(t.Context()))
	sh.await("a word on the outage", p.stderr.has("the broker is unavailable"))
	sh.check(server.Restart(t.Context()))
	sh.publish(`{"body":"after the outage","in":"0s"}`)
	sh.await("the second message", p.stdout.has("after the outage"))
	p.signal(os.Interrupt).exits(0).hides(password)
}
