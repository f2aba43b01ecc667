package rabbitmq

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/amqpconn"
	"github.com/anydelay/anydelay/conformance"
	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/internal/testkit/broker"
	"github.com/anydelay/anydelay/internal/testkit/controltest"
	_ "github.com/anydelay/anydelay/internal/testkit/seeded"
)

const (
	// waitTimeout is how long a test waits for what must happen.
	waitTimeout = 2 * time.Minute

	brokerPassword        = "p@ss:w/rd?#%"
	brokerConsumerTimeout = time.Second
	brokerMessageBytes    = 400 << 10

	testGroup = "g"
)

func TestMain(m *testing.M) {
	conformance.ServeChild()
	controltest.ServeChild()
	serveRelayChild()
	_ = flag.Set("test.parallel", "8") // the tests mostly wait
	os.Exit(m.Run())
}

// serverOptions lets ANYDELAY_TEST_RABBITMQ_VERSION choose another release than the usual one.
func serverOptions(options ...broker.Option) []broker.Option {
	if version := os.Getenv("ANYDELAY_TEST_RABBITMQ_VERSION"); version != "" {
		options = append(options, broker.WithVersion(version))
	}
	return options
}

var startSharedBroker = sync.OnceValues(func() (*broker.Server, error) {
	return broker.Start(context.Background(), broker.RabbitMQ, serverOptions(broker.WithTLS(), broker.WithPassword(brokerPassword), broker.WithConfig(
		fmt.Sprint("consumer_timeout = ", brokerConsumerTimeout.Milliseconds()),
		fmt.Sprint("max_message_size = ", brokerMessageBytes),
	))...)
})

// sharedBroker is the broker that this package's own tests share. It ends with the test binary.
func sharedBroker(t *testing.T) *broker.Server {
	t.Helper()
	server, err := startSharedBroker()
	if errors.Is(err, broker.ErrUnavailable) && !broker.Required() {
		t.Skip(err)
	}
	must(t, err)
	return server
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// wantError checks an error's kind, unless that is nil, and its words.
func wantError(t *testing.T, err, kind error, words ...string) {
	t.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) {
		t.Fatalf("got the error %v, want %v with the words %q", err, kind, words)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Errorf("the error %q lacks %q", err, word)
		}
	}
}

func eventually(t testing.TB, check func() error) {
	t.Helper()
	for deadline := time.Now().Add(waitTimeout); ; time.Sleep(50 * time.Millisecond) {
		if err := check(); err == nil {
			return
		} else if time.Now().After(deadline) {
			t.Fatal(err)
		}
	}
}

func newName() string { return rand.Text()[:12] }

// sharedNamespace is for tests that harm no more than their own topic, since declaring a ladder takes seconds.
var sharedNamespace = newName()

// logBuffer collects the lines of a logger.
type logBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *logBuffer) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *logBuffer) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

// fixture is a client, a topic of its own, and ways to act on the broker directly.
type fixture struct {
	*delay.Client
	t      *testing.T
	ctx    context.Context
	server *broker.Server
	names  names
	topic  string
	log    *logBuffer
}

// newFixture has no client until open is called.
func newFixture(t *testing.T, server *broker.Server, namespace string) *fixture {
	ctx, cancel := context.WithTimeout(t.Context(), 2*waitTimeout)
	r := &fixture{t: t, ctx: ctx, server: server, names: names(namespace), topic: newName(), log: &logBuffer{}}
	t.Cleanup(func() {
		cancel()
		if t.Failed() {
			t.Logf("the clients logged:\n%s", r.log)
		}
	})
	return r
}

func sharedFixture(t *testing.T) *fixture {
	t.Helper()
	return newFixture(t, sharedBroker(t), sharedNamespace).open()
}

func (r *fixture) url(params ...string) string {
	return r.server.URLWith(append(params, "namespace", string(r.names))...)
}

// dial gives the fixture a new client, unless it fails.
func (r *fixture) dial(url string) error {
	client, err := delay.Open(r.ctx, url, delay.WithLogger(slog.New(slog.NewTextHandler(r.log, nil))))
	if err == nil {
		r.Client = client
		r.t.Cleanup(func() { must(r.t, client.Close()) })
	}
	return err
}

func (r *fixture) open(params ...string) *fixture {
	r.t.Helper()
	must(r.t, r.dial(r.url(params...)))
	return r
}

// onTopic returns a fixture with the same client and a new topic.
func (r *fixture) onTopic() *fixture {
	other := *r
	other.topic = newName()
	return &other
}

func (r *fixture) publish(after time.Duration, bodies ...string) []delay.Message {
	r.t.Helper()
	msgs := make([]delay.Message, len(bodies))
	for i, body := range bodies {
		msgs[i] = delay.After(after, []byte(body))
	}
	must(r.t, r.Publish(r.ctx, r.topic, msgs...))
	return msgs
}

func numbered(prefix string, count int) []string {
	bodies := make([]string, count)
	for i := range bodies {
		bodies[i] = fmt.Sprint(prefix, i)
	}
	return bodies
}

func (r *fixture) raw(act func(*amqp.Channel) error) {
	r.t.Helper()
	must(r.t, onChannel(r.server.URL(), act))
}

func (r *fixture) ctl(args ...string) string {
	r.t.Helper()
	output, err := r.server.Ctl(r.ctx, args...)
	must(r.t, err)
	return output
}

