package redis

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/testkit/broker"
)

const secret = "hunter2"

func wantError(t *testing.T, err, kind error, says string) {
	t.Helper()
	switch {
	case err == nil:
		t.Errorf("no error, want one that says %q", says)
	case kind != nil && !errors.Is(err, kind), !strings.Contains(err.Error(), says):
		t.Errorf("got %q, want %v that says %q", err, kind, says)
	case strings.Contains(err.Error(), "redis: redis:"):
		t.Errorf("%q repeats itself", err)
	case strings.Contains(err.Error(), secret):
		t.Errorf("%q shows the password", err)
	}
}

func TestWrongURLs(t *testing.T) {
	address := broker.FreeAddress(t)
	for url, says := range map[string]string{
		"redis://":    "no host",
		"unix://":     "path of a socket",
		"unix://HOST": "path of a socket",
		"redis:///0":  "no host",
		"unix:///run/none.sock?db=1&virtual_host=2":              "more than once",
		"redis://HOST?wait_replicas=all":                         "wait_replicas",
		"redis://user:SECRET":                                    "port",
		"redis://:SECRET/x@HOST":                                 "%2F",
		"redis://:SECRET%@HOST":                                  "%25",
		"redis://:SECRET@HOST,HOST":                              "redis+cluster://",
		"redis://:SECRET@HOST/zero":                              "database number",
		"redis://:SECRET@HOST/0/1":                               "database number",
		"redis://:SECRET@HOST?db=-1":                             "database number",
		"redis://:SECRET@HOST?leese=5s":                          "lease, max_active_conns",
		"redis://HOST?password=SECRET":                           `parameter "password" is another client's`,
		"redis://:SECRET@HOST?lease=1s":                          "from 2s to 1h",
		"redis://:SECRET@HOST?namespace=a:b":                     "namespace",
		"redis://:SECRET@HOST?read_timeout=soon":                 "read_timeout",
		"redis://:SECRET@HOST?pool_size=99999999999":             "pool_size",
		"redis://:SECRET@HOST?skip_verify=on":                    "tls=on",
		"rediss://:SECRET@HOST?tls=off":                          "always uses TLS",
		"rediss://:SECRET@HOST?tls_ca=missing.pem":               "missing.pem",
		"redis+cluster://:SECRET@HOST/1":                         "database 0 only",
		"redis+cluster://:SECRET@HOST?route_randomly=true":       "unknown parameter",
		"redis+cluster://:SECRET@HOST?pool_size=99999999999":     "pool_size",
		"redis+sentinel://:SECRET@HOST?sentinel_password=SECRET": "master_name",
		"redis+sentinel://HOST?sentinel_password=a&SECRET":       "unknown parameter",
	} {
		t.Run(url, func(t *testing.T) {
			_, err := driver.Open(t.Context(), strings.NewReplacer("SECRET", secret, "HOST", address).Replace(url), nil)
			wantError(t, err, driver.ErrInvalid, says)
		})
	}
}

func TestURLsReachTheClient(t *testing.T) {
	address := broker.FreeAddress(t)
	parsed, err := parseURL("REDIS://me:p%40ss@" + address + "/3?pool_size=7&max_retries=2&lease=1m&namespace=shop")
	check(t, err)
	client := parsed.newClient().(*goredis.Client)
	defer client.Close()
	if o := client.Options(); o.Addr != address || o.Username != "me" || o.Password != "p@ss" || o.DB != 3 ||
		o.PoolSize != 7 || o.MaxRetries != 2 || parsed.config != (Config{Namespace: "shop", Lease: time.Minute}) {
		t.Errorf("got %+v and %+v", o, parsed.config)
	}

	// The list must follow go-redis's own.
	for _, base := range []string{"redis://HOST?", "redis+cluster://HOST?", "redis+sentinel://HOST?master_name=m&"} {
		for _, name := range clientParams {
			if _, err := parseURL(strings.Replace(base, "HOST", address, 1) + name + "=1"); err != nil {
				t.Errorf("%s%s: %v", base, name, err)
			}
		}
	}
}

