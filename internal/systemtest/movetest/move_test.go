//go:build move

package movetest

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/internal/testkit/broker"
)

var (
	size = flag.Int("messages", 200_000, "how many messages are published before the first move")
	seed = flag.Uint64("seed", rand.Uint64N(1e9), "the seed of the calls, which does not fix their timing")
)

const (
	// waitTimeout bounds a call, and a wait without progress.
	waitTimeout = 2 * time.Minute
	moveTimeout = 10 * time.Minute
	// groupMargin is how long a new group may miss what comes due.
	groupMargin = 3 * time.Second
)

type station struct{ name, url string }

// journey is the state of the test.
type journey struct {
	t          *testing.T
	cli        string
	history    *history
	deployment *deployment
}

func TestThroughEveryBrokerAndBack(t *testing.T) {
	t.Logf("%d messages, with -seed %d", *size, *seed)
	h := newHistory(watchStalls(t))
	j := &journey{t: t, cli: buildCLI(t), history: h, deployment: &deployment{t: t, history: h}}
	sqlite := station{"SQLite", "sqlite:" + filepath.Join(t.TempDir(), "anydelay.db")}
	route := []station{sqlite, {"Redis", urlOf(t, broker.Redis)}, {"RabbitMQ", urlOf(t, broker.RabbitMQ)}, {"Kafka", urlOf(t, broker.Kafka)}, sqlite}

	traffic := &traffic{history: h, random: rand.New(rand.NewPCG(*seed, 0))}
	last := j.stage(traffic, sqlite)
	stop := make(chan struct{})
	var calling sync.WaitGroup
	calling.Go(func() { assert.NoError(t, traffic.run(context.Background(), stop, j.deployment, *size), "a live call") })
	stopTraffic := sync.OnceFunc(func() {
		close(stop)
		calling.Wait()
	})
	defer stopTraffic()

	legs := "| Leg | Deploys | Mover killed after | Second run | It moved |\n| --- | --: | --: | --: | --: |\n"
	for i, to := range route[1:] {
		from, began := route[i], time.Now()
		j.deployment.roll(from.url + " from " + to.url)
		j.deployment.roll(to.url + " from " + from.url)
		deploys := time.Since(began)
		first := j.moveAndKill(from, to)
		second, moved := j.moveToTheEnd(from, to)
		j.checkEmpty(from)
		began = time.Now()
		last = j.deployment.roll(to.url)
		deploys += time.Since(began)
		legs += fmt.Sprintf("| %s to %s | %.0f s | %.0f s | %.0f s | %s |\n", from.name, to.name, deploys.Seconds(), first.Seconds(), second.Seconds(), moved)
	}
	stopTraffic()

	end := j.consumeTheRest(last)
	n, err := h.check(j.holdings(sqlite), end)
	t.Logf("result:\n%s\n%d messages and versions were published, and %d of them cancelled or replaced. Handlers ran %d times, and schedules %d.\n"+
		"At the end %d wait for their due time and %d for a retry or a snooze, and %d are dead letters.\n"+
		"Duplicates: %d calls, %d occurrences and %d dead letters.",
		legs, n.published, n.withdrawn, n.calls, n.occurrences, n.waiting, n.retrying, n.dead, n.repeatedCalls, n.repeatedOccurrences, n.repeatedLetters)
	require.NoError(t, err)
}

func buildCLI(t *testing.T) string {
	program := filepath.Join(t.TempDir(), "anydelay")
	output, err := exec.CommandContext(t.Context(), "go", "build", "-buildvcs=false", "-o", program, "../../../cmd/anydelay").CombinedOutput()
	require.NoError(t, err, "%s", output)
	return program
}

// urlOf returns that of a new namespace.
func urlOf(t *testing.T, kind broker.Kind) string {
	namespace := fmt.Sprint("move", rand.Uint32())
	if os.Getenv(kind.Variable()) != "" {
		return broker.Shared(t, kind).URLWith("namespace", namespace)
	}
	return broker.ForTest(t, kind, broker.ForLongRuns()).URLWith("namespace", namespace)
}

func (j *journey) call() (context.Context, context.CancelFunc) {
	return context.WithTimeout(j.t.Context(), waitTimeout)
}

// stage publishes the messages, and returns once those that were due at once are retrying, snoozed or dead.
func (j *journey) stage(traffic *traffic, on station) *program {
	ctx, cancel := context.WithTimeout(j.t.Context(), moveTimeout)
	defer cancel()
	p := j.deployment.roll(on.url)
	require.NoError(j.t, p.client.Pause(ctx, ordersTopic, pausedGroup))
	time.Sleep(groupMargin)
	require.NoError(j.t, traffic.publishSchedules(ctx, p.client))
	spread := 2*time.Minute + time.Duration(*size)*time.Millisecond/2 // a little less than the moves take
	for left := *size; left > 0; left -= 1000 {
		require.NoError(j.t, traffic.publishNew(ctx, p.client, min(left, 1000), spread))
	}
	published := time.Now()
	require.True(j.t, await(func() int {
		return j.history.count(func(e *entry) bool {
			_, made := e.lastCall(runningGroup)
			return !made && e.topic == ordersTopic && e.ID.Due().Before(published) && fateOf(e.Message, runningGroup) != retries
		})
	}), "the first attempts were not made")
	return p
}

