package logengine

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/logengine/marks"
	"github.com/anydelay/anydelay/internal/shared/concur"
	"github.com/anydelay/anydelay/internal/shared/ratelog"
)

const (
	// CheckTopic is the topic on which a namespace's checks come due. The first release's relays accept its name.
	CheckTopic = "anydelay-timer-checks"
	checkGroup = "checks"

	timerLogInterval = time.Minute
)

// timers is a client's part in keeping the Timer promise for longer than the marks of timers are kept.
//
// A timer's record that is due within a span travels like any other. One that is due later is wrapped in an
// [envelope.Check], which comes due on CheckTopic within a span. There a [checker] drops the record if it is
// withdrawn, and otherwise sends it on by the same rule. The last check is a whole span before the record is
// due, so a checker's absence makes nothing late for that long. Dead letters are checked in the same way.
type timers struct {
	backend *Backend
	span    time.Duration
	log     *ratelog.Logger
	readers *borrowedReaders
	letters letterChecks

	hasGroup   atomic.Bool // the checks' group is known to exist
	groupAdded concur.Signal

	starting sync.Once
	ctx      context.Context // ends with close
	stop     context.CancelFunc
	checking sync.WaitGroup
}

func newTimers(b *Backend) *timers {
	t := &timers{
		backend: b, span: marks.TimerSpan, log: ratelog.New(b.config.Logger, timerLogInterval),
		readers: newBorrowedReaders(b.readers), groupAdded: concur.NewSignal(),
	}
	t.ctx, t.stop = context.WithCancel(context.Background())
	return t
}

// KeepsTimers implements [driver.TimerKeeper].
func (*Backend) KeepsTimers() {}

// SetTimerSpan shortens [marks.TimerSpan], for tests, to no less than 5 s. It must come before any other call.
func (b *Backend) SetTimerSpan(span time.Duration) { b.timers.span = span }

// CheckTimers has the client share the namespace's checks until Close, and lets its relay
// drop replaced timers. Subscribe calls it, so it is for a client that only relays.
func (b *Backend) CheckTimers() {
	t := b.timers
	t.starting.Do(func() { t.checking.Go(func() { checker{t}.run(t.ctx) }) })
	if host, ok := b.transport.(RelayHost); ok {
		host.FilterRelay(t.replacedInTransit)
	}
}

// RemoveNamespace implements [driver.Housekeeper].
func (b *Backend) RemoveNamespace(ctx context.Context, used driver.Usage) error {
	b.timers.close()
	used.Topics, used.Groups = append(slices.Clip(used.Topics), CheckTopic), append(slices.Clip(used.Groups), checkGroup)
	return b.Housekeeper.RemoveNamespace(ctx, used)
}

func (t *timers) close() {
	t.stop()
	t.checking.Wait()
	t.readers.close()
}

// sendChecked sends the timers that are due over a span after now to their next check, and the other records by direct.
func (t *timers) sendChecked(ctx context.Context, records []envelope.Record, groupID string, now time.Time, direct send) ([]Write, error) {
	var checks []envelope.Record
	var checkIndexes []int
	for i := range records {
		if r := &records[i]; r.IsTimer() && r.At.Sub(now) > t.span {
			at := now.Add(min(t.span, r.At.Sub(now)-t.span))
			checks, checkIndexes = append(checks, envelope.Check{Record: *r, GroupID: groupID}.Wrap(CheckTopic, at)), append(checkIndexes, i)
		}
	}
	if len(checks) == 0 {
		return direct(ctx, records)
	}
	if err := t.backend.transport.DeclareTopic(ctx, records[0].Topic); err != nil {
		return nil, err
	}
	checkWrites, err := t.publishChecks(ctx, checks)
	if err != nil {
		return nil, err
	}
	writes := make([]Write, len(records))
	for j, i := range checkIndexes {
		writes[i] = checkWrites[j]
	}
	var near []envelope.Record
	var nearIndexes []int
	for i := range records {
		if writes[i] == nil {
			near, nearIndexes = append(near, records[i]), append(nearIndexes, i)
		}
	}
	for j, w := range sendEach(ctx, near, direct) {
		writes[nearIndexes[j]] = w
	}
	return writes, nil
}

// sendEach returns a write for each record, even if none was sent.
func sendEach(ctx context.Context, records []envelope.Record, send send) []Write {
	if len(records) == 0 {
		return nil
	}
	writes, err := send(ctx, records)
	if err != nil {
		return slices.Repeat([]Write{FinishedWrite{err}}, len(records))
	}
	return writes
}

// publishChecks first creates the checks' group, which tells other clients that there is work to share.
func (t *timers) publishChecks(ctx context.Context, checks []envelope.Record) ([]Write, error) {
	transport := t.backend.transport
	if !t.hasGroup.Load() {
		if _, err := EnsureGroup(ctx, transport, CheckTopic, checkGroup); err != nil {
			return nil, err
		}
		t.hasGroup.Store(true)
		t.groupAdded.Raise()
	}
	return transport.Publish(ctx, CheckTopic, checks)
}

// findGroupByID returns nil if the group has been deleted, even if a later one has its name.
func findGroupByID(ctx context.Context, t Transport, topic, id string) (name string, _ Group, _ error) {
	groups, err := t.Groups(ctx, topic)
	for name, g := range groups {
		if g.ID() == id {
			return name, g, err
		}
	}
	return "", nil, err
}
