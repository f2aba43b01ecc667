package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/relay"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/topology"
	"github.com/anydelay/anydelay/internal/logengine"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
)

// sweep takes the records whose bodies do not begin with "stays".
func (r transportFixture) sweep(everything bool) (taken []string, unseen int64) {
	r.t.Helper()
	var mu sync.Mutex
	unseen, err := r.tr.Sweep(r.ctx, []string{r.topic}, everything, func(_ context.Context, page []envelope.Record) ([]bool, error) {
		mu.Lock()
		defer mu.Unlock()
		keep := make([]bool, len(page))
		for i, record := range page {
			if keep[i] = strings.HasPrefix(string(record.Payload), "stays"); !keep[i] {
				taken = append(taken, string(record.Payload))
			}
			clear(record.Payload)
		}
		return keep, nil
	})
	must(r.t, err)
	return taken, unseen
}

func (r transportFixture) awaitLadder(want int64) {
	r.t.Helper()
	eventually(r.t, func() error {
		if stats, err := r.tr.Stats(r.ctx, r.topic); err != nil || stats.Ladder != want {
			return errors.Join(err, fmt.Errorf("the ladder has %d records, want %d", stats.Ladder, want))
		}
		return nil
	})
}

// bundling makes the fixture's client use bundles for a minute, though no relay runs.
func (r transportFixture) bundling() transportFixture {
	r.tr.startRelay().AwaitJoined(r.ctx)
	r.tr.stopRelay()
	return r
}

// A sweep goes through the whole namespace, so the cases take turns.
func TestSweep(t *testing.T) {
	t.Parallel()
	open := ownNamespace(t)

	t.Run("TakesItsTopicsAndRepeatsNothing", func(t *testing.T) {
		r, other := open(t).bundling(), open(t).bundling()
		want := slices.Concat(numbered("bundled ", 3000), numbered("unindexed ", 100), []string{"kept"})
		others := slices.Concat(numbered("other ", 3000), numbered("other, unindexed ", 100))
		r.putAsFirstRelease(3*time.Hour, want[3000:3100]...)
		other.putAsFirstRelease(3*time.Hour, others[3000:]...)
		for i := 0; i < 3000; i += 100 {
			r.put(90*time.Minute, want[i:i+100]...)
			other.put(90*time.Minute, others[i:i+100]...)
		}
		r.put(0, "kept", "stays kept")
		r.put(time.Hour, "stays", "stays too")
		r.awaitLadder(6202)

		// A filter that fails has taken nothing.
		failure := errors.New("the other broker is down")
		_, err := r.tr.Sweep(r.ctx, []string{r.topic}, false, func(context.Context, []envelope.Record) ([]bool, error) { return nil, failure })
		require.ErrorIs(t, err, failure)
		r.awaitLadder(6202)

		taken, unseen := r.sweep(false)
		sameBodies(t, want, taken)
		require.Zero(t, unseen)
		r.awaitLadder(3102)
		r.wantCount(r.names.kept(r.topic), 1)

		// A topic of the first release has no name until a sweep of everything finds it.
		unnamed := open(t)
		unnamed.putAsFirstRelease(time.Hour, "unnamed")
		unnamed.putAsFirstRelease(0, "unnamed, kept")
		taken, unseen = r.sweep(true)
		sameBodies(t, append(others, "unnamed"), taken)
		require.NotZero(t, unseen)
		taken, unseen = r.sweep(true)
		sameBodies(t, []string{"unnamed, kept"}, taken)
		require.Zero(t, unseen)

		var left []string
		_, err = r.tr.Sweep(r.ctx, nil, true, func(_ context.Context, page []envelope.Record) ([]bool, error) {
			for _, record := range page {
				left = append(left, string(record.Payload))
			}
			return make([]bool, len(page)), nil
		})
		must(t, err)
		sameBodies(t, []string{"stays", "stays too", "stays kept"}, left)
		r.awaitLadder(0)
	})

	t.Run("SendsOnWhatIsNearlyDue", func(t *testing.T) {
		r := open(t).bundling()
		g := r.group()
		r.put(4*time.Second, "a", "b", "c")
		r.raw(func(ch *amqp.Channel) error { return publishRaw(ch, "", r.levelOf(time.Hour), nil, []byte("foreign")) })
		// No relay runs, so only sweeps can bring them to their group.
		eventually(t, func() error {
			taken, unseen := r.sweep(false)
			require.Empty(t, taken)
			backlog, err := r.tr.Backlog(r.ctx, r.topic, g, nil)
			if err != nil || backlog.Due != 3 || unseen != 0 {
				return errors.Join(err, fmt.Errorf("the backlog is %+v, and %d are unseen", backlog, unseen))
			}
			return nil
		})
		r.awaitCount(r.names.aside(), 1)

		r.putAsFirstRelease(19*time.Second, "soon")
		_, unseen := r.sweep(false)
		backlog, err := r.tr.Backlog(r.ctx, r.topic, g, nil)
		must(t, err)
		require.True(t, unseen > 0 || backlog.Due == 4, "%d are unseen, and the backlog is %+v", unseen, backlog)
	})

	t.Run("CannotTellWhatThePluginHoldsOfTheFirstRelease", func(t *testing.T) {
		indexed, old := open(t), open(t)
		indexed.put(time.Hour, "indexed")
		old.putAsFirstRelease(time.Hour, "unindexed")
		old.raw(func(ch *amqp.Channel) error { // the plugin's exchange is known only by its name
			must(t, ch.ExchangeDeclare(old.names.delayed(), amqp.ExchangeFanout, true, false, false, false, nil))
			_, unseen := indexed.sweep(false)
			require.Zero(t, unseen)
			_, unseen = old.sweep(false)
			require.EqualValues(t, topology.Unknown, unseen)
			return ch.ExchangeDelete(old.names.delayed(), false, false)
		})
		old.awaitLog("WARN", "the plugin may hold")
	})

	t.Run("CountsWhatARelayCannotPassOn", func(t *testing.T) {
		r, stuck := open(t), open(t)
		release := make(chan struct{})
		defer close(release)
		stuck.tr.startRelay().AwaitJoined(r.ctx)
		stuck.tr.FilterRelay(func(context.Context, []logengine.Move) []bool {
			<-release
			return nil
		})
		overdue := r.records(0, "a", "b")
		r.raw(func(ch *amqp.Channel) error {
			return publishRaw(ch, "", r.names.relay(), nil, relay.Pack(r.topic, []*envelope.Record{&overdue[0], &overdue[1]})[0])
		})
		must(t, r.tr.DeclareTopic(r.ctx, r.topic))
		eventually(t, func() error {
			if _, unseen := r.sweep(false); unseen < 2 {
				return fmt.Errorf("%d are unseen", unseen)
			}
			return nil
		})
	})

	t.Run("CannotTellBesideASilentClient", func(t *testing.T) {
		r := open(t)
		g := r.group()
		r.tr.startRelay().AwaitJoined(r.ctx)
		r.raw(func(ch *amqp.Channel) error {
			_, err := ch.Consume(r.names.of("clients"), "frozen", true, false, false, false, nil)
			var asking sync.WaitGroup
			asking.Go(func() {
				if backlog, err := r.tr.Backlog(r.ctx, r.topic, g, nil); err != nil || backlog != (logengine.Backlog{Consumers: -1}) {
					t.Errorf("Backlog returned %+v and %v", backlog, err)
				}
			})
			_, unseen := r.sweep(false)
			asking.Wait()
			require.EqualValues(t, topology.Unknown, unseen)
			return err
		})
		r.awaitLog("WARN", "frozen")
	})
}
