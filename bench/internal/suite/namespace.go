package suite

import (
	"context"
	"errors"
	"log"
	"log/slog"
	"net/url"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	_ "github.com/anydelay/anydelay/backends/all" // this process is the scenarios' publisher
	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/cli/workload"
	"github.com/anydelay/anydelay/internal/move"
)

const (
	// callTimeout outlasts a broker that blocks publishers for a while, which should show as lateness and not as an error.
	callTimeout = 2 * time.Minute
	// maxPendingCalls bounds the memory of a run whose broker cannot keep up.
	maxPendingCalls = 10_000

	// The limits of a call when the command publishes from a file.
	fileBatchItems = 4000
	fileBatchBytes = 4 << 20
)

// namespace is a publisher's connection to one namespace. It ends with the session.
type namespace struct {
	session *session
	url     string
	backend driver.Backend
	client  *delay.Client // on backend
}

func (s *session) newNamespace(srv *server) (*namespace, error) {
	u, err := url.Parse(srv.url(""))
	if err != nil {
		return nil, err
	}
	query := u.Query()
	query.Set("namespace", s.newQueue())
	u.RawQuery = query.Encode()
	return s.openNamespace(u.String())
}

func (s *session) openNamespace(url string) (*namespace, error) {
	ctx, cancel := context.WithTimeout(s.ctx, callTimeout)
	defer cancel()
	backend, err := move.Open(ctx, url, slog.Default())
	if err != nil {
		return nil, err
	}
	ns := &namespace{session: s, url: url, backend: backend, client: delay.New(backend)}
	s.onClose(ns.client.Close)
	return ns, nil
}

// remove deletes the namespace, whose consumers have ended. What it cannot delete spoils no figure, and goes with the server.
func (ns *namespace) remove(topics ...string) error {
	keeper, err := driver.As[driver.Housekeeper](ns.backend)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ns.session.ctx, callTimeout)
	defer cancel()
	if err := keeper.RemoveNamespace(ctx, driver.Usage{Topics: topics, Groups: []string{onlyGroup}}); err != nil {
		log.Printf("%s: part of a namespace was not removed: %v", ns.session.result.Suite, err)
	}
	return ns.client.Close()
}

func newID(due time.Time) delay.ID { return delay.At(due, nil).ID }

// publish stores messages in one call.
func (ns *namespace) publish(topic string, bodySize int, ids ...delay.ID) error {
	msgs := make([]delay.Message, len(ids))
	for i, id := range ids {
		msgs[i] = delay.Message{ID: id, Body: workload.Body(i, bodySize)}
	}
	return ns.publishMessages(topic, msgs...)
}

func (ns *namespace) publishMessages(topic string, msgs ...delay.Message) error {
	ctx, cancel := context.WithTimeout(ns.session.ctx, callTimeout)
	defer cancel()
	return ns.client.Publish(ctx, topic, msgs...)
}

// publishFile stores messages as the command does from a file: in large batches, one after another.
func (ns *namespace) publishFile(topic string, bodySize int, ids []delay.ID) error {
	for batch := range slices.Chunk(ids, min(fileBatchItems, fileBatchBytes/bodySize)) {
		if err := ns.publish(topic, bodySize, batch...); err != nil {
			return err
		}
	}
	return nil
}

// traffic is messages that are offered at a fixed rate, one a call, to some topics in turn.
type traffic struct {
	topics    []string
	perSecond int
	delay     func() time.Duration
}

// A schedule is traffic with its times chosen. Due times follow it and not the calls, so a slow call counts as lateness.
type schedule struct {
	traffic
	begins time.Time
	ids    []delay.ID
}

func (t traffic) schedule(begins time.Time, count int) schedule {
	plan := schedule{t, begins, make([]delay.ID, count)}
	for i := range plan.ids {
		plan.ids[i] = newID(plan.offeredAt(i).Add(t.delay()))
	}
	return plan
}

// lasting schedules the messages of a span of time, and at least one.
func (t traffic) lasting(begins time.Time, span time.Duration) schedule {
	return t.schedule(begins, int(span.Seconds()*float64(t.perSecond))+1)
}

func (plan schedule) offeredAt(i int) time.Time {
	return plan.begins.Add(time.Duration(i) * time.Second / time.Duration(plan.perSecond))
}

// offer publishes a schedule for a consumer. When ctx ends it leaves out the rest, which is no error.
func (ns *namespace) offer(ctx context.Context, to *consumer, plan schedule) error {
	calls, ctx := errgroup.WithContext(ctx)
	calls.SetLimit(maxPendingCalls)
	for i, id := range plan.ids {
		if sleepUntil(ctx, plan.offeredAt(i)) != nil {
			break
		}
		to.ledger.Expect(id)
		calls.Go(func() error { return ns.publish(plan.topics[i%len(plan.topics)], workload.BodySize, id) })
	}
	return errors.Join(calls.Wait(), ns.session.ctx.Err())
}

// splitByDue returns the messages that are due before an instant, and the rest.
func splitByDue(ids []delay.ID, instant time.Time) (before, rest []delay.ID) {
	for _, id := range ids {
		if id.Due().Before(instant) {
			before = append(before, id)
		} else {
			rest = append(rest, id)
		}
	}
	return before, rest
}
