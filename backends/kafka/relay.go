package kafka

import (
	"context"
	"errors"
	"hash/crc32"
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/anydelay/anydelay/backends/kafka/internal/group"
	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/logengine/ladder"
	"github.com/anydelay/anydelay/internal/shared/concur"
)

const (
	minSetupBackoff, maxSetupBackoff = 200 * time.Millisecond, 30 * time.Second
	leaveTimeout                     = 5 * time.Second
	// relaySeniorAfter is longer than a process in a crash loop lives.
	relaySeniorAfter = 30 * time.Second

	// moveEarly shortens each level's wait, so that a record reaches its consumers 1 to 2 s
	// before it is due. That hides a slow link, and most of a change of relay.
	moveEarly      = 750 * time.Millisecond
	maxMoveRecords = 10_000
)

// RunRelay moves a namespace's messages from level to level, and on to their
// consumers, and checks its long timers. Any number of relays share the work. It takes the
// URL of delay.Open, and ignores its relay parameter. A nil logger means [slog.Default].
//
// It returns nil when the context ends. It outlasts outages, but returns an error if
// the broker does not answer at the start, or refuses to let it read the levels.
func RunRelay(ctx context.Context, url string, logger *slog.Logger) error {
	config, err := parseURL(url)
	if err != nil {
		return err
	}
	config.Logger = logger
	return RunRelayWithConfig(ctx, config)
}

// RunRelayWithConfig is [RunRelay] with a Config in place of a URL, as
// for a login by OAUTHBEARER or AWS IAM. It ignores NoRelay.
func RunRelayWithConfig(ctx context.Context, config Config) error {
	if err := runRelay(ctx, config); ctx.Err() == nil {
		return err
	}
	return nil
}

func runRelay(ctx context.Context, config Config) error {
	t, err := connect(ctx, config)
	if err != nil {
		return err
	}
	backend := t.newBackend()
	defer backend.Close()
	for pause := minSetupBackoff; ; pause = min(2*pause, maxSetupBackoff) {
		err := t.ensureNamespace(ctx)
		if err == nil {
			break
		}
		if errors.Is(err, driver.ErrRefused) || ctx.Err() != nil {
			return err
		}
		t.logger.Warn("the relay cannot set up its topics; trying again", "error", err)
		concur.Sleep(ctx, pause)
	}
	r := t.startRelay()
	backend.CheckTimers()
	select {
	case err := <-r.engine.Refused():
		return err
	case <-ctx.Done():
		return nil
	}
}

// relay is a member of the Kafka consumer group that reads a namespace's levels.
// It feeds their partitions to a [logengine.Relay], and is that relay's [logengine.Mover].
type relay struct {
	transport  *transport
	member     *group.Member
	engine     *logengine.Relay
	mover      logengine.FilteredMover
	stopEngine func()
	levels     []*wire.Topic // as last listed, by the member's one joining goroutine
}

// startRelay returns the transport's relay, which it starts if need be.
func (t *transport) startRelay() *relay {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.relay != nil {
		return t.relay
	}
	r := &relay{transport: t}
	r.mover.Mover = r
	r.engine = logengine.NewRelay(&r.mover, t.router, t.logger)
	lanes := [...]*logengine.Pipeline{r.engine.NewPipeline(maxMoveRecords), r.engine.NewPipeline(maxMoveRecords)}
	// A record waits far longer than this, so there is no need to hear of each at once.
	polling := group.Polling{Wait: wire.Wait{Bytes: 256 << 10, Time: 400 * time.Millisecond}}
	r.member = group.NewPool(t.cluster, polling).Join(group.Config{
		Group: t.names.relay(), Logger: t.logger, Topics: r.listLevels, Report: r.engine.Report, CommitFlag: commitFlag{t, t.names.relay()},
		Takeover: &group.Takeover{SeniorAfter: t.seniorAfter, Group: t.names.beats(), Slots: t.beatSlots},
		NewProcessor: func(cursor *group.Cursor) group.Processor {
			level, _ := t.names.levelOf(cursor.Topic)
			return levelPartition{t, cursor, lanes[cursor.Number%2].NewFeed(cursor, level.Hold()-min(moveEarly, level.Hold()/2))}
		},
	})
	r.stopEngine = background(r.engine.Run)
	t.relay = r
	return r
}

