// Package group is a member of a Kafka consumer group that can pause a partition,
// and settle its records in any order.
//
// kafka-go's ConsumerGroup can do neither, and revokes every partition at each rebalance. Here
// rebalancing is cooperative: a member goes on working, and gives up only the partitions that
// move, after it has committed all that it settled.
package group

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
	"github.com/anydelay/anydelay/internal/logengine"
	"github.com/anydelay/anydelay/internal/shared/concur"
)

const (
	retryPause = 250 * time.Millisecond
	// leaderChangeGrace is how long a change of leader or coordinator may last before it is reported.
	leaderChangeGrace = 5 * time.Second
)

// Config says what a member reads. Its functions are called from the member's goroutines.
type Config struct {
	Group  string
	Logger *slog.Logger
	// Reads names what the group reads. Members of a pool that can have the same partition must give the same name.
	Reads string
	// Takeover is nil for a group that leaves dead members to the broker.
	Takeover *Takeover
	// TracksUse makes [Cursor.RedeliveredBelow] tell what a dead member may have held.
	TracksUse bool
	// Mover gives the member the others' partitions for as long as it stays. [CountMembers] leaves it out.
	Mover bool

	// Topics lists what the group reads. It is called every few seconds, from one goroutine.
	Topics func(context.Context) ([]*wire.Topic, error)
	// TopicsOffset puts those calls off, to follow other members'. It is at most a second.
	TopicsOffset time.Duration
	// Start returns where to begin partitions that have no commit. One left out begins at 0.
	Start func(context.Context, []wire.Partition) (map[wire.Partition]int64, error)
	// CommitFlag tells a group that has lost its commits from a new one.
	CommitFlag CommitFlag
	// NewProcessor is called under the member's lock, so it must not call the cursor, or wait for anyone who does.
	NewProcessor func(*Cursor) Processor
	// Report is told of failures. The member retries after all of them.
	Report func(error)
}

// Member is one member of a group, from Join until Close, through any outages.
//
// It is joining until it has an assignment, and then stable: it sends heartbeats, and has a [Cursor]
// for each assigned partition. A rebalance makes it join again, and its cursors go on working meanwhile.
// If the coordinator rejects it, or is silent for sessionTimeout, it drops them all before it joins again.
// Those dropped in a silence are suspended: their progress is committed first, if the coordinator still
// takes it. mu guards this state, and is taken before the lock of a cursor's progress.
type Member struct {
	config      Config
	pool        *Pool
	number      int // how many joined the pool before it
	poller      *poller
	cluster     *wire.Cluster
	coordinator *wire.Coordinator
	beater      *beater         // nil without a Takeover
	ctx         context.Context // of its goroutines
	stop        context.CancelFunc
	running     sync.WaitGroup

	wakeJoiner, wakeHeartbeat  concur.Signal
	wakeFetcher, wakeCommitter concur.Signal
	committing, handingOver    concur.Semaphore
	committed, flagged         atomic.Bool // a commit has succeeded; the CommitFlag has been set since
	heartbeating               atomic.Bool

	mu           sync.Mutex // guards the rest
	identity     wire.Identity
	stable       bool      // false while joining
	lastContact  time.Time // when the coordinator last accepted the member
	started      time.Time // when it began, or was last put out of its group
	beating      bool      // others may evict it
	confirmed    time.Time // when it last knew that none had
	closing      bool
	paused       bool // no cursor is fetched
	cursors      map[wire.Partition]*Cursor
	previous     map[wire.Partition]*liveProgress // of dropped cursors
	suspended    []*Cursor                        // dropped while the coordinator was silent, since the last join
	catchingUp   map[string]bool                  // the brokers to which it has a fetch of its own under way
	leaderChange struct{ since, last time.Time }
}

// Join starts a member, which joins its group in the background.
func (p *Pool) Join(config Config) *Member {
	cluster := p.cluster
	m := &Member{
		config: config, pool: p, cluster: cluster, coordinator: cluster.Coordinator(config.Group), started: time.Now(), beating: config.Takeover != nil,
		wakeJoiner: concur.NewSignal(), wakeHeartbeat: concur.NewSignal(), wakeFetcher: concur.NewSignal(), wakeCommitter: concur.NewSignal(),
		committing: concur.NewSemaphore(1), handingOver: concur.NewSemaphore(1),
		cursors: map[wire.Partition]*Cursor{}, previous: map[wire.Partition]*liveProgress{}, catchingUp: map[string]bool{},
	}
	m.ctx, m.stop = context.WithCancel(context.Background())
	p.add(m)
	for _, loop := range []func(context.Context){m.joinLoop, m.heartbeatLoop, m.fetchLoop, m.commitLoop, m.auditLoop, m.commitFlagLoop} {
		m.spawn(loop)
	}
	if config.Takeover != nil {
		m.beater = &beater{member: m, beats: cluster.Coordinator(config.Takeover.Group), watch: beatWatch{}}
		m.spawn(m.beater.beatLoop)
	}
	return m
}

