package conformance

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/anydelay/anydelay/delay"
)

// childVariable holds a child's task, as JSON.
const childVariable = "ANYDELAY_CONFORMANCE_CHILD"

// task is what a child process does until its standard input ends.
type task struct {
	URL string
	// Topics has one for a publisher.
	Topics []string
	// Group is empty for a publisher.
	Group string
	// HangAfter, if positive, is the number of messages after which handlers hang.
	HangAfter int64
	// DiesOfPoison makes a message with the poisonHeader kill the process.
	DiesOfPoison bool
	// MaxCrashes and Rate, which is per ratePeriod, set those options if they are positive.
	MaxCrashes, Rate int
}

// event is one line of a child's standard output. Sending is written before Publish is called, and Handled
// before the handler returns, so a kill can never hide what the broker was told.
type event struct {
	Sending *delay.Message `json:",omitempty"`
	Sent    *delay.ID      `json:",omitempty"`
	Handled *call          `json:",omitempty"`
	// Hanging is the change in the number of handlers that hang.
	Hanging int64 `json:",omitempty"`
	// Crashing is the message that is about to kill the process.
	Crashing *delay.ID `json:",omitempty"`
}

// ServeChild returns at once, unless the suite started this process to act as a
// publisher or a consumer. Then it does that, and never returns. It belongs at the
// top of TestMain, before anything that starts a broker.
func ServeChild() {
	encoded := os.Getenv(childVariable)
	if encoded == "" {
		return
	}
	if err := serveChild(encoded); err != nil {
		fmt.Fprintln(os.Stderr, "child process:", err)
		os.Exit(1)
	}
	os.Exit(0)
}

func serveChild(encoded string) error {
	var t task
	if err := json.Unmarshal([]byte(encoded), &t); err != nil {
		return err
	}
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin) // which also ends if the suite dies
		stop()
	}()

	var mu sync.Mutex
	out := json.NewEncoder(os.Stdout)
	emit := func(e event) {
		mu.Lock()
		defer mu.Unlock()
		if err := out.Encode(e); err != nil {
			os.Exit(1)
		}
	}

	logger := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))
	client, err := t.open(ctx, logger.With("child", os.Getpid()))
	if err != nil {
		return err
	}
	defer client.Close()
	return t.perform(ctx, client, emit, killSelf)
}

// open connects to the broker. A task that crashes may be restarted in an outage, so it keeps trying.
func (t task) open(ctx context.Context, logger *slog.Logger) (*delay.Client, error) {
	for {
		client, err := delay.Open(context.Background(), t.URL, delay.WithLogger(logger))
		if err == nil || !t.DiesOfPoison || ctx.Err() != nil {
			return client, err
		}
		logger.Warn("cannot open the broker yet", "error", err)
		time.Sleep(time.Second / 2)
	}
}

func killSelf() {
	self, err := os.FindProcess(os.Getpid())
	if err == nil {
		err = self.Kill()
	}
	if err != nil {
		panic(err) // which is a crash too
	}
}

// perform does the task. die ends its process as kill -9 does.
func (t task) perform(ctx context.Context, client client, emit func(event), die func()) error {
	if t.Group == "" {
		publishSteadily(ctx, client, t.Topics[0], emit)
		return nil
	}
	consumers, ctx := errgroup.WithContext(ctx)
	handler := t.handler(ctx, emit, die)
	for _, topic := range t.Topics {
		consumers.Go(func() error { return client.Consume(ctx, topic, handler, append(t.options(), delay.Group(t.Group))...) })
	}
	return consumers.Wait()
}

func (t task) options() []delay.ConsumeOption {
	opts := []delay.ConsumeOption{scriptedBackoff}
	if t.MaxCrashes > 0 {
		opts = append(opts, delay.MaxCrashes(t.MaxCrashes))
	}
	if t.Rate > 0 {
		opts = append(opts, delay.Rate(t.Rate, ratePeriod))
	}
	return opts
}

func (t task) handler(consuming context.Context, emit func(event), die func()) delay.Handler {
	var handled atomic.Int64
	return func(ctx context.Context, d delay.Delivery) error {
		c := call{Delivery: d, Began: time.Now()}
		switch {
		case d.Key == probeKey:
			holdProbe(d)
		case t.DiesOfPoison && d.Headers[poisonHeader] != "":
			time.Sleep(scriptedDuration(d.Headers, slowHeader))
			emit(event{Crashing: &d.ID})
			die()
			<-consuming.Done()
			return consuming.Err()
		case t.HangAfter > 0 && handled.Add(1) > t.HangAfter:
			emit(event{Hanging: 1})
			defer emit(event{Hanging: -1})
			select {
			case <-consuming.Done():
				return consuming.Err()
			case <-ctx.Done():
				return ctx.Err()
			}
		}
		defer emit(event{Handled: &c})
		return scripted(ctx, d)
	}
}

// publishSteadily has several callers publish up to 200 messages a second, with
// mixed delays, until the context ends. Calls in progress are then left to finish.
func publishSteadily(ctx context.Context, p delay.DelayPublisher, topic string, emit func(event)) {
	const callers = 4
	var running sync.WaitGroup
	for caller := range callers {
		running.Go(func() {
			for i := 0; ctx.Err() == nil; i++ {
				m := delay.After(time.Duration(i%7)*ladderDelay/6, fmt.Appendf(nil, "load %d.%d", caller, i))
				emit(event{Sending: &m})
				call, cancel := context.WithTimeout(context.Background(), 5*time.Second)
				if p.Publish(call, topic, m) == nil {
					emit(event{Sent: &m.ID})
				}
				cancel()
				time.Sleep(20 * time.Millisecond)
			}
		})
	}
	running.Wait()
}
