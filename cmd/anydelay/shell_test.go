//go:build unix

package main

import (
	"bytes"
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"
)

// testTimeout bounds every wait. It is generous, for machines that are busy.
const testTimeout = 2 * time.Minute

// binary is the program as users build it.
var binary string

func TestMain(m *testing.M) {
	must(flag.Set("test.parallel", "8")) // the tests mostly wait
	flag.Parse()
	dir, err := os.MkdirTemp("", "anydelay-test-")
	if err != nil {
		log.Fatal(err)
	}
	binary = filepath.Join(dir, "anydelay")
	out, err := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-s -X main.version=v9.8.7", "-o", binary, ".").CombinedOutput()
	if err == nil {
		m.Run()
	}
	os.RemoveAll(dir)
	if err != nil {
		log.Fatalf("go build: %v\n%s", err, out)
	}
}

// shell is a user with an empty folder, and a SQLite file in it as the broker.
type shell struct {
	*testing.T
	dir string
	env map[string]string
}

func newShell(t *testing.T) *shell {
	t.Parallel()
	return newSerialShell(t)
}

func newSerialShell(t *testing.T) *shell {
	dir := t.TempDir()
	return &shell{t, dir, map[string]string{"PATH": os.Getenv("PATH"), "HOME": dir, "TMPDIR": dir, "ANYDELAY_BROKER": "sqlite:test.db"}}
}

func (sh *shell) write(name, content string) string {
	sh.Helper()
	sh.check(os.WriteFile(filepath.Join(sh.dir, name), []byte(content), 0o600))
	return name
}

// read returns "" for a file that does not exist.
func (sh *shell) read(name string) string {
	content, _ := os.ReadFile(filepath.Join(sh.dir, name))
	return string(content)
}

func (sh *shell) openFile(name string, flags int) *os.File {
	sh.Helper()
	file, err := os.OpenFile(filepath.Join(sh.dir, name), flags, 0o600)
	sh.check(err)
	sh.Cleanup(func() { file.Close() })
	return file
}

func (sh *shell) open(name string) *os.File   { return sh.openFile(name, os.O_RDONLY) }
func (sh *shell) create(name string) *os.File { return sh.openFile(name, os.O_WRONLY|os.O_CREATE) }

func (sh *shell) pipe() (r, w *os.File) {
	r, w, err := os.Pipe()
	sh.check(err)
	sh.Cleanup(func() { r.Close(); w.Close() })
	return r, w
}

func (sh *shell) check(err error) {
	sh.Helper()
	if err != nil {
		sh.Fatal(err)
	}
}

func (sh *shell) wantEmptyFolder() {
	sh.Helper()
	if left, _ := os.ReadDir(sh.dir); len(left) > 0 {
		sh.Errorf("left behind: %v", left)
	}
}

func (sh *shell) await(what string, happened func() bool) {
	sh.Helper()
	for deadline := time.Now().Add(testTimeout); !happened(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			sh.Fatalf("waited in vain for %s", what)
		}
	}
}

func (sh *shell) timeoutContext() context.Context {
	ctx, cancel := context.WithTimeout(sh.Context(), testTimeout)
	sh.Cleanup(cancel)
	return ctx
}

// ok runs a command that must succeed.
func (sh *shell) ok(args ...string) *process {
	sh.Helper()
	return sh.command(args...).exits(0)
}

// process is one run of the binary, which ends with the test at the latest.
type process struct {
	*exec.Cmd
	sh             *shell
	stdout, stderr syncBuffer
	timeout        time.Duration
	ended          chan struct{}
}

func (sh *shell) command(args ...string) *process {
	p := &process{Cmd: exec.CommandContext(sh.Context(), binary, args...), sh: sh, timeout: testTimeout, ended: make(chan struct{})}
	p.Dir, p.Stdout, p.Stderr, p.WaitDelay = sh.dir, &p.stdout, &p.stderr, 5*time.Second
	for name, value := range sh.env {
		p.Env = append(p.Env, name+"="+value)
	}
	return p
}

func (p *process) from(stdin io.Reader) *process { p.Stdin = stdin; return p }
func (p *process) piped(text string) *process    { return p.from(strings.NewReader(text)) }
func (p *process) to(stdout io.Writer) *process  { p.Stdout = stdout; return p }

func (p *process) start() *process {
	p.sh.Helper()
	p.sh.check(p.Start())
	go func() {
		defer close(p.ended)
		_ = p.Wait() // exits looks at the code
	}()
	p.sh.Cleanup(func() { <-p.ended })
	return p
}

