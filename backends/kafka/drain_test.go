package kafka

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
)

func (a *app) receive(r logengine.Receiver, n int) (deliveries []logengine.Delivery) {
	a.t.Helper()
	ctx, cancel := context.WithTimeout(a.t.Context(), waitTimeout)
	defer cancel()
	for len(deliveries) < n {
		more, err := r.Receive(ctx, driver.Limit{Records: n - len(deliveries), Bytes: 1 << 20})
		if deliveries = append(deliveries, more...); ctx.Err() != nil {
			a.t.Fatalf("received %d records, want %d: %v", len(deliveries), n, err)
		}
	}
	return deliveries
}

func countRedelivered(deliveries []logengine.Delivery) (count int) {
	for _, d := range deliveries {
		if redelivered, _ := d.Redelivered(); redelivered {
			count++
		}
	}
	return count
}

func TestMoverTakesEveryPartitionAndIsNoConsumer(t *testing.T) {
	t.Parallel()
	a := shared(t).newApp("partitions", "3", "relay", "off")
	ctx, g, ready := t.Context(), a.ensureGroup(), a.transport.names.ready(a.topic)
	consumer := a.join()
	a.publish(series(30, 0, 0)...)
	consumer.Release(a.receive(consumer, 30))

	joined := make(chan struct{})
	var mover logengine.Receiver
	var err error
	go func() {
		defer close(joined)
		mover, err = a.transport.JoinFirst(ctx, g)
	}()
	for joining := true; joining; { // a broker shows less of a group while it rebalances
		select {
		case <-joined:
			joining = false
		case <-time.After(100 * time.Millisecond):
		}
		if got := a.backlog(g).Consumers; got != 1 {
			t.Errorf("the group has %d consumers beside its mover, want 1", got)
		}
	}
	must(t, err)
	a.awaitOwners(a.consumerGroup(), ready, 0, 3)

	// It leaves with ten in hand, which in a consumer would count as a crash.
	must(t, errors.Join(mover.Ack(ctx, a.receive(mover, 30)[:20]), mover.Close(ctx)))
	a.wantUnfinished(g, 10)
	rest := a.receive(consumer, 10)
	if n := countRedelivered(rest); n > 0 {
		t.Errorf("the consumer takes %d records for redelivered", n)
	}

	// A consumer's crash is remembered past a mover.
	must(t, consumer.Close(ctx))
	consumer = a.join()
	consumer.SetPaused(true)
	mover, err = a.transport.JoinFirst(ctx, g)
	must(t, err)
	mover.Release(a.receive(mover, 10))
	must(t, mover.Close(ctx))
	consumer.SetPaused(false)
	rest = a.receive(consumer, 10)
	if n := countRedelivered(rest); n != 10 {
		t.Errorf("after a crash the consumer takes %d records for redelivered, want 10", n)
	}
	must(t, errors.Join(consumer.Ack(ctx, rest), consumer.Close(ctx)))
	a.wantUnfinished(g, 0)
}

func (a *app) sweep(topics []string, everything bool, wantUnseen int64, want ...delay.Message) {
	a.t.Helper()
	seen := newSightings(a.t)
	unseen, err := a.transport.Sweep(a.t.Context(), topics, everything, seen.filter)
	if err = errors.Join(err, seen.are(want...)); err != nil || unseen != wantUnseen {
		a.t.Errorf("a sweep of %q, with everything %v, has %d unseen, want %d: %v", topics, everything, unseen, wantUnseen, err)
	}
}

func TestSweepPassesWhatIsKept(t *testing.T) {
	t.Parallel()
	a := shared(t).newApp("partitions", "1", "relay", "off")
	topics, kept := []string{a.topic}, a.publish(series(2500, 0, 0)...)
	a.publish(series(3, 2*time.Hour, 0)...)
	a.sweep(topics, false, 0, kept...)
	a.sweep([]string{"other"}, false, 0)
	a.sweep(nil, true, 0, kept...)

	failure := errors.New("the new broker is away")
	_, err := a.transport.Sweep(t.Context(), topics, false, func(context.Context, []envelope.Record) ([]bool, error) { return nil, failure })
	wantError(t, err, failure)

	a.ensureGroup()
	a.sweep(topics, true, 0)
	a.sweep(nil, true, -1)
}

// No relay has run for an hour. One topic's ready topic is missing, so that only the level tells of it.
func TestExportCountsAndThenTakesWhatIsOverdueOnALevel(t *testing.T) {
	t.Parallel()
	a := shared(t).newApp("partitions", "1", "relay", "off")
	ctx, level, hourAgo := t.Context(), a.transport.names.level(a.transport.levels[0]), time.Now().Add(-time.Hour)
	must(t, a.transport.ensureNamespace(ctx))
	msgs := append(series(2, -time.Hour, 0), delay.After(time.Hour, nil))
	a.writeLevel(level, hourAgo, msgs...)

	taken := newSightings(t)
	export := func() int64 {
		left, err := a.backend.Export(ctx, nil, true, func(ctx context.Context, batch driver.Batch) error {
			for _, item := range batch.Items {
				_ = taken.visit(ctx, []envelope.Record{{Copy: envelope.Copy{ID: item.ID}}})
			}
			return nil
		})
		must(t, err)
		return left[a.topic] + left[""]
	}
	if left := export(); left == 0 && taken.are(msgs...) != nil {
		t.Errorf("nothing is said to be left, though the mover %v", taken.are(msgs...))
	}
	eventually(t, func() error {
		if left := export(); left != 0 {
			return fmt.Errorf("%d are left", left)
		}
		return taken.are(msgs...)
	})
}

func TestDropDueMovesIdleGroupsOnAndSparesWhatFollows(t *testing.T) {
	t.Parallel()
	a := shared(t).newApp("relay", "off")
	ctx := t.Context()
	a.publish(series(5, 0, 0)...)
	time.Sleep(maxClockSkew + 10*time.Millisecond)
	must(t, a.transport.DropDue(ctx, a.topic))
	a.wantUnfinished(nil, 0)
	a.publish(series(3, 0, 0)...)
	a.wantUnfinished(nil, 3)

	g := a.ensureGroup()
	a.wantUnfinished(g, 3)
	must(t, a.transport.DropDue(ctx, a.topic))
	a.wantUnfinished(g, 0)

	later, r := a.publish(series(4, 0, 0)...), a.join()
	a.awaitConsumers(g, 1)
	must(t, a.transport.DropDue(ctx, a.topic))
	a.wantUnfinished(g, 4)
	a.settleAndClose(r, len(later), func(int64) bool { return true }).awaitOnce(later...)
	if strings.Contains(a.log.String(), "ERROR") {
		t.Error("the consumer reports a loss")
	}
}
