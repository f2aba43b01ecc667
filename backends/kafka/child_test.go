package kafka

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/anydelay/anydelay/conformance"
	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/internal/testkit/controltest"
)

// roleVariable makes the test binary another program, which takes a URL and a topic.
const roleVariable = "ANYDELAY_TEST_KAFKA_ROLE"

func TestMain(m *testing.M) {
	conformance.ServeChild()
	controltest.ServeChild()
	role := map[string]func(args []string) error{"relay": runRelayChild, "consumer": runConsumerChild}[os.Getenv(roleVariable)]
	if role == nil {
		_ = flag.Set("test.parallel", "5") // the tests mostly wait; the command line is parsed later
		os.Exit(m.Run())
	}
	if err := role(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func childCommand(role string, args ...string) *exec.Cmd {
	cmd := exec.Command(os.Args[0], args...)
	cmd.Env = append(os.Environ(), roleVariable+"="+role)
	return cmd
}

// runRelayChild runs until its standard input ends. With a second argument it is a senior from the start.
func runRelayChild(args []string) error {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		stop()
	}()
	if len(args) == 1 {
		return RunRelay(ctx, args[0], nil)
	}
	config, err := parseURL(args[0])
	if err != nil {
		return err
	}
	t, err := connect(ctx, config)
	if err != nil {
		return err
	}
	t.seniorAfter = 0
	t.startRelay()
	<-ctx.Done()
	return t.Close()
}

// consumerCost is what a new consumer took.
type consumerCost struct {
	First     time.Duration // from Consume to the first handler
	Megabytes float64       // resident, at the peak
}

// runConsumerChild handles messages slowly for some seconds, and prints its footprint.
func runConsumerChild(args []string) error {
	ctx, stop := context.WithTimeout(context.Background(), waitTimeout)
	defer stop()
	client, err := delay.Open(ctx, args[0])
	if err != nil {
		return err
	}
	defer client.Close()
	var f consumerCost
	began := time.Now()
	started := sync.OnceFunc(func() {
		f.First = time.Since(began)
		time.AfterFunc(4*time.Second, stop)
	})
	if err := client.Consume(ctx, args[1], func(context.Context, delay.Delivery) error {
		started()
		time.Sleep(time.Millisecond)
		return nil
	}); err != nil {
		return err
	}
	status, err := os.ReadFile("/proc/self/status")
	if err != nil {
		return err
	}
	kibibytes, _ := strconv.ParseFloat(string(regexp.MustCompile(`VmHWM:\s*(\d+)`).FindSubmatch(status)[1]), 64)
	f.Megabytes = kibibytes * 1024 / 1e6
	return json.NewEncoder(os.Stdout).Encode(f)
}

func (a *app) measureConsumer() (f consumerCost) {
	if runtime.GOOS != "linux" {
		a.t.Skip("peak memory is read from /proc")
	}
	cmd := childCommand("consumer", a.url, a.topic)
	cmd.Stderr = os.Stderr
	output, err := cmd.Output()
	must(a.t, err)
	must(a.t, json.Unmarshal(output, &f))
	if f.First == 0 {
		a.t.Fatal("the consumer handled nothing")
	}
	return f
}
