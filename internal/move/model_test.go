package move_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/move"
)

// call is a publish or a cancel, from its start to its return.
type call struct {
	began, ended time.Time
	msg          *delay.Message // nil for a cancel
}

// model records the calls on each key, and the deliveries. Its rule is that of one broker: a
// version runs in each group unless a later call withdraws it, and calls that overlap may be in either order.
type model struct {
	*world
	programs  [2]*delay.Client // as now deployed
	callers   sync.WaitGroup
	consumers [2]func() // each stops one program's

	mu       sync.Mutex // guards the rest, and programs
	calls    map[string][]*call
	starts   map[string][]time.Time // by group, version and attempt
	finished map[string]int         // by group and version
	versions int
	again    map[delay.ID]func() // by version: makes another call on its key
}

var groups = []string{"live", "paused"}

// fate is what handlers do with a version, by its number.
type fate int

const (
	succeeds fate = iota
	failsOnce
	snoozes
	dies
	fates
)

func (m *model) handle(_ context.Context, d delay.Delivery) error {
	version, _ := strconv.Atoi(string(d.Body))
	name := fmt.Sprint(d.Group, version)
	assert.False(m, time.Now().Before(d.At) || d.At.Before(d.ID.Due()), "%s is early", name)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.starts[name] = append(m.starts[name], time.Now())
	first := len(m.starts[name]) == 1
	switch fate(version) % fates {
	case failsOnce:
		if first {
			return delay.RetryAfter(m.upTo(time.Minute), nil)
		}
		assert.True(m, d.Attempt == 2 || m.killed(), "%s lost its attempt", name)
	case snoozes:
		if first {
			return delay.Snooze(m.upTo(time.Minute))
		}
	case dies:
		if first {
			return delay.Permanent(errors.New("dead"))
		}
	}
	m.finished[name]++
	return nil
}

func (m *model) killed() bool {
	m.world.mu.Lock()
	defer m.world.mu.Unlock()
	return m.kills > 0
}

// deploy replaces one program, and waits until the old one's calls are over.
func (m *model) deploy(i int, client *delay.Client) {
	m.mu.Lock()
	m.programs[i] = client
	m.mu.Unlock()
	ctx, stop := context.WithCancel(m.Context())
	var running sync.WaitGroup
	for _, group := range groups {
		running.Go(func() { assert.NoError(m, client.Consume(ctx, topic, m.handle, delay.Group(group))) })
	}
	time.Sleep(8*m.slowest + m.upTo(3*time.Second))
	if m.consumers[i] != nil {
		m.consumers[i]()
	}
	m.consumers[i] = func() {
		stop()
		running.Wait()
	}
}

// key is a timer, a named message or an unnamed one.
type key struct {
	name  string
	id    delay.ID // by which it is cancelled
	build func(body []byte) delay.Message
	once  bool      // it is unnamed, and so is published only once
	until time.Time // a named one takes no calls after this
}

func (m *model) newKey(name string) key {
	due := func() time.Time { return time.Now().Add(m.upTo(2 * time.Minute)) }
	switch m.intN(3) {
	case 0:
		return key{name: name, id: delay.TimerID(name), build: func(body []byte) delay.Message { return delay.Timer(name, due(), body) }}
	case 1:
		at := due().Add(30 * time.Second).Truncate(time.Second)
		return key{name: name, id: delay.NamedID(name, at), until: at.Add(-20 * time.Second), build: func(body []byte) delay.Message { return delay.Named(name, at, body) }}
	}
	id := delay.At(due(), nil).ID
	return key{name: name, id: id, once: true, build: func(body []byte) delay.Message { return delay.Message{ID: id, Body: body} }}
}

// act publishes or cancels a key, through either program.
func (m *model) act(k key) {
	c := &call{began: time.Now()}
	if !k.until.IsZero() && c.began.After(k.until) {
		return
	}
	m.mu.Lock()
	program := m.programs[m.intN(2)]
	if m.versions++; len(m.calls[k.name]) == 0 || !k.once && m.intN(4) > 0 {
		c.msg = new(k.build([]byte(strconv.Itoa(m.versions))))
		m.again[c.msg.ID] = func() { m.act(k) }
	}
	m.calls[k.name] = append(m.calls[k.name], c)
	m.mu.Unlock()
	if c.msg != nil {
		assert.NoError(m, program.Publish(m.Context(), topic, *c.msg))
	} else {
		assert.NoError(m, program.Cancel(m.Context(), topic, k.id))
	}
	c.ended = time.Now()
}

// drive makes calls until ctx ends. Each key gets a few, some of them two at once, and is then left alone.
func (m *model) drive(ctx context.Context, number int) {
	for n := 0; ctx.Err() == nil; n++ {
		k := m.newKey(fmt.Sprint(number, "-", n))
		for range 1 + m.intN(3) {
			var calls sync.WaitGroup
			if calls.Go(func() { m.act(k) }); !k.once && m.intN(4) == 0 {
				calls.Go(func() { m.act(k) })
			}
			calls.Wait()
			if time.Sleep(m.upTo(8 * time.Second)); k.once {
				break
			}
		}
	}
}

