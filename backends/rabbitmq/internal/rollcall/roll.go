// Package rollcall asks a namespace's clients what they hold. AMQP shows neither unacknowledged
// messages, nor a consumer that is busy or paused and so has stopped reading its queue.
//
// Each client that consumes or relays has an inbox for calls, and an idle consumer on the queue
// of clients. That queue's count of consumers tells a caller how many answers to wait for.
package rollcall

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"sync"
	"time"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/amqpconn"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/topology"
	"github.com/anydelay/anydelay/internal/shared/concur"
	"github.com/anydelay/anydelay/internal/shared/ratelog"
)

const (
	// callsKey is the key of every client's inbox.
	callsKey = "calls"

	minRejoinBackoff, maxRejoinBackoff = 50 * time.Millisecond, time.Second
	refusedBackoff                     = time.Minute
)

// Report is what readers say of one subject, such as a group.
type Report struct {
	// Readers counts those who read its queues, or will go on to. Movers are among them.
	Readers int `json:"readers"`
	Movers  int `json:"movers"`
	// Held counts their unacknowledged records.
	Held int64 `json:"held"`
}

func (r *Report) add(other Report) {
	r.Readers, r.Movers, r.Held = r.Readers+other.Readers, r.Movers+other.Movers, r.Held+other.Held
}

type call struct {
	Subject string `json:"subject"`
	ReplyTo string `json:"reply_to"`
}

type answer struct {
	Client string `json:"client"`
	Report
}

// Roll is one client's readers. It answers calls from Start until Stop, through any outages.
type Roll struct {
	ns  *topology.Namespace
	log *ratelog.Logger

	starting sync.Once
	joined   chan struct{} // closed after the first try to listen
	ctx      context.Context
	stop     context.CancelFunc
	running  sync.WaitGroup

	mu      sync.Mutex
	readers map[*reader]bool
}

type reader struct {
	subject string
	report  func() Report
}

// NewRoll returns an empty roll, which must be stopped before the namespace's client is closed.
func NewRoll(ns *topology.Namespace) *Roll {
	r := &Roll{ns: ns, log: ratelog.New(ns.Logger, ratelog.Once), joined: make(chan struct{}), readers: map[*reader]bool{}}
	r.ctx, r.stop = context.WithCancel(context.Background())
	return r
}

// Add includes a reader's report in the answers about a subject.
func (r *Roll) Add(subject string, report func() Report) (remove func()) {
	added := &reader{subject, report}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.readers[added] = true
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.readers, added)
	}
}

// Start may be called again.
func (r *Roll) Start() { r.starting.Do(func() { r.running.Go(r.run) }) }

// AwaitJoined returns once callers count this client, or it has failed to make them.
func (r *Roll) AwaitJoined(ctx context.Context) {
	select {
	case <-r.joined:
	case <-r.ctx.Done():
	case <-ctx.Done():
	}
}

// Stop is final, and may be called again.
func (r *Roll) Stop() {
	r.stop()
	r.starting.Do(func() {})
	r.running.Wait()
}

func (r *Roll) run() {
	joined := sync.OnceFunc(func() { close(r.joined) })
	for backoff := minRejoinBackoff; r.ctx.Err() == nil; backoff = min(2*backoff, maxRejoinBackoff) {
		calls, presence, err := r.listen()
		if joined(); err == nil {
			backoff, err = minRejoinBackoff, r.serve(calls, presence)
		}
		if amqpconn.IsRefusal(err) {
			r.log.Warn("this client may not answer roll calls, so a move cannot tell when its consumers are done", "queue", r.ns.Clients(), "error", err)
			backoff = refusedBackoff
		} else if r.ctx.Err() == nil { // the client's consumers or relay report an outage
			r.ns.Logger.Debug("could not listen for roll calls; trying again", "error", err)
		}
		concur.Sleep(r.ctx, backoff)
	}
}

// listen returns two consumers on one channel. The client is counted only once it can hear calls.
func (r *Roll) listen() (calls, presence amqpconn.Consumer, err error) {
	conn, err := r.ns.Connect(r.ctx, r.ns.Client.Consuming)
	if err == nil {
		err = r.ns.EnsureClientsQueue(r.ctx, conn)
	}
	if err != nil {
		return calls, presence, err
	}
	var inbox amqpconn.Consumer
	presence, err = conn.OpenConsumer(r.ctx, func(ch *amqpconn.Channel) (_ amqpconn.Consumer, err error) {
		if inbox, err = r.ns.OpenInbox(ch, rand.Text(), callsKey); err != nil {
			return inbox, err
		}
		return ch.StartAutoAckConsumer(r.ns.Clients())
	})
	if err != nil {
		return calls, presence, err
	}
	return inbox, presence, nil
}

// serve returns why it can answer no longer.
func (r *Roll) serve(calls, presence amqpconn.Consumer) error {
	defer calls.Channel.CloseAsync()
	for id := rand.Text(); ; {
		select {
		case d, ok := <-calls.Deliveries:
			if !ok {
				return calls.Err()
			}
			if err := r.answer(id, d.Body); err != nil && r.ctx.Err() == nil {
				r.log.Warn("could not answer a roll call", "error", err)
			}
		case _, ok := <-presence.Deliveries:
			if !ok {
				return presence.Err()
			}
		case <-r.ctx.Done():
			return context.Cause(r.ctx)
		}
	}
}

// answer does not wait for the broker, since the caller asks again.
func (r *Roll) answer(id string, body []byte) error {
	var c call
	if err := json.Unmarshal(body, &c); err != nil {
		return err
	}
	conn, err := r.ns.Client.Marking.Get(r.ctx)
	if err != nil {
		return err
	}
	if body, err = json.Marshal(answer{id, r.report(c.Subject)}); err == nil {
		conn.PublishAsync(r.ns.ToInboxes(c.ReplyTo, body))
	}
	return err
}

func (r *Roll) report(subject string) (sum Report) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for each := range r.readers {
		if each.subject == subject {
			sum.add(each.report())
		}
	}
	return sum
}