// FilterRelay implements [logengine.RelayHost].
func (t *transport) FilterRelay(filter logengine.Filter) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.relay != nil {
		t.relay.mover.SetFilter(filter)
	}
}

// beatSlots lists the partitions of the shared topics. There are over 20, however few the levels.
func (t *transport) beatSlots(ctx context.Context) ([]wire.Partition, error) {
	topics, err := t.lookUp(ctx, t.sharedSpecs())
	return wire.Partitions(slices.Collect(maps.Values(topics))...), err
}

func (t *transport) stopRelay() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.relay == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), leaveTimeout)
	defer cancel()
	if err := t.relay.member.Close(ctx); err != nil {
		t.logger.Warn("the relay could not leave its group cleanly; recent messages may come again", "error", err)
	}
	t.relay.stopEngine()
	t.relay = nil
}

// listLevels also logs the levels that have been deleted since its last call.
func (r *relay) listLevels(ctx context.Context) ([]*wire.Topic, error) {
	t := r.transport
	levels, err := t.levelTopics(ctx)
	if err != nil {
		return nil, err
	}
	for _, old := range r.levels {
		if slices.ContainsFunc(levels, func(level *wire.Topic) bool { return level.Name == old.Name }) {
			continue
		}
		if _, err := t.cluster.RefreshTopic(ctx, old.Name); errors.Is(err, wire.ErrNoTopic) {
			t.logger.Error("a level's Kafka topic has been deleted, and the messages that waited in it are lost", "topic", old.Name)
		}
	}
	r.levels = levels
	return levels, nil
}

func (r *relay) Move(ctx context.Context, now time.Time, moves []logengine.Move) []logengine.Write {
	if err := r.member.AwaitPlace(ctx); err != nil {
		return slices.Repeat([]logengine.Write{logengine.FinishedWrite{Err: err}}, len(moves))
	}
	batch := r.transport.newBatch(len(moves))
	batch.options = wire.WriteOptions{Time: now, NoRetry: true}
	for _, move := range moves {
		if m := batch.route(move.To, move.Value); move.To.Level == 0 {
			// If a relay's crash repeats the record, one consumer then gets both, and drops the second.
			m.Partition, m.Hash = wire.ByHash, crc32.ChecksumIEEE(move.ID[:])
		}
	}
	return batch.sendEach(ctx)
}

// Lead leaves out moveEarly, which adds to it.
func (r *relay) Lead() time.Duration { return ladder.MinLead }

func (r *relay) Rejected(err error) bool {
	_, answered := errors.AsType[kafka.Error](err)
	return answered
}

// levelPartition is a relay's [group.Processor] for one partition.
type levelPartition struct {
	transport *transport
	cursor    *group.Cursor
	feed      *logengine.Feed
}

func (p levelPartition) Process(ctx context.Context, records []wire.Record) (int, error) {
	sound := make([]logengine.LevelRecord, 0, len(records))
	decoded, err := p.transport.decodeAll(ctx, p.cursor, records, func(r wire.Record, record *envelope.Record) {
		sound = append(sound, logengine.LevelRecord{Offset: r.Offset, Appended: r.Time, Topic: record.Topic, ID: record.ID, At: record.At, Value: r.Value})
	})
	if taken := p.feed.Add(sound, p.cursor.Tailing()); taken < len(sound) {
		// An error lies further on, and comes again when the feed gets there.
		return slices.IndexFunc(records, func(r wire.Record) bool { return r.Offset == sound[taken].Offset }), nil
	}
	return decoded, err
}

func (p levelPartition) Revoke(ctx context.Context) { p.feed.Drain(ctx) }
