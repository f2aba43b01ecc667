package relay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/amqpconn"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/topology"
	"github.com/anydelay/anydelay/internal/logengine"
	"github.com/anydelay/anydelay/internal/logengine/ladder"
	"github.com/anydelay/anydelay/internal/shared/concur"
)

const (
	// relayLead leaves time for a change of relay, or a busy broker.
	relayLead = time.Second

	// unreadable is the routing key that stands for a whole bundle of a newer version.
	unreadable      = ""
	unreadableLevel = ladder.Level(10 * time.Second)

	// stalledAfter is how long a group's queue may take to confirm, before the next records for it are parked.
	stalledAfter = 3 * time.Second
	parkingLevel = ladder.Level(time.Second)
	// splitFor is how long after a refusal a topic's records are sent to each group apart.
	splitFor = 10 * time.Second
)

// mover is a lane's [logengine.Mover]. It keeps one group's trouble from the others.
//
// A write that a queue neither confirms nor refuses stays in doubt, and its routing key is stalled until that ends.
// Further records for the key are parked meanwhile, or their bundles would use up the relay's prefetch.
// A write that one of several groups refuses has still reached the rest. So a topic that was refused
// lately has its records split into a copy for each group, of which only the refused one is tried again.
type mover struct {
	sender    *Sender
	groups    GroupLister
	bulk      bool
	roundTrip atomic.Int64 // as of the last move

	mu      sync.Mutex                 // guards the rest
	stalled map[string]logengine.Write // by routing key
	refused map[string]time.Time       // by topic
}

func newMover(sender *Sender, groups GroupLister, bulk bool) *mover {
	return &mover{sender: sender, groups: groups, bulk: bulk, stalled: map[string]logengine.Write{}, refused: map[string]time.Time{}}
}

func (m *mover) Move(ctx context.Context, now time.Time, moves []logengine.Move) []logengine.Write {
	ns := m.sender.ns
	conn, err := ns.Connect(ctx, ns.Client.Publishing)
	if err == nil {
		err = ns.EnsureLadder(ctx, conn)
	}
	if err != nil {
		return slices.Repeat([]logengine.Write{logengine.FinishedWrite{Err: err}}, len(moves))
	}
	m.roundTrip.Store(int64(conn.RoundTrip()))
	if moves[0].Topic == unreadable { // such bundles have a feed to themselves
		return m.passOn(conn, moves)
	}

	planned, ends := make([]logengine.Move, 0, len(moves)), make([]int, len(moves))
	routes := map[string]keyRoute{}
	for i, move := range moves {
		if move.To.Level != 0 {
			move.To.Bulk = move.To.Bulk && m.sender.hasBulkLevels(conn)
			planned = append(planned, move)
		} else {
			route, known := routes[move.Topic]
			if !known {
				route = m.routeOf(ctx, move.Topic)
				routes[move.Topic] = route
			}
			move.To.Bulk = move.To.Bulk && !m.bulk // a burst takes its last step from the bulk lane
			planned = route.append(planned, move)
		}
		ends[i] = len(planned)
	}

	written, writes := m.sender.send(conn, now, planned), make([]logengine.Write, len(moves))
	if m.bulk {
		backOffIfCongested(ctx, planned, written[0])
	}
	start := 0
	for i, end := range ends {
		switch to := planned[start].To; {
		case end > start+1:
			writes[i] = &allWrites{written[start:end]}
		case to.Level == 0 && !to.Bulk:
			writes[i] = &lastStep{written[start], m, to.Topic, now.Add(stalledAfter)}
		default:
			writes[i] = written[start]
		}
		start = end
	}
	return writes
}