func TestUnreachableServer(t *testing.T) {
	address := broker.FreeAddress(t)
	for _, scheme := range []string{"redis", "rediss", "redis+cluster"} {
		printed := clientLog.String()
		_, err := driver.Open(t.Context(), scheme+"://:"+secret+"@"+address, nil)
		wantError(t, err, nil, "dial tcp "+address)
		if more := strings.TrimPrefix(clientLog.String(), printed); more != "" {
			t.Errorf("%s: go-redis printed %q", scheme, more)
		}
	}
	_, err := driver.Open(t.Context(), "redis+sentinel://:"+secret+"@"+address+"?master_name=m", nil)
	wantError(t, err, nil, "dial tcp "+address)
}

// firstRules are the permissions that the first release's manual gave, which must go on working.
const firstRules = "~shop:* &shop:* +eval +evalsha +subscribe +publish +ping +info +select +time " +
	"+exists +del +unlink +@sortedset +@hash"

// manualRules returns the permissions that follow a phrase in docs/redis.md.
func manualRules(t *testing.T, phrase string) string {
	t.Helper()
	manual, err := os.ReadFile("../../docs/redis.md")
	check(t, err)
	match := regexp.MustCompile(regexp.QuoteMeta(phrase) + "([^`\r\n]+)").FindSubmatch(manual)
	if match == nil {
		t.Fatalf("the manual has no %q", phrase)
	}
	return string(match[1])
}

const userPhrase, clusterPhrase, waitPhrase = "ACL SETUSER shop on >password ", "On a cluster, add `", "`wait_aof` need `"

func TestManualsAccountIsEnough(t *testing.T) {
	t.Parallel()
	server := broker.ForTest(t, broker.Redis, broker.WithConfig("appendfsync always",
		"user shop on >"+secret+" "+manualRules(t, userPhrase)+" "+manualRules(t, waitPhrase)))
	raw := rawClient(t, server)
	r := &fixture{t: t, ctx: t.Context(), raw: raw, namespace: "shop", prefix: keyPrefix("shop", testTopic)}
	r.open("redis://shop:" + secret + "@" + server.Addr() + "?namespace=shop&client_name=till&wait_aof=on")
	r.runEveryScript()
	r.runMoveScripts()
	check(t, r.idle("other").Close(r.ctx))
	eventually(t, "the channel is left", func() bool { return len(raw.PubSubChannels(r.ctx, "*other*").Val()) == 0 })
	if !strings.Contains(raw.ClientList(r.ctx).Val(), "name=till") {
		t.Error("no connection has the name")
	}
	// go-redis does without the one that fails, and Redis 7.0 lacks it.
	for _, denied := range raw.ACLLog(r.ctx, 100).Val() {
		if denied.Object != "client|setinfo" {
			t.Errorf("the account was denied %s", denied.Object)
		}
	}
}

func TestServerSettings(t *testing.T) {
	server := broker.ForTest(t, broker.Redis, broker.WithPassword(secret))
	raw := rawClient(t, server)
	open := func(userinfo string) (*fixture, error) {
		r := &fixture{t: t, ctx: t.Context(), raw: raw, namespace: "shop", prefix: keyPrefix("shop", testTopic)}
		b, err := driver.Open(r.ctx, "redis://"+userinfo+server.Addr()+"?namespace=shop", r.log.logger())
		if err == nil {
			r.adopt(b)
		}
		return r, err
	}
	openAs := func(rules string) *fixture {
		args := []any{"ACL", "SETUSER", "shop", "reset", "on", ">" + secret}
		for rule := range strings.FieldsSeq(rules) {
			args = append(args, rule)
		}
		check(t, raw.Do(t.Context(), args...).Err())
		r, err := open("shop:" + secret + "@")
		check(t, err)
		return r
	}
	wantWarnings := func(r *fixture, want ...string) {
		t.Helper()
		log := r.log.String()
		for _, says := range want {
			if !strings.Contains(log, says) {
				t.Errorf("no warning about %s in %q", says, log)
			}
		}
		if strings.Count(log, "\n") != len(want) {
			t.Errorf("want %d warnings, got %q", len(want), log)
		}
	}

	_, err := open("")
	wantError(t, err, driver.ErrRefused, "needs a password")
	_, err = open(":" + secret + "x@")
	wantError(t, err, driver.ErrRefused, "wrong user or password")
	r, err := open(secret + "@")
	check(t, err)
	wantWarnings(r)

	r = openAs(firstRules)
	r.runEveryScript()
	_, err = r.backend().Topics(r.ctx)
	wantError(t, err, driver.ErrRefused, "scan")
	_, err = r.backend().Identity(r.ctx)
	wantError(t, err, driver.ErrRefused, "+pexpireat")
	wantError(t, r.backend().Purge(r.ctx, testTopic), driver.ErrRefused, "+pexpireat")
	wantError(t, r.backend().Apply(r.ctx, testTopic, driver.Change{Put: []driver.Record{versionIn("chat", 0, "x")}}), driver.ErrRefused, "+pexpireat")
	r.wantKeys()
	wantWarnings(openAs(firstRules+" -info"), "INFO is not allowed")
	r = openAs(firstRules + " resetchannels")
	wantError(t, r.Put(r.ctx, testTopic, []driver.Record{recordIn(0, "x")}), driver.ErrRefused, "channel")
	r.wantKeys()
	_, err = r.subscribe("g").Fetch(r.ctx, roomy)
	wantError(t, err, driver.ErrRefused, "channel")

	check(t, raw.ConfigSet(r.ctx, "maxmemory-policy", "volatile-lru").Err())
	wantWarnings(openAs(firstRules))
	check(t, raw.ConfigSet(r.ctx, "maxmemory", "1gb").Err())
	r = openAs(firstRules + " +pexpireat")
	_, err = r.backend().Identity(r.ctx)
	check(t, err)
	wantWarnings(r, "may evict stamps")
	check(t, raw.Do(r.ctx, "CONFIG", "SET", "maxmemory-policy", "allkeys-lru", "appendonly", "no").Err())
	wantWarnings(openAs(firstRules), "allkeys-lru", "appendonly")
}