// spawn runs a goroutine that Close waits for, and returns false instead if the member has stopped.
func (m *Member) spawn(run func(context.Context)) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.ctx.Err() != nil {
		return false
	}
	m.running.Go(func() { run(m.ctx) })
	return true
}

// Close hands over every cursor and leaves the group, for as long as the context allows.
func (m *Member) Close(ctx context.Context) error {
	m.mu.Lock()
	m.closing = true
	m.mu.Unlock()
	_, err := m.handOver(ctx, nil)
	m.mu.Lock()
	m.stop()
	for _, c := range m.cursors { // left if ctx ended first; the poller must let go of them
		m.dropCursor(c)
	}
	m.mu.Unlock()
	m.running.Wait()
	m.pool.remove(m)
	if m.identity.Member != "" {
		err = errors.Join(err, m.coordinator.Leave(ctx, m.identity.Member))
	}
	if err == nil {
		m.setCommitFlag(ctx)
		if m.beating {
			m.beater.vacate(ctx)
		}
	}
	return err
}

// HasPartitions reports whether the member has a cursor.
func (m *Member) HasPartitions() bool { return len(m.allCursors()) > 0 }

// SetPaused stops or resumes fetching from all partitions. The member keeps them meanwhile.
func (m *Member) SetPaused(paused bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.paused = paused
	m.wakeFetcher.Raise()
}

// report passes on a failure, unless it is a rebalance, a brief change of leader, or caused by stopping.
func (m *Member) report(ctx context.Context, err error) {
	if ctx.Err() != nil || isRebalance(err) {
		return
	}
	if wire.IsLeaderChange(err) {
		m.mu.Lock()
		change, now := &m.leaderChange, time.Now()
		if now.Sub(change.last) > wire.RequestTimeout+leaderChangeGrace {
			change.since = now
		}
		change.last = now
		brief := now.Sub(change.since) < leaderChangeGrace
		m.mu.Unlock()
		if brief {
			return
		}
	}
	m.config.Report(err)
}

func (m *Member) allCursors() []*Cursor {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Values(m.cursors))
}

// addCursor replaces any cursor of the partition. It needs mu.
func (m *Member) addCursor(p wire.Partition, progress Progress) {
	if old := m.cursors[p]; old != nil {
		m.dropCursor(old)
	}
	if m.closing {
		return
	}
	progress.inUse = m.config.TracksUse
	c := &Cursor{Partition: p, member: m, next: progress.Offset, progress: &liveProgress{Progress: progress, dirty: true}, awaitsCommit: progress.inUse}
	delete(m.previous, p)
	c.processor, m.cursors[p] = m.config.NewProcessor(c), c
	m.wakeFetcher.Raise()
	m.wakeCommitter.Raise()
}

// dropCursor needs mu.
func (m *Member) dropCursor(c *Cursor) {
	c.state.Store(int32(logengine.Lost))
	if m.cursors[c.Partition] == c {
		delete(m.cursors, c.Partition)
		m.previous[c.Partition] = c.progress
	}
}

// handOver gives up all cursors but those to keep, and reports whether there were any.
func (m *Member) handOver(ctx context.Context, keep []wire.Partition) (moved bool, err error) {
	err = m.handingOver.Do(ctx, func() error {
		leaving := slices.DeleteFunc(m.allCursors(), func(c *Cursor) bool { return slices.Contains(keep, c.Partition) })
		if moved = len(leaving) > 0; !moved {
			return nil
		}
		revoke(ctx, leaving)
		err := m.commitWithRetries(ctx)

		m.mu.Lock()
		defer m.mu.Unlock()
		for _, c := range leaving {
			m.dropCursor(c)
		}
		return err
	})
	return moved, err
}

// revoke returns once no more of the cursors' records will be settled.
func revoke(ctx context.Context, cursors []*Cursor) {
	var revoking sync.WaitGroup
	for _, c := range cursors {
		c.state.CompareAndSwap(int32(logengine.Held), int32(logengine.Revoking))
		revoking.Go(func() { c.processor.Revoke(ctx) })
	}
	revoking.Wait()
}