// backOffIfCongested pauses after a large write that was slow. All quorum queues of a node share one
// write-ahead log, so a burst that fills it delays every topic, and gains nothing by it.
func backOffIfCongested(ctx context.Context, moves []logengine.Move, write logengine.Write) {
	const largeBytes, slow, maxPause = 1 << 20, 50 * time.Millisecond, time.Second
	size := 0
	for _, move := range moves {
		size += len(move.Value)
	}
	if size < largeBytes {
		return
	}
	began := time.Now()
	waiting, cancel := context.WithTimeout(ctx, maxPause)
	defer cancel()
	_ = write.Wait(waiting) // the pipeline asks again
	concur.Sleep(ctx, min(4*(time.Since(began)-slow), maxPause))
}

// passOn puts unreadable bundles on a level as they are.
func (m *mover) passOn(conn *amqpconn.Conn, moves []logengine.Move) []logengine.Write {
	messages := make([]amqpconn.Message, len(moves))
	for i, move := range moves {
		messages[i] = m.sender.ns.ToRelay(unreadableLevel, false, move.Value)
	}
	return conn.PublishAsync(messages...).Writes()
}

func (m *mover) Lead() time.Duration { return leadOver(time.Duration(m.roundTrip.Load()), relayLead) }

func (*mover) Rejected(err error) bool {
	return errors.Is(err, amqpconn.ErrNacked) || amqpconn.IsNotFound(err)
}

// keyRoute is how records reach one routing key for now. The zero value is the usual way.
type keyRoute struct {
	parked bool
	split  []string // the routing key of each group
}

func (m *mover) routeOf(ctx context.Context, key string) keyRoute {
	ended, cancel := context.WithCancel(ctx)
	cancel()
	m.mu.Lock()
	stalled := m.stalled[key]
	parked := stalled != nil && stalled.Wait(ended) != nil && !stalled.Failed()
	if !parked {
		delete(m.stalled, key)
	}
	refused := time.Since(m.refused[key]) < splitFor
	if !refused {
		delete(m.refused, key)
	}
	m.mu.Unlock()

	route := keyRoute{parked: parked}
	if (parked || refused) && key == topology.TopicOf(key) {
		groups, err := m.groups(ctx, key)
		if err != nil {
			m.sender.log.Warn("could not list the groups of a topic that has a full or silent queue, so its other groups may be late or get repeats", "topic", key, "error", err)
		} else if len(groups) > 1 {
			for _, g := range groups {
				route.split = append(route.split, g.RoutingKey())
			}
		}
	}
	return route
}

func (r keyRoute) append(planned []logengine.Move, move logengine.Move) []logengine.Move {
	for _, key := range r.split {
		record := *move.LevelRecord
		record.Topic = key
		planned = append(planned, logengine.Move{To: logengine.Destination{Bulk: true}, LevelRecord: &record})
	}
	if len(r.split) > 0 {
		return planned
	}
	if r.parked {
		move.To = logengine.Destination{Level: parkingLevel}
	}
	return append(planned, move)
}

// lastStep is a write to groups' queues. It tells its mover what becomes of it.
type lastStep struct {
	logengine.Write
	mover    *mover
	key      string
	deadline time.Time
}

func (w *lastStep) Wait(ctx context.Context) error {
	ctx, cancel := context.WithDeadline(ctx, w.deadline)
	defer cancel()
	err := w.Write.Wait(ctx)
	if err == nil {
		return nil
	}
	w.mover.mu.Lock()
	defer w.mover.mu.Unlock()
	if errors.Is(err, amqpconn.ErrNacked) {
		w.mover.refused[topology.TopicOf(w.key)] = time.Now()
	} else if !w.Failed() {
		w.mover.stalled[w.key] = w.Write
	}
	return fmt.Errorf("writing to the queues of %s: %w", w.key, err)
}

// allWrites is the writes of one batch that together move a record.
type allWrites struct{ writes []logengine.Write }

func (a *allWrites) Wait(ctx context.Context) (err error) {
	for _, w := range a.writes {
		err = cmp.Or(err, w.Wait(ctx))
	}
	return err
}

func (a *allWrites) Failed() bool { return slices.ContainsFunc(a.writes, logengine.Write.Failed) }
