package kafka

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol"

	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine"
	"github.com/anydelay/anydelay/internal/logengine/control"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
)

// sightings collects the IDs that a visitor or a filter is given.
type sightings struct {
	t    testing.TB
	mu   sync.Mutex
	ids  map[driver.ID]bool
	drop []delay.Message // what the filter does not keep
}

func newSightings(t testing.TB, drop ...delay.Message) *sightings {
	return &sightings{t: t, ids: map[driver.ID]bool{}, drop: drop}
}

func (s *sightings) filter(_ context.Context, page []envelope.Record) (keep []bool, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	size := 0
	for _, r := range page {
		if size >= maxPageBytes || len(keep) == maxPageRecords {
			s.t.Errorf("a page goes on after %d records with %d bytes", len(keep), size)
		}
		s.ids[r.ID], size = true, size+len(r.Payload)
		keep = append(keep, !slices.ContainsFunc(s.drop, func(m delay.Message) bool { return driver.ID(m.ID) == r.ID }))
	}
	return keep, nil
}

func (s *sightings) visit(ctx context.Context, page []envelope.Record) error {
	_, err := s.filter(ctx, page)
	return err
}

// are returns nil if exactly those messages were seen.
func (s *sightings) are(msgs ...delay.Message) error {
	missing := slices.DeleteFunc(slices.Clone(msgs), func(m delay.Message) bool { return s.ids[driver.ID(m.ID)] })
	if len(missing) > 0 || len(s.ids) != len(msgs) {
		return fmt.Errorf("saw %d records, and not %d of the %d that are wanted", len(s.ids), len(missing), len(msgs))
	}
	return nil
}

func (a *app) scan(topics ...string) *sightings {
	a.t.Helper()
	seen := newSightings(a.t)
	must(a.t, a.transport.Scan(a.t.Context(), topics, seen.visit))
	return seen
}

// backlog is of the topic's first group if g is nil.
func (a *app) backlog(g logengine.Group, drop ...delay.Message) logengine.Backlog {
	a.t.Helper()
	backlog, err := a.transport.Backlog(a.t.Context(), a.topic, g, newSightings(a.t, drop...).filter)
	must(a.t, err)
	return backlog
}

func (a *app) wantUnfinished(g logengine.Group, want int64, drop ...delay.Message) {
	a.t.Helper()
	if got := a.backlog(g, drop...); got.Unfinished != want {
		a.t.Errorf("the backlog is %+v, want %d unfinished", got, want)
	}
}

func (a *app) awaitConsumers(g logengine.Group, want int) {
	a.t.Helper()
	eventually(a.t, func() error {
		if got := a.backlog(g).Consumers; got != want {
			return fmt.Errorf("the group has %d consumers, want %d", got, want)
		}
		return nil
	})
}

func (a *app) kafkaTopics() []string {
	a.t.Helper()
	all, err := a.transport.cluster.AllTopics(a.t.Context())
	must(a.t, err)
	return slices.DeleteFunc(slices.Collect(maps.Keys(all)), func(name string) bool { return !strings.HasPrefix(name, a.transport.config.Namespace+".") })
}

func TestLookingCreatesNothing(t *testing.T) {
	t.Parallel()
	a := shared(t).newApp()
	ctx, topics := t.Context(), []string{a.topic, logengine.CheckTopic}
	named, err := a.transport.Topics(ctx)
	must(t, err)
	exists, err := a.transport.Exists(ctx, a.topic)
	must(t, err)
	unseen, err := a.transport.Sweep(ctx, topics, true, newSightings(t).filter)
	must(t, errors.Join(err, a.scan(topics...).are(), a.transport.DropDue(ctx, a.topic), a.transport.StartRelay(ctx)))
	a.wantUnfinished(nil, 0)
	if created := a.kafkaTopics(); len(named) > 0 || exists || unseen != 0 || len(created) > 0 || a.transport.relay != nil {
		t.Errorf("an unused namespace has the topics %q, the Kafka topics %q, %d unseen records and the relay %v", named, created, unseen, a.transport.relay)
	}

	// A purge is remembered even in a namespace that has nothing.
	must(t, a.transport.AppendControl(ctx, control.PauseLog, a.topic, []byte("a cutoff")))
	if named, err = a.transport.Topics(ctx); err != nil || len(named) > 0 || strings.Contains(a.log.String(), "ERROR") {
		t.Errorf("after a purge the topics are %q, %v", named, err)
	}
}