// await reports whether a number reaches zero, waiting for as long as it keeps falling.
func await(remaining func() int) bool {
	fewest, progressed := math.MaxInt, time.Now()
	for n := remaining(); n > 0; n = remaining() {
		if n < fewest {
			fewest, progressed = n, time.Now()
		}
		if time.Since(progressed) > waitTimeout {
			return false
		}
		time.Sleep(time.Second)
	}
	return true
}

func (j *journey) moveCommand(ctx context.Context, from, to station) *exec.Cmd {
	j.t.Logf("%s: moving from %s to %s", clock(time.Now()), from.name, to.name)
	cmd := exec.CommandContext(ctx, j.cli, "move", "--from", from.url, "--to", to.url) // the end of ctx is kill -9
	cmd.Stdout, cmd.Stderr = j.t.Output(), j.t.Output()
	return cmd
}

// moveAndKill kills the mover once the new broker has a quarter of the messages, and returns how long it ran.
func (j *journey) moveAndKill(from, to station) time.Duration {
	watcher := open(j.t, to.url)
	defer watcher.stop()
	waiting := func() int64 {
		ctx, cancel := j.call()
		defer cancel()
		stats, err := watcher.client.Stats(ctx, ordersTopic)
		require.NoError(j.t, err)
		return max(stats.Scheduled, stats.Ladder)
	}
	enough := waiting() + int64(*size/4)

	ctx, kill := context.WithTimeout(j.t.Context(), moveTimeout)
	cmd, began, ended := j.moveCommand(ctx, from, to), time.Now(), make(chan struct{})
	var err error
	go func() {
		defer close(ended)
		err = cmd.Run()
	}()
	defer func() {
		kill()
		<-ended
	}()
	for waiting() < enough {
		select {
		case <-ended:
			j.t.Fatalf("the mover ended before it could be killed: %v", err)
		case <-time.After(50 * time.Millisecond):
		}
	}
	kill()
	<-ended
	require.Error(j.t, err, "the mover finished before it could be killed")
	return time.Since(began)
}

var movedCount = regexp.MustCompile(`moved (\S+) messages?; nothing is left`)

// moveToTheEnd returns how long the mover took, and how many messages it says that it moved.
func (j *journey) moveToTheEnd(from, to station) (took time.Duration, moved string) {
	ctx, cancel := context.WithTimeout(j.t.Context(), moveTimeout)
	defer cancel()
	var status bytes.Buffer
	cmd, began := j.moveCommand(ctx, from, to), time.Now()
	cmd.Stderr = io.MultiWriter(&status, cmd.Stderr)
	require.NoError(j.t, cmd.Run())
	found := movedCount.FindStringSubmatch(status.String())
	require.NotNil(j.t, found, "the mover did not say that nothing is left")
	return time.Since(began), strings.TrimSpace(found[1])
}

// checkEmpty matters most for SQLite, where what had stayed behind would pass for having come back.
func (j *journey) checkEmpty(s station) {
	ctx, cancel := j.call()
	defer cancel()
	p := open(j.t, s.url)
	defer p.stop()
	for _, topic := range []string{ordersTopic, keptTopic, schedulesTopic} {
		report, err := p.client.Inspect(ctx, topic)
		require.NoError(j.t, err)
		most := max(report.Waiting, report.Kept)
		for _, g := range report.Groups {
			most = max(most, g.Due, g.Retrying, g.Dead)
		}
		report.Histogram = nil
		assert.LessOrEqual(j.t, most, int64(0), "after its move, %s has on %s: %+v", s.name, topic, report)
	}
}

// consumeTheRest lets the paused group and a first group have their messages, and stops the program once all has come.
func (j *journey) consumeTheRest(p *program) (end time.Time) {
	ctx, cancel := j.call()
	defer cancel()
	end = time.Now()
	j.history.resume()
	require.NoError(j.t, p.client.Resume(ctx, ordersTopic, pausedGroup))
	p.consume(keptTopic, lateGroup, j.history.handle)
	await(func() int { return j.history.owed(end) })          // the check names what has not come
	time.Sleep(time.Until(end.Add(shortWait + cancelMargin))) // for what must not come
	p.stop()
	return end
}

func (j *journey) holdings(s station) (held holdings) {
	ctx, cancel := j.call()
	defer cancel()
	client := open(j.t, s.url).client
	for _, topic := range []string{ordersTopic, keptTopic} {
		for p, err := range client.Waiting(ctx, topic, delay.Filter{}) {
			require.NoError(j.t, err)
			held.waiting = append(held.waiting, p)
		}
	}
	for letter, err := range client.DeadLetters(ctx, ordersTopic, runningGroup) {
		require.NoError(j.t, err)
		held.dead = append(held.dead, letter)
	}
	return held
}
