// Package controltest tests a log broker's pauses, reservations, start entries and redelivered
// claims at the driver's level, with the same cases on Kafka and RabbitMQ.
package controltest

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/anydelay/anydelay/delay/driver"
)

const (
	waitTimeout = 2 * time.Minute
	group       = "g"
	// childVariable makes the test binary a consumer that holds claims until it is killed.
	childVariable = "ANYDELAY_TEST_HOLDER"
)

// Broker is what the cases run on.
type Broker struct {
	URL string
	// CutURL reaches the same namespace through a link that Cut breaks and Restore mends.
	CutURL       string
	Cut, Restore func() error
	// Delete deletes the namespace's topic or stream that has a word as its name.
	Delete func(word string) error
	// CountsReleases says that what one consumer releases is redelivered for the others.
	CountsReleases bool
	// Exclusive says that a consumer which holds nothing can still keep records from the others.
	Exclusive bool
}

// Run runs every case in a new namespace, each on a topic of its own. The test binary must call [ServeChild].
// It returns the topics and groups that the cases use.
func Run(t *testing.T, broker Broker) (used driver.Usage) {
	used.Groups = []string{group}
	start := func(t *testing.T, topic string, run func(*fixture)) {
		ctx, cancel := context.WithTimeout(t.Context(), waitTimeout)
		defer cancel()
		run(&fixture{T: t, Broker: broker, ctx: ctx, topic: topic})
	}
	used.Topics = []string{"deleted"}
	t.Run("DeletedLogs", func(t *testing.T) { start(t, "deleted", deletedLogs) }) // before the others, which it would harm
	for name, run := range map[string]func(*fixture){
		"CreatedGroupCollects":         createdGroupCollects,
		"UnknownGroup":                 unknownGroup,
		"PauseReachesEveryConsumer":    pauseReachesEveryConsumer,
		"RacingPausesAgree":            racingPausesAgree,
		"ReservationsNeverOverlap":     reservationsNeverOverlap,
		"Outage":                       outage,
		"StartEntries":                 startEntries,
		"DeletedGroupLeavesNothing":    deletedGroupLeavesNothing,
		"RedeliveredOutlastsRestarts":  redeliveredOutlastsRestarts,
		"ReleasesAloneAreNoRedelivery": releasesAloneAreNoRedelivery,
	} {
		used.Topics = append(used.Topics, name)
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			start(t, name, run)
		})
	}
	return used
}

type backend interface {
	driver.Backend
	driver.GroupCreator
	driver.Pauser
	driver.RateKeeper
	driver.StartKeeper
	driver.Pinger
}

type fixture struct {
	*testing.T
	Broker
	ctx   context.Context
	topic string

	mu     sync.Mutex
	logged strings.Builder
}

// Write takes a line of the clients' log.
func (f *fixture) Write(line []byte) (int, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.logged.Write(line)
	return f.Output().Write(line)
}

func (f *fixture) wantLogged(words string) {
	f.Helper()
	f.mu.Lock()
	defer f.mu.Unlock()
	if !strings.Contains(f.logged.String(), words) {
		f.Errorf("no client logged %q", words)
	}
}

// retry repeats a call until it succeeds, as the core would.
func (f *fixture) retry(call func() error) {
	f.Helper()
	for err := call(); err != nil; err = call() {
		if f.ctx.Err() != nil || errors.Is(err, driver.ErrRefused) {
			f.Fatal(err)
		}
		time.Sleep(50 * time.Millisecond)
	}
}