func TestTopicsAreNamedByTheirReadyTopicOrAGroup(t *testing.T) {
	t.Parallel()
	a := shared(t).newApp("partitions", "1")
	ctx, names := t.Context(), a.transport.names
	a.ensureGroup()
	must(t, a.deleteTopic(ctx, names.ready(a.topic)))
	const odd = "ready.a-0badcafe"
	must(t, a.transport.DeclareTopic(ctx, odd))
	foreign := a.transport.config.Namespace + ".ready.foreign-0badcafe"
	a.createTopic(foreign, 1)
	defer func() { must(t, a.transport.cluster.DeleteTopics(ctx, foreign, names.ready(odd))) }()
	a.partitions(foreign)

	topics, err := a.transport.Topics(ctx)
	if slices.Sort(topics); err != nil || !slices.Equal(topics, []string{a.topic, odd}) {
		t.Errorf("the topics are %q, %v", topics, err)
	}
	for topic, want := range map[string]bool{a.topic: true, odd: true, "foreign": false} {
		if got, err := a.transport.Exists(ctx, topic); err != nil || got != want {
			t.Errorf("Exists(%q) is %v, %v", topic, got, err)
		}
	}
}

func TestScanPassesOverWhatIsNotWaiting(t *testing.T) {
	t.Parallel()
	a := shared(t).newApp("partitions", "1", "levels", "2s,1h")
	ctx, names := t.Context(), a.transport.names
	level := names.level(a.transport.levels[1])
	a.publish(series(3, 0, 0)...)
	// The batches of one call can pass each other, and the commit below is to end with the first call's.
	onLevel := slices.Concat(a.publish(series(2000, 2*time.Hour, 0)...), a.publish(series(500, 2*time.Hour, 0)...))
	for range 4 {
		onLevel = append(onLevel, a.publish(delay.After(2*time.Hour, make([]byte, 400_000)))...)
	}
	must(t, a.writeForeign(ctx, level, ""))
	other := envelope.New("other", []driver.Record{{ID: driver.ID(delay.After(2*time.Hour, nil).ID)}})[0].Encode()
	must(t, a.produce(ctx, level, 0, 0, kafka.Record{Value: kafka.NewBytes(other)}))
	// It is due later than any that a relay hands over, so that the test cannot be too slow.
	early := delay.After(time.Hour, nil)
	a.writeLevel(names.ready(a.topic), time.Now(), early)
	must(t, a.scan(a.topic).are(append(onLevel, early)...))
	a.awaitLog("WARN", "damaged or foreign", level)

	stop, calls := errors.New("enough"), 0
	err := a.transport.Scan(ctx, []string{a.topic}, func(context.Context, []envelope.Record) error {
		calls++
		return stop
	})
	if wantError(t, err, stop); calls != 1 {
		t.Errorf("the visitor was called %d times", calls)
	}

	a.commit(names.relay(), level, 2000, "")
	must(t, a.scan(a.topic).are(append(onLevel[2000:], early)...))

	newer := envelope.Format{Kind: "ade", Version: 9}.Append(nil, func(b []byte) []byte { return b })
	must(t, a.produce(ctx, level, 0, 0, kafka.Record{Value: kafka.NewBytes(newer)}))
	wantError(t, a.transport.Scan(ctx, []string{a.topic}, newSightings(t).visit), envelope.ErrNewer, level)
}