func (r *fixture) deleteQueue(queue string) {
	r.t.Helper()
	r.raw(func(ch *amqp.Channel) error {
		_, err := ch.QueueDelete(queue, false, false, false)
		return err
	})
}

const absent = -1

// count returns the number of a queue's ready messages, or absent.
func (r *fixture) count(queue string) (messages int) {
	r.t.Helper()
	r.raw(func(ch *amqp.Channel) error {
		state, err := ch.QueueDeclarePassive(queue, true, false, false, false, nil)
		if messages = state.Messages; amqpconn.IsNotFound(err) {
			messages, err = absent, nil
		}
		return err
	})
	return messages
}

// countRecords counts the records on a level, whether or not they are in bundles.
func (r *fixture) countRecords(level string) (records int) {
	r.t.Helper()
	r.raw(func(ch *amqp.Channel) error {
		for {
			d, ok, err := ch.Get(level, false)
			if !ok {
				return err
			}
			records += bytes.Count(d.Body, []byte("ade\x01"))
		}
	})
	return records
}

// awaitCount waits until a queue has that many ready messages, or is absent.
func (r *fixture) awaitCount(queue string, want int) {
	r.t.Helper()
	eventually(r.t, func() error {
		if got := r.count(queue); got != want {
			return fmt.Errorf("%s has %d messages, want %d", queue, got, want)
		}
		return nil
	})
}

// wantCount is awaitCount for a queue that no longer changes. It waits only while the
// queue gives 0, as one does that is slow to answer.
func (r *fixture) wantCount(queue string, want int) {
	r.t.Helper()
	var got int
	eventually(r.t, func() error {
		if got = r.count(queue); got == 0 && want != 0 {
			return fmt.Errorf("%s is empty", queue)
		}
		return nil
	})
	if got != want {
		r.t.Errorf("%s has %d messages, want %d", queue, got, want)
	}
}

// awaitLog waits for a line with all the words.
func (r *fixture) awaitLog(words ...string) {
	r.t.Helper()
	eventually(r.t, func() error {
		for line := range strings.Lines(r.log.String()) {
			if !slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(line, word) }) {
				return nil
			}
		}
		return fmt.Errorf("no log line has the words %q", words)
	})
}

func (r *fixture) deadLetters() []delay.DeadLetter {
	r.t.Helper()
	var letters []delay.DeadLetter
	for letter, err := range r.DeadLetters(r.ctx, r.topic, testGroup) {
		must(r.t, err)
		letters = append(letters, letter)
	}
	return letters
}

// consumer is a running call of Consume.
type consumer struct {
	fixture    *fixture
	deliveries chan delay.Delivery
	stop       func()
}

func succeed(context.Context, delay.Delivery) error { return nil }

func (r *fixture) consume(h delay.Handler, opts ...delay.ConsumeOption) *consumer {
	ctx, cancel := context.WithCancel(r.ctx)
	c := &consumer{fixture: r, deliveries: make(chan delay.Delivery, 1000)}
	var running sync.WaitGroup
	client := r.Client
	running.Go(func() {
		err := client.Consume(ctx, r.topic, func(ctx context.Context, d delay.Delivery) error {
			if early := time.Until(d.ID.Due()); early > 0 {
				r.t.Errorf("%q came %v early", d.Body, early)
			}
			defer func() { c.deliveries <- d }()
			return h(ctx, d)
		}, append(opts, delay.Group(testGroup))...)
		if err != nil {
			r.t.Errorf("Consume: %v", err)
		}
	})
	c.stop = func() {
		cancel()
		running.Wait()
	}
	r.t.Cleanup(c.stop)
	return c
}

// join returns once a message has gone all the way.
func (r *fixture) join(h delay.Handler) *consumer {
	r.t.Helper()
	const probe = "probe"
	c := r.consume(func(ctx context.Context, d delay.Delivery) error {
		if string(d.Body) == probe {
			return nil
		}
		return h(ctx, d)
	})
	r.publish(0, probe)
	c.expect(probe)
	return c
}

// expect takes the next deliveries, which must have these bodies in any order.
func (c *consumer) expect(bodies ...string) map[string]delay.Delivery {
	t := c.fixture.t
	t.Helper()
	got := map[string]delay.Delivery{}
	for range bodies {
		select {
		case d := <-c.deliveries:
			body := string(d.Body)
			if _, again := got[body]; again || !slices.Contains(bodies, body) {
				t.Fatalf("%.40q came, after %d of %.40q", body, len(got), bodies)
			}
			got[body] = d
		case <-time.After(waitTimeout):
			t.Fatalf("only %d of %.40q came", len(got), bodies)
		}
	}
	return got
}

// onChannel acts on the broker as another program would.
func onChannel(url string, act func(*amqp.Channel) error) error {
	conn, err := amqp.Dial(url)
	if err != nil {
		return err
	}
	defer conn.Close()
	ch, err := conn.Channel()
	if err != nil {
		return err
	}
	if err := ch.Confirm(false); err != nil {
		return err
	}
	return act(ch)
}

func publishRaw(ch *amqp.Channel, exchange, key string, headers amqp.Table, body []byte) error {
	confirm, err := ch.PublishWithDeferredConfirm(exchange, key, false, false, amqp.Publishing{DeliveryMode: amqp.Persistent, Headers: headers, Body: body})
	if err == nil && !confirm.Wait() {
		err = amqpconn.ErrNacked
	}
	return err
}