// Servers differ in how they print scores, word errors and treat a script's flags.
func TestOtherServers(t *testing.T) {
	for name, option := range map[string]broker.Option{"Redis" + broker.OldestRedis: broker.WithVersion(broker.OldestRedis), "Valkey": broker.WithValkey()} {
		t.Run(name, func(t *testing.T) {
			server := broker.ForTest(t, broker.Redis, option)
			r := newFixtureOn(t, server)
			r.runEveryScript()
			r.runMoveScripts()
			_, err := r.Redrive(r.ctx, testTopic, "none", nil)
			wantError(t, err, driver.ErrNoGroup, `"none"`)
			described, err := r.Backend.(*backend).Describe(r.ctx)
			if err != nil || !strings.HasPrefix(described.Product+described.Version, name) {
				t.Errorf("the server is %+v, %v", described, err)
			}
			check(t, r.raw.Do(r.ctx, "ACL", "SETUSER", "default", "-zadd").Err())
			wantError(t, r.Put(r.ctx, testTopic, []driver.Record{recordIn(0, "x")}), driver.ErrRefused, "")
			check(t, r.raw.Do(r.ctx, "ACL", "SETUSER", "default", "+zadd").Err())
			newFixtureOn(t, server).drainWhileFull()
		})
	}
}

func TestClockWarning(t *testing.T) {
	for offset, want := range map[time.Duration]bool{-time.Minute: true, 0: false, time.Minute: true} {
		var log logBuffer
		now := time.Now()
		warnOfSettings(map[string]string{"server_time_usec": fmt.Sprint(now.Add(offset).UnixMicro())}, now, log.logger().Warn)
		if got := strings.Contains(log.String(), "clocks"); got != want {
			t.Errorf("with Redis %s ahead, logged %q", offset, &log)
		}
	}
}

func TestNew(t *testing.T) {
	r := newFixture(t)
	b, err := New(r.ctx, r.raw, Config{Namespace: r.namespace})
	check(t, err)
	check(t, b.Put(r.ctx, testTopic, []driver.Record{recordIn(0, "by the caller's client")}))
	check(t, b.Close())
	check(t, r.raw.Ping(r.ctx).Err())
	r.wantPayloads(r.fetch(r.subscribe("g"), 1), "by the caller's client")

	_, err = New(r.ctx, nil, Config{})
	wantError(t, err, driver.ErrInvalid, "nil")
	_, err = New(r.ctx, r.raw, Config{Lease: time.Second})
	wantError(t, err, driver.ErrInvalid, "lease")
	_, err = New(r.ctx, r.raw, Config{Namespace: "{a}"})
	wantError(t, err, driver.ErrInvalid, "namespace")
	ring := goredis.NewRing(&goredis.RingOptions{})
	defer ring.Close()
	_, err = New(r.ctx, ring, Config{})
	wantError(t, err, driver.ErrInvalid, "Ring")
}
