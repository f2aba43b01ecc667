//go:build upgrade

package upgradetest

import (
	"crypto/rand"
	"io"
	"net/rpc"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/internal/systemtest/upgradetest/agent"
	"github.com/anydelay/anydelay/internal/testkit/broker"
)

const (
	root         = "../../.."
	agentDir     = "internal/systemtest/upgradetest/agent"
	probe        = "probe"
	awaitTimeout = 2 * time.Minute
)

func run(t *testing.T, dir, name string, args ...string) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), name, args...)
	cmd.Dir = dir
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s\n%s", cmd, output)
}

// build returns the agent's program, built from a module's tree.
func build(t *testing.T, tree string) string {
	program := filepath.Join(t.TempDir(), "agent")
	run(t, tree, "go", "build", "-buildvcs=false", "-o", program, "./"+agentDir+"/serve")
	return program
}

// checkOut returns a commit's tree, with the working tree's agent in it.
func checkOut(t *testing.T, commit string) string {
	tree := t.TempDir()
	run(t, root, "git", "archive", "--output", filepath.Join(tree, "tree.tar"), commit)
	run(t, tree, "tar", "-xf", "tree.tar")
	require.NoError(t, os.RemoveAll(filepath.Join(tree, agentDir)))
	require.NoError(t, os.CopyFS(filepath.Join(tree, agentDir), os.DirFS(filepath.Join(root, agentDir))))
	return tree
}

// onEachBroker runs a test on every broker in parallel, with the URL of a new namespace.
func onEachBroker(t *testing.T, test func(t *testing.T, url string)) {
	t.Parallel()
	t.Run("sqlite", func(t *testing.T) {
		t.Parallel()
		test(t, "sqlite:"+filepath.Join(t.TempDir(), "anydelay.db"))
	})
	for _, kind := range broker.Kinds() {
		t.Run(string(kind), func(t *testing.T) {
			t.Parallel()
			test(t, newNamespace(t, kind))
		})
	}
}

func newNamespace(t *testing.T, kind broker.Kind) (url string) {
	return broker.Shared(t, kind).URLWith("namespace", strings.ToLower(rand.Text()[:12]))
}

// process is a running agent.
type process struct {
	t    *testing.T
	rpc  *rpc.Client
	kill func()
}

func start(t *testing.T, program, url string) *process {
	cmd := exec.Command(program)
	cmd.Stderr = t.Output()
	stdin, err := cmd.StdinPipe()
	require.NoError(t, err)
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	p := &process{t: t, rpc: rpc.NewClient(struct {
		io.Reader
		io.WriteCloser
	}{stdout, stdin})}
	p.kill = sync.OnceFunc(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	t.Cleanup(p.kill)
	p.do("Open", agent.Call{URL: url})
	return p
}

func call[Result any](p *process, method string, args agent.Call) (result Result) {
	p.t.Helper()
	require.NoError(p.t, p.rpc.Call("Agent."+method, args, &result), method)
	return result
}

func (p *process) do(method string, args agent.Call) {
	p.t.Helper()
	call[agent.None](p, method, args)
}

func (p *process) publish(topic string, msgs ...delay.Message) {
	p.t.Helper()
	p.do("Publish", agent.Call{Topic: topic, Messages: msgs})
}

func (p *process) cancel(topic string, msgs ...delay.Message) {
	p.t.Helper()
	p.do("Cancel", agent.Call{Topic: topic, IDs: idsOf(msgs)})
}

func idsOf(msgs []delay.Message) (ids []delay.ID) {
	for _, msg := range msgs {
		ids = append(ids, msg.ID)
	}
	return ids
}

// join starts a consumer, and waits until messages reach it.
func (p *process) join(topic, group string) {
	p.t.Helper()
	p.do("Consume", agent.Call{Topic: topic, Group: group})
	await(p.t, "a probe in group "+group, func() bool {
		p.publish(topic, delay.Message{ID: idAt(time.Now()), Key: probe})
		return slices.ContainsFunc(call[[]agent.Attempt](p, "Attempts", agent.Call{}), func(a agent.Attempt) bool {
			return a.Topic == topic && a.Group == group
		})
	})
}

func (p *process) groups(topic string) (names []string) {
	for _, group := range call[delay.Stats](p, "Stats", agent.Call{Topic: topic}).Groups {
		names = append(names, group.Name)
	}
	return names
}

func (p *process) deadLetters(topic, group string) []delay.DeadLetter {
	return call[[]delay.DeadLetter](p, "DeadLetters", agent.Call{Topic: topic, Group: group})
}

// attempts returns the handler calls in a group, except those for probes.
func (p *process) attempts(topic, group string) []agent.Attempt {
	return slices.DeleteFunc(call[[]agent.Attempt](p, "Attempts", agent.Call{}), func(a agent.Attempt) bool {
		return a.Topic != topic || a.Group != group || a.Key == probe
	})
}

// awaitAttempts waits until the handler has been called for each message.
func (p *process) awaitAttempts(topic, group string, msgs ...delay.Message) {
	p.t.Helper()
	await(p.t, "attempts in group "+group, func() bool { return len(unattempted(msgs, p.attempts(topic, group))) == 0 })
}

// unattempted returns the messages that have no attempt.
func unattempted(msgs []delay.Message, attempts []agent.Attempt) []delay.Message {
	return slices.DeleteFunc(slices.Clone(msgs), func(msg delay.Message) bool {
		return slices.ContainsFunc(attempts, func(a agent.Attempt) bool { return a.ID == msg.ID })
	})
}

func await(t *testing.T, what string, happened func() bool) {
	t.Helper()
	for began := time.Now(); !happened(); time.Sleep(200 * time.Millisecond) {
		require.Less(t, time.Since(began), awaitTimeout, "waiting for "+what)
	}
}