// race makes calls on some of the keys that the mover has read and is about to write.
func (m *model) race(items []driver.Item) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, item := range items {
		if m.intN(4) == 0 {
			m.callers.Go(m.again[delay.ID(item.ID)])
		}
	}
}

// moveTo takes the steps of a move, with a mover that may be killed a few times.
func (m *model) moveTo(to, from *link, kills int) {
	for i := range m.programs {
		m.deploy(i, m.client(m.pair(from, to)))
	}
	m.deploy(0, m.client(m.pair(to, from)))
	if m.intN(2) == 0 {
		// An impatient operator starts the mover while a program still publishes to the old broker.
		ctx, stop := context.WithTimeout(m.Context(), 30*time.Second)
		_, _ = m.pair(to, from).Move(ctx, move.Options{})
		stop()
	}
	m.deploy(1, m.client(m.pair(to, from)))
	for {
		steps := -1
		if kills > 0 {
			kills, steps = kills-1, m.intN(6)
		}
		m.world.mu.Lock()
		m.moverSteps = steps
		m.world.mu.Unlock()
		_, err := m.pair(to, from).Move(m.Context(), move.Options{})
		m.world.mu.Lock()
		m.moverSteps = -1
		m.world.mu.Unlock()
		if err == nil {
			break
		}
		require.ErrorIs(m, err, errKilled)
		time.Sleep(m.upTo(20 * time.Second))
	}
	left, err := m.client(from).Inspect(m.Context(), topic)
	require.NoError(m, err)
	assert.Zero(m, left.Waiting+left.Kept)
	for _, g := range left.Groups {
		assert.Zero(m, g.Due+g.Retrying+g.Dead)
	}
	for i := range m.programs {
		m.deploy(i, m.client(to))
	}
}

func (m *model) check(resumed time.Time) {
	for key, calls := range m.calls {
		for _, group := range groups {
			// Of the calls that none follows, exactly one decides.
			lastVersions, lastCancels, survivors := 0, 0, 0
			for _, c := range calls {
				var withdrawn time.Time
				for _, other := range calls {
					if other.began.After(c.ended) && (withdrawn.IsZero() || other.ended.Before(withdrawn)) {
						withdrawn = other.ended
					}
				}
				if c.msg == nil {
					if withdrawn.IsZero() {
						lastCancels++
					}
					continue
				}
				name := group + string(c.msg.Body)
				version, _ := strconv.Atoi(string(c.msg.Body))
				for i, start := range m.starts[name] {
					redriven := i > 0 && fate(version)%fates == dies && c.msg.Timer != ""
					assert.False(m, !withdrawn.IsZero() && start.After(withdrawn.Add(time.Second)) && !redriven, "%s of %s ran after it was withdrawn", name, key)
					assert.False(m, group == "paused" && start.Before(resumed), "%s ran during the pause", name)
				}
				assert.False(m, m.finished[name] > 1 && m.kills == 0, "%s of %s was repeated", name, key)
				if withdrawn.IsZero() {
					lastVersions, survivors = lastVersions+1, survivors+min(m.finished[name], 1)
				}
			}
			assert.False(m, survivors == 0 && lastVersions > 0 && lastCancels == 0, "%s is lost to group %s", key, group)
			// The paused group runs nothing until all calls are over, so only one version can be left for it.
			assert.False(m, survivors > 1 && group == "paused", "%s has %d versions", key, survivors)
		}
	}
}

func TestMoveThereAndBackAgreesWithOneBroker(t *testing.T) {
	rapid.Check(t, func(draw *rapid.T) {
		seed, kills := rapid.Uint64().Draw(draw, "seed"), rapid.IntRange(0, 2).Draw(draw, "kills")
		slowest := rapid.SampledFrom([]time.Duration{time.Millisecond, 300 * time.Millisecond, 1500 * time.Millisecond}).Draw(draw, "slowest link")
		inWorld(t, seed, slowest, func(w *world) {
			m := &model{world: w, calls: map[string][]*call{}, starts: map[string][]time.Time{}, finished: map[string]int{}, again: map[delay.ID]func(){}}
			w.onRead = m.race
			admin := w.client(w.a)
			for _, group := range groups {
				require.NoError(w, admin.CreateGroup(w.Context(), topic, group))
			}
			require.NoError(w, admin.Pause(w.Context(), topic, "paused"))
			for i := range m.programs {
				m.deploy(i, w.client(w.a))
			}
			driving, stop := context.WithCancel(w.Context())
			for i := range 6 {
				m.callers.Go(func() { m.drive(driving, i) })
			}
			time.Sleep(time.Minute)
			m.moveTo(w.b, w.a, kills)
			m.moveTo(w.a, w.b, kills)
			stop()
			m.callers.Wait()

			resumed := time.Now()
			require.NoError(w, admin.Resume(w.Context(), topic, "paused"))
			time.Sleep(6 * time.Minute)
			for _, group := range groups {
				for letter, err := range admin.DeadLetters(w.Context(), topic, group) {
					require.NoError(w, err)
					_, err = admin.Redrive(w.Context(), topic, group, letter.ID)
					require.NoError(w, err)
				}
			}
			time.Sleep(time.Minute)
			for _, stop := range m.consumers {
				stop()
			}
			m.check(resumed)
		})
		if t.Failed() {
			draw.FailNow()
		}
	})
}
