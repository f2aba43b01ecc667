package timertest

import (
	"context"
	"crypto/rand"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine"
	"github.com/anydelay/anydelay/internal/shared/payload"
)

const (
	waitTimeout = 2 * time.Minute
	group       = "g"
	// span stands for the day after which timers are checked.
	span = 5 * time.Second
)

type namespace struct {
	Broker
	url  string
	used driver.Usage
}

func newNamespace(t *testing.T, b Broker) *namespace {
	n := &namespace{Broker: b, url: b.URL(newName()), used: driver.Usage{Groups: []string{group}}}
	t.Cleanup(func() {
		f := n.open(t, "")
		f.retry(func() error { return f.backend.RemoveNamespace(f.ctx, n.used) })
	})
	return n
}

func (n *namespace) newTopic() string {
	topic := newName()
	n.used.Topics = append(n.used.Topics, topic)
	return topic
}

// fixture is a client, and a topic of its own.
type fixture struct {
	*testing.T
	namespace *namespace
	ctx       context.Context
	logger    *slog.Logger
	topic     string
	backend   *logengine.Backend
}

func newName() string { return "t" + strings.ToLower(rand.Text()[:10]) }

func (n *namespace) open(t *testing.T, topic string) *fixture {
	ctx, cancel := context.WithTimeout(context.Background(), waitTimeout)
	f := &fixture{T: t, namespace: n, ctx: ctx, logger: slog.New(slog.NewTextHandler(t.Output(), nil)), topic: topic}
	t.Cleanup(cancel)
	opened, err := driver.Open(ctx, n.url, f.logger)
	require.NoError(t, err)
	f.backend = opened.(*logengine.Backend)
	f.backend.SetTimerSpan(span)
	t.Cleanup(func() { require.NoError(t, f.backend.Close()) })
	return f
}

// another returns a new client, for the same topic.
func (f *fixture) another() *fixture { return f.namespace.open(f.T, f.topic) }

// letterCounter returns a function that counts the group's stored letters, cancelled or not, and deletes none.
func (f *fixture) letterCounter() func() (int, error) {
	transport, err := f.namespace.Transport(f.ctx, f.namespace.url, f.logger)
	require.NoError(f, err)
	f.Cleanup(func() { require.NoError(f, transport.Close()) })
	groups, err := transport.Groups(f.ctx, f.topic)
	require.NoError(f, err)
	return func() (count int, err error) {
		err = groups[group].Browse(f.ctx, logengine.Selection{}, func(_ context.Context, page []logengine.Letter, _ func([]logengine.Letter) error) (bool, error) {
			count += len(page)
			return true, nil
		})
		return count, err
	}
}

// retry repeats a call until it succeeds, as the core would.
func (f *fixture) retry(call func() error) {
	f.Helper()
	for err := call(); err != nil; err = call() {
		require.NoError(f, f.ctx.Err(), "the last error was %v", err)
		time.Sleep(200 * time.Millisecond)
	}
}

func version(name string, after time.Duration, body string) driver.Record {
	return driver.Record{
		ID:      driver.ID(delay.After(after, nil).ID),
		Payload: payload.Content{Body: []byte(body)}.WithTimer(name).Encode(),
		Timer:   payload.TimerID(name),
	}
}

func (f *fixture) put(records ...driver.Record) {
	f.Helper()
	f.retry(func() error { return f.backend.Put(f.ctx, f.topic, records) })
}

func (f *fixture) cancel(ids ...driver.ID) {
	f.Helper()
	f.retry(func() error { return f.backend.Cancel(f.ctx, f.topic, ids) })
}

func (f *fixture) bodyOf(r driver.Record) string {
	content, err := payload.Decode(r.Payload)
	require.NoError(f, err)
	return string(content.Body)
}

func (f *fixture) deadBodies() (bodies []string) {
	for letter, err := range f.backend.DeadLetters(f.ctx, f.topic, group) {
		require.NoError(f, err)
		bodies = append(bodies, f.bodyOf(letter.Record))
	}
	slices.Sort(bodies)
	return bodies
}

type consumer struct {
	*fixture
	sub    driver.Subscription
	closed bool
}

func (f *fixture) subscribe() *consumer {
	c := &consumer{fixture: f}
	f.retry(func() (err error) {
		c.sub, err = f.backend.Subscribe(f.ctx, f.topic, group)
		return err
	})
	f.Cleanup(c.close)
	return c
}

func (c *consumer) close() {
	if !c.closed {
		c.closed = true
		require.NoError(c, c.sub.Close(c.ctx))
	}
}

// expect fetches claims until it has one with each body. Any other that stands fails the test.
func (c *consumer) expect(bodies ...string) map[string]*driver.Claim {
	c.Helper()
	got := map[string]*driver.Claim{}
	for len(got) < len(bodies) {
		var claims []*driver.Claim
		c.retry(func() (err error) {
			claims, err = c.sub.Fetch(c.ctx, driver.Limit{Records: 100, Bytes: 1 << 20})
			return err
		})
		for _, claim := range claims {
			if c.status(claim) == driver.Withdrawn { // a Fetch may go by marks that are a moment old
				c.settle(driver.Outcome{Claim: claim, Action: driver.Done})
				continue
			}
			body := c.bodyOf(claim.Record)
			require.Contains(c, bodies, body)
			require.NotContains(c, got, body)
			got[body] = claim
		}
	}
	return got
}

// expectNoneFor fails if a claim comes before a record that is due after that long.
func (c *consumer) expectNoneFor(d time.Duration) {
	c.Helper()
	c.put(version(newName(), d, "last"))
	c.settle(driver.Outcome{Claim: c.expect("last")["last"], Action: driver.Done})
}

func (c *consumer) settle(outcomes ...driver.Outcome) {
	c.Helper()
	c.retry(func() error { return c.sub.Settle(c.ctx, outcomes) })
}

func (c *consumer) status(claim *driver.Claim) driver.Status {
	c.Helper()
	statuses, err := c.sub.Renew(c.ctx, []*driver.Claim{claim})
	require.NoError(c, err)
	return statuses[0]
}

func in(d time.Duration) time.Time { return time.UnixMilli(time.Now().Add(d).UnixMilli()) }

func retry(claim *driver.Claim, after time.Duration) driver.Outcome {
	return driver.Outcome{Claim: claim, Action: driver.Retry, At: in(after)}
}

func bury(claim *driver.Claim) driver.Outcome {
	return driver.Outcome{Claim: claim, Action: driver.Bury, At: in(0), Failures: 1, Error: "failed"}
}
