//go:build move

package movetest

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/cron"
)

const (
	tick           = 100 * time.Millisecond
	schedules      = 5
	schedulePeriod = 2 * time.Second
	// messagesPerCall is how many of the staged messages there are for each live call of a kind in a tick.
	messagesPerCall = 25_000
)

// traffic makes the programs' calls one after another, so the last call on a message is known.
type traffic struct {
	history *history
	random  *rand.Rand
	serial  int

	// These have not been cancelled. Any of them may have been handled.
	unnamed, named []delay.ID
	timers         []*timer
}

type timer struct {
	name     string
	versions []delay.ID
}

func (t *traffic) upTo(d time.Duration) time.Duration {
	return time.Duration(t.random.Int64N(int64(d)))
}

// drawState returns a due time and a fate. Those that come due during the test do so within spread.
func (t *traffic) drawState(spread time.Duration) (time.Time, fate) {
	now := time.Now()
	switch n := t.random.IntN(100); {
	case n < 45:
		return now.Add(longWait + t.upTo(20*time.Hour)), succeeds
	case n < 65:
		return now.Add(26*time.Hour + t.upTo(400*24*time.Hour)), succeeds
	case n < 78:
		return now.Add(t.upTo(spread)), succeeds
	case n < 80:
		return now.Add(t.upTo(spread)), []fate{keepsOn, snoozes, dies}[t.random.IntN(3)]
	default:
		return now, []fate{succeeds, retries, keepsOn, snoozes, dies}[n%5]
	}
}

func (t *traffic) message(id delay.ID, timer string, f fate) delay.Message {
	t.serial++
	m := delay.Message{ID: id, Timer: timer, Key: fmt.Sprint("customer ", t.serial%1000)}
	if m.Body = fmt.Appendf(nil, "%-256s", fmt.Sprintf("message %d %s %s", t.serial, timer, f)); f != succeeds {
		m.Headers = map[string]string{fateField: string(f)}
	}
	return m
}

func (t *traffic) nextVersion(of *timer, spread time.Duration) delay.Message {
	due, f := t.drawState(spread)
	m := t.message(delay.Timer(of.name, due, nil).ID, of.name, f)
	of.versions = append(of.versions, m.ID)
	return m
}

func (t *traffic) draw(spread time.Duration) delay.Message {
	kind := t.random.IntN(100)
	if kind < 25 {
		t.timers = append(t.timers, &timer{name: fmt.Sprint("timer ", t.serial)})
		return t.nextVersion(t.timers[len(t.timers)-1], spread)
	}
	due, f := t.drawState(spread)
	if kind < 40 {
		t.named = append(t.named, delay.NamedID(fmt.Sprint(t.serial), due.Truncate(time.Second)))
		return t.message(t.named[len(t.named)-1], "", f)
	}
	t.unnamed = append(t.unnamed, delay.At(due, nil).ID)
	return t.message(t.unnamed[len(t.unnamed)-1], "", f)
}

func (t *traffic) publish(ctx context.Context, client *delay.Client, topic string, msgs []delay.Message) error {
	t.history.add(topic, msgs...)
	return client.Publish(ctx, topic, msgs...)
}

// publishNew publishes n messages, of which one in twenty is kept for a first group.
func (t *traffic) publishNew(ctx context.Context, client *delay.Client, n int, spread time.Duration) error {
	var orders, kept []delay.Message
	for range n {
		if t.random.IntN(20) == 0 {
			kept = append(kept, t.message(delay.After(0, nil).ID, "", succeeds))
		} else {
			orders = append(orders, t.draw(spread))
		}
	}
	return errors.Join(t.publish(ctx, client, ordersTopic, orders), t.publish(ctx, client, keptTopic, kept))
}

func (t *traffic) publishSchedules(ctx context.Context, client *delay.Client) error {
	for i := range schedules {
		m, err := cron.Schedule(fmt.Sprint("schedule ", i), fmt.Sprintf("*/%d * * * * *", schedulePeriod/time.Second), time.UTC, nil)
		if err != nil {
			return err
		}
		t.history.addSchedule(m.ID)
		if err := client.Publish(ctx, schedulesTopic, m); err != nil {
			return err
		}
	}
	return nil
}

// take removes up to n random elements.
func take[T any](random *rand.Rand, from *[]T, n int) (taken []T) {
	for s := *from; len(taken) < n && len(s) > 0; s = *from {
		i := random.IntN(len(s))
		taken, s[i], *from = append(taken, s[i]), s[len(s)-1], s[:len(s)-1]
	}
	return taken
}

// cancel cancels n messages of one kind, in whatever state they are.
func (t *traffic) cancel(ctx context.Context, client *delay.Client, n int) error {
	var ids, withdrawn []delay.ID
	switch kind := t.random.IntN(8); kind {
	case 0, 1:
		for _, each := range take(t.random, &t.timers, n) {
			if last := each.versions[len(each.versions)-1]; kind == 0 {
				ids, withdrawn = append(ids, last), append(withdrawn, last)
			} else {
				ids, withdrawn = append(ids, delay.TimerID(each.name)), append(withdrawn, each.versions...)
			}
		}
	case 2:
		ids = take(t.random, &t.named, n)
		withdrawn = ids
	default:
		ids = take(t.random, &t.unnamed, n)
		withdrawn = ids
	}
	err := client.Cancel(ctx, ordersTopic, ids...)
	t.history.withdraw(false, withdrawn...)
	return err
}

// replace sets n timers again, and publishes as many named messages again if they are far from due.
func (t *traffic) replace(ctx context.Context, client *delay.Client, n int) error {
	var msgs []delay.Message
	var replaced []delay.ID
	timers, named := take(t.random, &t.timers, n), take(t.random, &t.named, n)
	t.timers, t.named = append(t.timers, timers...), append(t.named, named...)
	for _, each := range timers {
		replaced = append(replaced, each.versions[len(each.versions)-1])
		msgs = append(msgs, t.nextVersion(each, shortWait))
	}
	for _, id := range slices.DeleteFunc(named, func(id delay.ID) bool { return time.Until(id.Due()) < longWait/3 }) {
		msgs = append(msgs, t.message(id, "", succeeds))
	}
	err := t.publish(ctx, client, ordersTopic, msgs)
	t.history.withdraw(true, replaced...)
	return err
}

// run makes live calls, each through any program that is deployed, until stop is closed.
func (t *traffic) run(ctx context.Context, stop <-chan struct{}, d *deployment, size int) error {
	n, ticks := max(1, size/messagesPerCall), time.Tick(tick)
	for {
		select {
		case <-stop:
			return nil
		case <-ticks:
		}
		for _, call := range []func(context.Context, *delay.Client, int) error{
			func(ctx context.Context, c *delay.Client, n int) error { return t.publishNew(ctx, c, 2*n, shortWait) }, t.cancel, t.replace,
		} {
			ctx, cancel := context.WithTimeout(ctx, waitTimeout)
			err := d.withClient(func(c *delay.Client) error { return call(ctx, c, n) })
			if cancel(); err != nil {
				return err
			}
		}
	}
}