func (p *process) signal(signal os.Signal) *process {
	p.sh.Helper()
	p.sh.check(p.Process.Signal(signal))
	return p
}

// exits starts the process if need be, and waits for it to end with the code.
func (p *process) exits(code int) *process {
	p.sh.Helper()
	if p.Process == nil {
		p.start()
	}
	select {
	case <-p.ended:
	case <-time.After(p.timeout):
		p.sh.Fatalf("still running: %s", p)
	}
	if got := p.ProcessState.ExitCode(); got != code {
		p.sh.Fatalf("exit code %d, want %d: %s", got, code, p)
	}
	return p
}

// says checks stderr.
func (p *process) says(phrases ...string) *process { p.sh.Helper(); return p.has(&p.stderr, phrases) }

// prints checks stdout.
func (p *process) prints(phrases ...string) *process { p.sh.Helper(); return p.has(&p.stdout, phrases) }

func (p *process) has(text *syncBuffer, phrases []string) *process {
	p.sh.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(text.String(), phrase) {
			p.sh.Errorf("%q is missing: %s", phrase, p)
		}
	}
	return p
}

func (p *process) hides(secret string) *process {
	p.sh.Helper()
	if strings.Contains(p.stdout.String()+p.stderr.String(), secret) {
		p.sh.Errorf("%q is shown: %s", secret, p)
	}
	return p
}

func (p *process) String() string {
	return fmt.Sprintf("anydelay %.200q\nstdout: %.2000s\nstderr: %.2000s", p.Args[1:], &p.stdout, &p.stderr)
}

// syncBuffer is output that can be read while it is written.
type syncBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (t *syncBuffer) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.Write(p)
}

func (t *syncBuffer) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.String()
}

func (t *syncBuffer) has(phrase string) func() bool {
	return func() bool { return strings.Contains(t.String(), phrase) }
}

// line is a line of consume, list or dead list.
type line struct {
	ID, Topic, Timer, Key, Body, Group, Error, Note string
	BodyBase64                                      []byte `json:"body_base64"`
	Headers                                         map[string]string
	Due, At, Received                               time.Time
	LateMS                                          float64   `json:"late_ms"`
	FailedAt                                        time.Time `json:"failed_at"`
	Attempt, Attempts                               int
}

func (sh *shell) parse(text string) (lines []line) {
	sh.Helper()
	for text := range strings.Lines(text) {
		var l line
		decoder := json.NewDecoder(strings.NewReader(text))
		decoder.DisallowUnknownFields()
		if err := decoder.Decode(&l); err != nil {
			sh.Fatalf("%v in the line %q", err, text)
		}
		lines = append(lines, l)
	}
	return lines
}

func (p *process) lines() []line { p.sh.Helper(); return p.sh.parse(p.stdout.String()) }
func (p *process) ids() []string { return strings.Fields(p.stdout.String()) }

// numbered returns count input lines with the bodies order-0, order-1 and so on.
func numbered(count int, in string) string {
	var text strings.Builder
	for i := range count {
		fmt.Fprintf(&text, `{"body":"order-%d","in":%q}`+"\n", i, in)
	}
	return text.String()
}

// The tests' topic and group, unless they are about names.
const (
	topic = "orders"
	group = "restock"
)

func (sh *shell) publish(lines string) []string {
	sh.Helper()
	return sh.command("publish", topic, "--file", "-").piped(lines).exits(0).ids()
}

func (sh *shell) consume(args ...string) *process {
	return sh.command(append([]string{"consume", topic, "--group", group}, args...)...)
}

func (sh *shell) take(count int) []line {
	sh.Helper()
	lines := sh.consume("--count", fmt.Sprint(count)).exits(0).lines()
	if len(lines) != count {
		sh.Fatalf("--count %d printed %d lines", count, len(lines))
	}
	return lines
}

func (sh *shell) stats() (stats statsObject) {
	sh.Helper()
	sh.check(json.Unmarshal([]byte(sh.ok("stats", topic, "--json").stdout.String()), &stats))
	return stats
}

// wantStored checks how many messages the topic has, in any state.
func (sh *shell) wantStored(want int) {
	sh.Helper()
	stats := sh.stats()
	got := *stats.Scheduled + stats.Kept
	for _, group := range stats.Groups {
		got += group.Due + group.Dead
	}
	if got != int64(want) {
		sh.Errorf("%d messages are stored, want %d", got, want)
	}
}
