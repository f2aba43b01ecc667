//go:build move

package movetest

import (
	"bytes"
	"context"
	"io"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	_ "github.com/anydelay/anydelay/backends/all"
	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/cron"
)

const (
	ordersTopic    = "orders"
	keptTopic      = "kept"      // which has no group until the end
	schedulesTopic = "schedules" // whose only group is the running one

	runningGroup = "billing"
	pausedGroup  = "audit" // until the end
	lateGroup    = "late"

	// overlap is how long the old and the new program of a rolling deploy run side by side.
	overlap = time.Second
)

// groupsOf has the groups that are owed each message of a topic.
var groupsOf = map[string][]string{ordersTopic: {runningGroup, pausedGroup}, keptTopic: {lateGroup}}

// program is a client with its consumers.
type program struct {
	t      *testing.T
	client *delay.Client

	ctx       context.Context
	cancel    context.CancelFunc
	consuming sync.WaitGroup
}

// withoutHandlers drops the log lines about the failures that handlers return on purpose.
type withoutHandlers struct{ io.Writer }

func (w withoutHandlers) Write(line []byte) (int, error) {
	if bytes.Contains(line, []byte(errDeclined.Error())) {
		return len(line), nil
	}
	return w.Writer.Write(line)
}

func open(t *testing.T, url string) *program {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), waitTimeout)
	defer cancel()
	logger := slog.New(slog.NewTextHandler(withoutHandlers{t.Output()}, &slog.HandlerOptions{Level: slog.LevelWarn}))
	client, err := delay.Open(ctx, url, delay.WithLogger(logger))
	require.NoError(t, err)
	p := &program{t: t, client: client}
	p.ctx, p.cancel = context.WithCancel(t.Context())
	t.Cleanup(p.stop)
	return p
}

// consume returns a channel that is closed once the consumer has joined its group.
func (p *program) consume(topic, group string, h delay.Handler) <-chan struct{} {
	joined := make(chan struct{})
	signal := sync.OnceFunc(func() { close(joined) })
	p.consuming.Go(func() {
		defer signal()
		assert.NoError(p.t, p.client.Consume(p.ctx, topic, h, delay.Group(group), delay.OnReady(func(ready bool) {
			if ready {
				signal()
			}
		})))
	})
	return joined
}

func (p *program) stop() {
	p.cancel()
	p.consuming.Wait()
	assert.NoError(p.t, p.client.Close())
}

// deployment is the programs that run: one, or two during a rolling deploy.
type deployment struct {
	t       *testing.T
	history *history

	mu       sync.RWMutex // guards programs, and is held for reading during a call
	programs []*program
}

// roll starts a program on the URL, and then stops the one before it.
func (d *deployment) roll(url string) *program {
	d.t.Helper()
	p := open(d.t, url)
	for _, joined := range []<-chan struct{}{
		p.consume(ordersTopic, runningGroup, d.history.handle), p.consume(ordersTopic, pausedGroup, d.history.handle),
		p.consume(schedulesTopic, runningGroup, cron.Repeat(d.history.runOccurrence)),
	} {
		select {
		case <-joined:
		case <-time.After(waitTimeout):
			d.t.Fatalf("a consumer has not joined its group after %v", waitTimeout)
		}
	}
	for _, old := range d.set(append(slices.Clone(d.programs), p)...) {
		time.Sleep(overlap)
		d.set(p)
		old.stop()
	}
	return p
}

func (d *deployment) set(programs ...*program) (previous []*program) {
	d.mu.Lock()
	defer d.mu.Unlock()
	previous, d.programs = d.programs, programs
	return previous
}

func (d *deployment) withClient(call func(*delay.Client) error) error {
	d.mu.RLock()
	defer d.mu.RUnlock()
	return call(d.programs[rand.IntN(len(d.programs))].client)
}

// watchStalls returns a function that says how long the machine at most kept a bare timer waiting between two times.
func watchStalls(t *testing.T) func(from, to time.Time) time.Duration {
	const interval = 20 * time.Millisecond
	type stall struct{ from, to time.Time }
	var mu sync.Mutex
	var stalls []stall
	go func() {
		for t.Context().Err() == nil {
			expected := time.Now().Add(interval)
			if time.Sleep(interval); time.Since(expected) > interval {
				mu.Lock()
				stalls = append(stalls, stall{expected, time.Now()})
				mu.Unlock()
			}
		}
	}()
	return func(from, to time.Time) (longest time.Duration) {
		mu.Lock()
		defer mu.Unlock()
		for i := 0; i < len(stalls) && to.After(from); i++ {
			if s := stalls[i]; s.to.After(from) && s.from.Before(to) {
				longest = max(longest, s.to.Sub(s.from))
			}
		}
		return longest
	}
}