func (f *fixture) must(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

// open returns another client.
func (f *fixture) open() backend {
	f.Helper()
	return f.openAt(f.URL)
}

func (f *fixture) openAt(url string) backend {
	f.Helper()
	b, err := driver.Open(f.ctx, url, slog.New(slog.NewTextHandler(f, nil)))
	f.must(err)
	f.Cleanup(func() { f.must(b.Close()) })
	return b.(backend)
}

// openWithGroup is open, and creates the group.
func (f *fixture) openWithGroup() backend {
	f.Helper()
	b := f.open()
	f.must(b.CreateGroup(f.ctx, f.topic, group))
	return b
}

// put stores records that are due.
func (f *fixture) put(b backend, count int) map[driver.ID]bool {
	f.Helper()
	records, ids := make([]driver.Record, count), map[driver.ID]bool{}
	for i := range records {
		records[i] = driver.Record{ID: driver.ID(uuid.Must(uuid.NewV7())), Payload: []byte("payload")}
		ids[records[i].ID] = true
	}
	f.must(b.Put(f.ctx, f.topic, records))
	return ids
}

type consumer struct {
	driver.Subscription
	f      *fixture
	closed bool
}

func (f *fixture) subscribe(b backend) *consumer {
	f.Helper()
	sub, err := b.Subscribe(f.ctx, f.topic, group)
	f.must(err)
	c := &consumer{Subscription: sub, f: f}
	f.Cleanup(c.leave)
	return c
}

func (c *consumer) leave() {
	if !c.closed {
		ctx, cancel := context.WithTimeout(context.Background(), waitTimeout)
		defer cancel()
		c.closed = true
		c.f.must(c.Close(ctx))
	}
}

// fetchAll outwaits a pause that has just ended.
func fetchAll(ctx context.Context, sub driver.Subscription, count int) (claims []*driver.Claim, err error) {
	for len(claims) < count {
		more, err := sub.Fetch(ctx, driver.Limit{Records: count - len(claims), Bytes: 1 << 20})
		if claims = append(claims, more...); err != nil && ctx.Err() != nil {
			return nil, fmt.Errorf("fetched %d claims, want %d: %w", len(claims), count, err)
		} else if err != nil {
			time.Sleep(50 * time.Millisecond)
		}
	}
	return claims, nil
}

func (c *consumer) fetch(count int) []*driver.Claim {
	c.f.Helper()
	claims, err := fetchAll(c.f.ctx, c, count)
	c.f.must(err)
	return claims
}

func (c *consumer) settle(claims []*driver.Claim, action driver.Action) {
	c.f.Helper()
	outcomes := make([]driver.Outcome, len(claims))
	for i, claim := range claims {
		outcomes[i] = driver.Outcome{Claim: claim, Action: action}
	}
	c.f.must(c.Settle(c.f.ctx, outcomes))
}

// isPaused needs a record to be waiting.
func (c *consumer) isPaused() (paused bool) {
	c.f.Helper()
	c.f.retry(func() error {
		claims, err := c.Fetch(c.f.ctx, driver.Limit{Records: 1, Bytes: 1 << 20})
		if paused = errors.Is(err, driver.ErrPaused); len(claims) == 0 && !paused {
			return cmp.Or(err, errors.New("no claim came"))
		}
		c.settle(claims, driver.Release)
		if len(claims) > 0 && claims[0].Checked.IsZero() {
			return errors.New("the claim was not checked")
		}
		return nil
	})
	return paused
}

// holdAndDie kills a process once it holds that many claims.
func (f *fixture) holdAndDie(count int) {
	f.Helper()
	cmd := exec.CommandContext(f.ctx, os.Args[0], f.topic, strconv.Itoa(count))
	cmd.Env, cmd.Stderr = append(os.Environ(), childVariable+"="+f.URL), f.Output()
	_, err := cmd.StdinPipe()
	f.must(err)
	output, err := cmd.StdoutPipe()
	f.must(err)
	f.must(cmd.Start())
	_, err = bufio.NewReader(output).ReadString('\n')
	_ = cmd.Process.Kill()
	_ = cmd.Wait() // it reports the kill
	f.must(err)
}

// ServeChild returns only if this process is no child of the suite.
func ServeChild() {
	if url := os.Getenv(childVariable); url != "" {
		count, _ := strconv.Atoi(os.Args[2])
		fmt.Fprintln(os.Stderr, hold(url, os.Args[1], count))
		os.Exit(1)
	}
}

// hold prints a line once it has the claims, and keeps them until its standard input ends.
func hold(url, topic string, count int) error {
	ctx, cancel := context.WithTimeout(context.Background(), waitTimeout)
	defer cancel()
	b, err := driver.Open(ctx, url, slog.Default())
	if err != nil {
		return err
	}
	sub, err := b.Subscribe(ctx, topic, group)
	if err != nil {
		return err
	}
	if _, err := fetchAll(ctx, sub, count); err != nil {
		return err
	}
	fmt.Println("holding")
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
}