// The record hops to a longer level, as one does between clients with other levels, just before each of the scan's requests in turn.
func TestScanMissesNoRecordThatHops(t *testing.T) {
	t.Parallel()
	direct := shared(t).newApp("partitions", "1")
	names, levels := direct.transport.names, direct.transport.levels
	short, long := names.level(levels[0]), names.level(levels[1])
	must(t, direct.transport.ensureTopic(t.Context(), direct.topic))
	var mu sync.Mutex
	var before int
	var hop func() error
	a := direct.openApp(direct.intercept(direct.url, func(x *exchange) []byte {
		mu.Lock()
		defer mu.Unlock()
		if x.api == protocol.OffsetFetch || x.api == protocol.ListOffsets || x.api == protocol.Fetch {
			if before--; before == 0 {
				if err := hop(); err != nil {
					t.Error(err)
				}
			}
		}
		return x.forward()
	}))
	for request, hopped := 1, true; hopped; request++ {
		m := delay.After(time.Hour, nil)
		direct.writeLevel(short, time.Now(), m)
		mu.Lock()
		before, hop = request, func() error {
			return errors.Join(direct.produce(t.Context(), long, 0, 0, direct.encode(m)...),
				direct.transport.cluster.Coordinator(names.relay()).Commit(t.Context(), wire.NoMember, map[wire.Partition]wire.Commit{{Topic: short}: {Offset: int64(request)}}))
		}
		mu.Unlock()
		if !a.scan(a.topic).ids[driver.ID(m.ID)] {
			t.Errorf("a record that hopped before request %d was missed", request)
		}
		mu.Lock()
		hopped, before = before <= 0, 0
		mu.Unlock()
	}
}

func TestScanHasTheChecksThatAreDueAndUnfinished(t *testing.T) {
	t.Parallel()
	a := shared(t).newApp("partitions", "1", "relay", "off")
	a.topic = logengine.CheckTopic
	checks := series(5, -time.Hour, 0)
	a.ensureGroup()
	a.writeLevel(a.transport.names.ready(a.topic), time.Now().Add(-time.Hour), checks...)
	must(t, a.scan(a.topic).are(checks...))
	a.commit(a.consumerGroup(), a.transport.names.ready(a.topic), 2, "")
	must(t, errors.Join(a.scan(a.topic).are(checks[2:]...), a.scan("orders").are()))
}

func TestBacklogFollowsCommitsGroupsAndTheFilter(t *testing.T) {
	t.Parallel()
	a := shared(t).newApp("partitions", "1", "relay", "off")
	ctx, began := t.Context(), time.Now()
	msgs := a.publishApart(series(10, 0, 0)...)
	a.wantUnfinished(nil, 9, msgs[0])
	first := a.ensureGroup()
	a.wantUnfinished(nil, 0)
	second, err := logengine.EnsureGroup(ctx, a.transport, a.topic, "second")
	must(t, err)

	// A record for one group reaches it even if it was due before the group began, as an imported one is.
	retry := envelope.New(a.topic, []driver.Record{{ID: driver.ID(msgs[0].ID)}})
	retry[0].Group, retry[0].At = second.Address(), began.Add(-time.Hour).Truncate(time.Millisecond)
	writes, err := second.Send(ctx, retry)
	must(t, errors.Join(err, writes[0].Wait(ctx)))
	if got := a.backlog(second); got.Unfinished != 1 || got.Due != 1 || got.Late < time.Hour || got.Late > time.Since(retry[0].At) {
		t.Errorf("the second group's backlog is %+v", got)
	}

	r := a.join()
	a.awaitConsumers(first, 1)
	a.settleAndClose(r, len(msgs), func(offset int64) bool { return offset != 2 && offset != 5 && offset != 6 })
	a.writeLevel(a.transport.names.ready(a.topic), time.Now(), delay.After(time.Hour, nil))
	if got := a.backlog(first, msgs[5]); got.Unfinished != 3 || got.Due != 2 || got.Consumers != 0 || got.Late <= 0 || got.Late > time.Since(began) {
		t.Errorf("the first group's backlog is %+v", got)
	}

	// After a truncation the commit would hide the records that take the old offsets.
	ready := a.transport.names.ready(a.topic)
	commit, _ := a.committed(a.consumerGroup(), ready)
	a.truncate(ready, 0)
	eventually(t, func() error {
		if _, ok := a.committed(a.consumerGroup(), ready); ok {
			return errors.New("the deleted topic still has its commit")
		}
		return nil
	})
	a.commit(a.consumerGroup(), ready, commit.Offset, commit.Metadata)
	a.publish(series(2, 0, 0)...)
	a.wantUnfinished(first, 2)
	a.publish(series(20, 0, 0)...)
	a.wantUnfinished(first, 22)
}
