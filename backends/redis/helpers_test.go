package redis

import (
	"context"
	"crypto/rand"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/testkit/broker"
)

const (
	testTopic = "orders"
	// testTimeout is how long a test waits for what must happen.
	testTimeout = 30 * time.Second
)

var (
	roomy = driver.Limit{Records: 1000, Bytes: 32 << 20}
	quiet = slog.New(slog.DiscardHandler)
)

// logBuffer collects the lines of a slog.Logger, or of go-redis's own logger.
type logBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

// clientLog has what go-redis would have printed to stderr.
var clientLog logBuffer

func (l *logBuffer) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *logBuffer) Printf(_ context.Context, format string, args ...any) {
	fmt.Fprintf(l, format+"\n", args...)
}

func (l *logBuffer) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

func (l *logBuffer) logger() *slog.Logger { return slog.New(slog.NewTextHandler(l, nil)) }

// failer is what both testing.TB and rapid.T can do.
type failer interface {
	Helper()
	Fatalf(format string, args ...any)
	Cleanup(func())
}

func check(t failer, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

func rawClient(t failer, server *broker.Server) *goredis.Client {
	t.Helper()
	address, _, _ := strings.Cut(server.URL(), "?") // go-redis knows none of the parameters
	options, err := goredis.ParseURL(address)
	check(t, err)
	options.TLSConfig = server.TLSConfig()
	client := goredis.NewClient(options)
	t.Cleanup(func() { client.Close() })
	return client
}

// fixture is a backend in a namespace of its own, with a way to look behind it.
type fixture struct {
	driver.Backend
	t         failer
	ctx       context.Context
	raw       *goredis.Client
	namespace string
	prefix    string
	log       logBuffer
}

func newFixture(t *testing.T, params ...string) *fixture {
	t.Helper()
	return newFixtureOn(t, broker.Shared(t, broker.Redis), params...)
}

func newFixtureOn(t failer, server *broker.Server, params ...string) *fixture {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), 2*testTimeout)
	t.Cleanup(cancel)
	r := &fixture{t: t, ctx: ctx, raw: rawClient(t, server), namespace: rand.Text()}
	r.prefix = keyPrefix(r.namespace, testTopic)
	t.Cleanup(func() {
		if keys := r.raw.Keys(ctx, r.namespace+":*").Val(); len(keys) > 0 {
			r.raw.Unlink(ctx, keys...)
		}
	})
	r.open(server.URLWith(append(params, "namespace", r.namespace)...))
	return r
}

// open replaces the fixture's backend.
func (r *fixture) open(url string) {
	r.t.Helper()
	b, err := driver.Open(r.ctx, url, r.log.logger())
	check(r.t, err)
	r.adopt(b)
}

func (r *fixture) adopt(b driver.Backend) {
	r.Backend = b
	r.t.Cleanup(func() { check(r.t, b.Close()) })
}

func (r *fixture) backend() *backend { return r.Backend.(*backend) }

// recordIn returns a record that is due after d. Its payload is just the text.
func recordIn(d time.Duration, text string) driver.Record {
	return driver.Record{ID: driver.ID(delay.After(d, nil).ID), Payload: []byte(text)}
}

func (r *fixture) put(records ...driver.Record) {
	r.t.Helper()
	check(r.t, r.Put(r.ctx, testTopic, records))
}

func (r *fixture) cancel(ids ...driver.ID) {
	r.t.Helper()
	check(r.t, r.Cancel(r.ctx, testTopic, ids))
}

func (r *fixture) subscribe(group string) driver.Subscription {
	r.t.Helper()
	sub, err := r.Subscribe(r.ctx, testTopic, group)
	check(r.t, err)
	r.t.Cleanup(func() { check(r.t, sub.Close(context.Background())) })
	return sub
}

// fetch waits for exactly n claims.
func (r *fixture) fetch(sub driver.Subscription, n int) []*driver.Claim {
	r.t.Helper()
	ctx, cancel := context.WithTimeout(r.ctx, testTimeout)
	defer cancel()
	var claims []*driver.Claim
	for len(claims) < n {
		more, err := sub.Fetch(ctx, driver.Limit{Records: n - len(claims), Bytes: roomy.Bytes})
		check(r.t, err)
		claims = append(claims, more...)
	}
	return claims
}

func (r *fixture) settle(sub driver.Subscription, outcome driver.Outcome, claims ...*driver.Claim) {
	r.t.Helper()
	var outcomes []driver.Outcome
	for _, claim := range claims {
		outcome.Claim = claim
		outcomes = append(outcomes, outcome)
	}
	check(r.t, sub.Settle(r.ctx, outcomes))
}

var done = driver.Outcome{Action: driver.Done}

func buryOutcome(reason string) driver.Outcome {
	return driver.Outcome{Action: driver.Bury, At: time.UnixMilli(time.Now().UnixMilli()), Failures: 1, Error: reason}
}

func (r *fixture) wantStatuses(sub driver.Subscription, claims []*driver.Claim, want ...driver.Status) {
	r.t.Helper()
	got, err := sub.Renew(r.ctx, claims)
	check(r.t, err)
	if !slices.Equal(got, want) {
		r.t.Fatalf("statuses = %v, want %v", got, want)
	}
}

func (r *fixture) wantPayloads(claims []*driver.Claim, want ...string) {
	r.t.Helper()
	var got []string
	for _, claim := range claims {
		got = append(got, string(claim.Payload))
	}
	slices.Sort(got)
	if !slices.Equal(got, want) {
		r.t.Fatalf("payloads = %q, want %q", got, want)
	}
}

// wantKeys compares the namespace's keys, less the topic's prefix and in order.
func (r *fixture) wantKeys(want ...string) {
	r.t.Helper()
	keys, err := r.raw.Keys(r.ctx, r.namespace+":*").Result()
	check(r.t, err)
	for i, key := range keys {
		keys[i] = strings.TrimPrefix(key, r.prefix)
	}
	if slices.Contains(want, "meta") { // it has consumers whenever a test has left a subscription open
		keys = slices.DeleteFunc(keys, func(key string) bool { return key == "consumers" })
	}
	slices.Sort(keys)
	if !slices.Equal(keys, want) {
		r.t.Fatalf("keys = %q, want %q", keys, want)
	}
}

// expireLeases spares a test the wait for a group's leases to run out.
func (r *fixture) expireLeases(group string) {
	r.t.Helper()
	const expire = "#!lua flags=allow-oom\nreturn redis.call('ZADD', KEYS[1], 1, ARGV[1])" // a full server refuses a plain ZADD
	key := r.prefix + "group:" + group + ":leases"
	tokens, err := r.raw.ZRange(r.ctx, key, 0, -1).Result()
	check(r.t, err)
	for _, token := range tokens {
		check(r.t, r.raw.Eval(r.ctx, expire, []string{key}, token).Err())
	}
}

func (r *fixture) deadLetters(group string) []driver.DeadLetter {
	r.t.Helper()
	var letters []driver.DeadLetter
	for letter, err := range r.DeadLetters(r.ctx, testTopic, group) {
		check(r.t, err)
		letters = append(letters, letter)
	}
	return letters
}

func eventually(t failer, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(testTimeout); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// runConcurrently runs subtests at once, whatever -parallel says: they mostly wait.
func runConcurrently(t *testing.T, tests map[string]func(*testing.T)) {
	var all sync.WaitGroup
	for name, test := range tests {
		all.Go(func() { t.Run(name, test) })
	}
	all.Wait()
}
