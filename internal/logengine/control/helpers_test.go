package control

import (
	"context"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/anydelay/anydelay/internal/logengine/marks"
	_ "github.com/anydelay/anydelay/internal/testkit/seeded"
)

// memoryLogs is a [Logs] whose round trips take a millisecond.
type memoryLogs struct {
	mu        sync.Mutex
	records   map[Log][]storedRecord
	losses    int
	outage    error
	catchUps  int
	followers int
	logged    strings.Builder
}

type storedRecord struct {
	group string
	data  []byte
	at    time.Time
}

func newMemoryLogs() *memoryLogs { return &memoryLogs{records: map[Log][]storedRecord{}} }

func (m *memoryLogs) locked(do func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	do()
}

func (m *memoryLogs) Write(line []byte) (n int, err error) {
	m.locked(func() { n, err = m.logged.Write(line) })
	return n, err
}

func (m *memoryLogs) logger() *slog.Logger { return slog.New(slog.NewTextHandler(m, nil)) }

func (m *memoryLogs) wantLogged(t *testing.T, words string) {
	t.Helper()
	m.locked(func() {
		if !strings.Contains(m.logged.String(), words) {
			t.Errorf("the log %q lacks %q", m.logged.String(), words)
		}
	})
}

func (m *memoryLogs) lose() {
	m.locked(func() {
		clear(m.records)
		m.losses++
	})
}

func (m *memoryLogs) AppendControl(_ context.Context, log Log, group string, record []byte) (err error) {
	time.Sleep(time.Millisecond)
	m.locked(func() {
		if err = m.outage; err == nil {
			m.records[log] = append(m.records[log], storedRecord{group, record, time.Now()})
		}
	})
	return err
}

func (m *memoryLogs) FollowControl(log Log, since time.Time, sink Sink) Follower {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.followers++
	return &memoryFollower{logs: m, log: log, since: since, sink: sink, losses: m.losses}
}

type memoryFollower struct {
	logs         *memoryLogs
	log          Log
	since        time.Time
	sink         Sink
	next, losses int
}

func (f *memoryFollower) Pushes() bool { return false }
func (f *memoryFollower) Close()       { f.logs.locked(func() { f.logs.followers-- }) }

func (f *memoryFollower) CatchUp(context.Context) (err error) {
	time.Sleep(time.Millisecond)
	var unread []storedRecord
	f.logs.locked(func() {
		f.logs.catchUps++
		if err = f.logs.outage; f.losses != f.logs.losses {
			err = marks.ErrGone
		}
		if err == nil {
			unread = f.logs.records[f.log][f.next:]
		}
	})
	for _, r := range unread {
		if f.next++; !r.at.Before(f.since) {
			f.sink(r.group, r.data)
		}
	}
	return err
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
