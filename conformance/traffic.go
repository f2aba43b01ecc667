package conformance

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
)

// The traffic's two rates, in messages a second.
const idleRate, fullRate = 80, 2000

// traffic makes the random run's calls in the background, and writes them in its history.
type traffic struct {
	topic   string
	clients [2]client
	history *history
	random  *rand.Rand
	serial  int
	timers  bool // the backend has them
	// listings may be read once the traffic has stopped.
	listings []listing

	rate, quota, published atomic.Int64
	stop                   func()
}

// scenario is what happens to one batch of messages.
type scenario struct {
	size         int
	delay        time.Duration
	named, timer bool
	headers      map[string]string
	plannedCalls []plannedCall
}

type plannedCall struct {
	after  time.Duration
	cancel bool
	client int
	// For a timer: the delay of a new version, or what a cancel names.
	delay  time.Duration
	target cancelTarget
}

func startTraffic(r *run) *traffic {
	t := &traffic{
		topic: r.topic.name, clients: [2]client{r.client(0), r.client(1)},
		history: r.history, random: rand.New(rand.NewPCG(r.seed, 1)), timers: hasOptional[driver.TimerKeeper](r.check),
	}
	t.setRate(idleRate)
	ctx, cancel := context.WithCancel(r.ctx)
	var running sync.WaitGroup
	running.Go(func() { t.generate(ctx, &running) })
	if hasOptional[driver.Lister](r.check) {
		running.Go(func() { t.keepListing(ctx) })
	}
	t.stop = func() {
		cancel()
		running.Wait()
	}
	return t
}

func (t *traffic) setRate(perSecond int64) { t.rate.Store(perSecond) }

// setQuota makes the traffic run at fullRate until that many messages have been published in all.
func (t *traffic) setQuota(quota int) { t.quota.Store(int64(quota)) }

func (t *traffic) generate(ctx context.Context, running *sync.WaitGroup) {
	const tick = 25 * time.Millisecond
	inFlight := make(chan struct{}, 256)
	for ; ctx.Err() == nil; time.Sleep(tick) {
		rate := t.rate.Load()
		if t.published.Load() < t.quota.Load() {
			rate = fullRate
		}
		if rate == 0 {
			continue
		}
		p, first := t.draw(float64(rate)*tick.Seconds()), t.serial
		t.serial += p.size
		inFlight <- struct{}{}
		running.Go(func() {
			if p.timer {
				t.history.add(t.playTimers(ctx, p, first)...)
			} else {
				t.history.add(t.play(p, first)...)
			}
			<-inFlight
		})
	}
}

func (t *traffic) upTo(d time.Duration) time.Duration {
	return time.Duration(t.random.Int64N(int64(d)))
}

func (t *traffic) drawDelay() time.Duration { return t.upTo(7*time.Second) - time.Second }

func (t *traffic) draw(meanSize float64) scenario {
	publisher := t.random.IntN(len(t.clients))
	p := scenario{
		size:         1 + int(t.random.Float64()*(2*meanSize-1)),
		delay:        t.drawDelay(),
		plannedCalls: []plannedCall{{client: publisher}},
	}
	switch n := t.random.IntN(100); {
	case n < 2:
		p.headers = map[string]string{permanentHeader: "yes"}
		return p
	case n < 12:
		p.headers = map[string]string{failuresHeader: fmt.Sprint(1 + n%2)}
	case n < 15:
		p.headers = map[string]string{slowHeader: "50ms"}
	case n < 23:
		p.headers = map[string]string{snoozeHeader: (time.Second/5 + t.upTo(ladderDelay)).Round(time.Millisecond).String()}
	}
	switch n := t.random.IntN(100); {
	case n < 15:
		p.plannedCalls = append(p.plannedCalls, plannedCall{after: t.upTo(p.delay + 2*time.Second), cancel: true, client: 1 - publisher})
	case n < 30:
		p.named, p.delay = true, 4*time.Second+t.upTo(3*time.Second)
		for range t.random.IntN(4) {
			p.plannedCalls = append(p.plannedCalls, plannedCall{after: t.upTo(300 * time.Millisecond), cancel: t.random.IntN(3) == 0, client: publisher})
		}
	case n < 45 && t.timers:
		p.timer, p.plannedCalls = true, t.drawTimerCalls(publisher)
	}
	return p
}

// play makes a scenario's calls, up to the first that fails, and returns the history of each ID.
func (t *traffic) play(p scenario, firstSerial int) []*idHistory {
	due := time.Now().Add(p.delay)
	histories, ids := make([]*idHistory, p.size), make([]delay.ID, p.size)
	for i := range histories {
		ids[i] = delay.At(due, nil).ID
		if p.named {
			ids[i] = delay.NamedID(fmt.Sprint(firstSerial+i), due.Truncate(time.Second))
		}
		histories[i] = &idHistory{id: ids[i], named: p.named, headers: p.headers}
	}

	for n, a := range p.plannedCalls {
		time.Sleep(a.after)
		msgs := make([]delay.Message, p.size)
		for i := range msgs {
			msgs[i] = delay.Message{ID: ids[i], Headers: p.headers, Body: fmt.Appendf(nil, "message %d, call %d", firstSerial+i, n+1)}
		}
		made := t.call(a, msgs)
		for i, s := range histories {
			made.body = msgs[i].Body
			s.steps = append(s.steps, made)
		}
		if !made.succeeded {
			break
		}
		if n == 0 {
			t.published.Add(int64(p.size))
		}
	}
	return histories
}

// call publishes or cancels the messages.
func (t *traffic) call(a plannedCall, msgs []delay.Message) step {
	// The deadline is short enough for calls to fail during an outage.
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	began := time.Now()
	var err error
	if a.cancel {
		err = t.clients[a.client].Cancel(ctx, t.topic, idsOf(msgs...)...)
	} else {
		err = t.clients[a.client].Publish(ctx, t.topic, msgs...)
	}
	return step{span: span{began, time.Now()}, cancel: a.cancel, succeeded: err == nil}
}
