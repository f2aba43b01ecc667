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
)

// fixture is a client, and a topic of its own.
type fixture struct {
	*testing.T
	ctx     context.Context
	url     string
	topic   string
	backend *logengine.Backend
}

func newName() string { return "t" + strings.ToLower(rand.Text()[:10]) }

func open(t *testing.T, url, topic string) *fixture {
	ctx, cancel := context.WithTimeout(context.Background(), waitTimeout)
	t.Cleanup(cancel)
	opened, err := driver.Open(ctx, url, slog.New(slog.NewTextHandler(t.Output(), nil)))
	require.NoError(t, err)
	f := &fixture{T: t, ctx: ctx, url: url, topic: topic, backend: opened.(*logengine.Backend)}
	t.Cleanup(func() { require.NoError(t, f.backend.Close()) })
	return f
}

// retry repeats a call until it succeeds, as the core would.
func (f *fixture) retry(call func() error) {
	f.Helper()
	for err := call(); err != nil; err = call() {
		require.NoError(f, f.ctx.Err(), "the last error was %v", err)
		time.Sleep(50 * time.Millisecond)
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

// expect fetches claims until it has one with each body. Any other fails the test.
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
