package conformance

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/cron"
	"github.com/anydelay/anydelay/delay/driver"
)

const (
	day = 24 * time.Hour
	// shortRetry is longer than a schedule's period, so that the time of a retry is no clue to its occurrence.
	shortRetry = 2 * time.Second
)

// everyState is two topics with messages in every state, on which no consumer runs. One has two groups, and the other none.
type everyState struct {
	c                  *check
	grouped, ungrouped *topic
	stopped, paused    *group
	began              time.Time

	// outcomes is what handlers return for a message, call by call. It does not change once they run.
	outcomes map[place][]outcome
	stopping chan struct{} // closed once the first consumers take no more messages

	waiting map[*topic][]delay.Pending
	due     map[*topic][]delay.Message
	// overdue are the paused group's retries whose time has come.
	overdue []delay.Message
	dead    map[*group][]delay.DeadLetter
	// withdrawn were cancelled or replaced. A broker may still count as many as withdrawnDue, on each topic.
	withdrawn    []delay.Message
	withdrawnDue int
	// repeats is set once a call has failed, after which messages may come again.
	repeats bool
}

// outcome is a retry after a wait if it has an error, a dead letter if that is permanent, and otherwise a snooze.
type outcome struct {
	wait      time.Duration
	err       error
	permanent bool
}

func failure(text string) error { return fmt.Errorf("%w: %s", errRefusedByHandler, text) }

func needsEveryState(c *check) {
	c.Helper()
	needsOptional[driver.Lister](c)
	needsOptional[driver.TimerKeeper](c)
	needsOptional[driver.GroupCreator](c)
	needsOptional[driver.Pauser](c)
}

// stageEveryState sends no probes, so the counts are exact.
func stageEveryState(c *check) *everyState {
	c.Helper()
	needsEveryState(c)
	s := &everyState{
		c: c, grouped: c.newTopic(), ungrouped: c.newTopic(), began: time.Now(), outcomes: map[place][]outcome{}, stopping: make(chan struct{}),
		waiting: map[*topic][]delay.Pending{}, due: map[*topic][]delay.Message{}, dead: map[*group][]delay.DeadLetter{},
	}
	s.stopped, s.paused = s.grouped.group("stopped"), s.grouped.group("paused")
	s.stopped.createEmpty()
	s.paused.createEmpty()
	created := time.Now()
	s.stageWaiting()
	sleepUntil(created.Add(groupMargin))
	retried := s.stageAttempted()
	s.paused.pause()
	s.stageDue(s.grouped)
	s.stageDue(s.ungrouped)
	sleepUntil(retried.Add(shortRetry + pollInterval))
	return s
}

func (s *everyState) topics() []*topic { return []*topic{s.grouped, s.ungrouped} }
func (s *everyState) groups() []*group { return []*group{s.stopped, s.paused} }

func (s *everyState) addWaiting(t *topic, msgs ...delay.Message) {
	s.c.Helper()
	s.waiting[t] = append(s.waiting[t], notYetDue(t.publish(msgs...)...)...)
}

func (s *everyState) stageWaiting() {
	t, now := s.grouped, time.Now().Truncate(time.Second)
	var plain []delay.Message
	for i, wait := range []time.Duration{25 * time.Minute, time.Hour, time.Hour, 26 * time.Hour, 40 * day, 9 * 365 * day} {
		m := delay.At(now.Add(wait), fmt.Appendf(nil, "due in %v", wait))
		m.Key, m.Headers = fmt.Sprint("customer ", i%2), map[string]string{"index": fmt.Sprint(i)}
		plain = append(plain, m)
	}
	named := func(name, body string) delay.Message { return delay.Named(name, now.Add(90*time.Minute), []byte(body)) }
	timer := func(name string, wait time.Duration) delay.Message {
		return delay.Timer(name, now.Add(wait), fmt.Appendf(nil, "%s, in %v", name, wait))
	}

	t.publish(named("replaced", "the first body"))
	t.cancel(t.publish(named("brought back", "before its cancel"))...)
	cancelled := t.publish(delay.After(20*time.Minute, []byte("cancelled")), named("cancelled", "cancelled, named"), timer("cancelled by ID", 3*day))
	byName := t.publish(timer("cancelled by name", 21*time.Minute), timer("cancelled far ahead", 30*time.Hour))
	replaced := t.publish(timer("put off", 22*time.Minute), timer("brought forward", 30*day))
	t.cancel(cancelled...)
	t.cancelTimers(namesOf(byName...)...)
	s.withdrawn = slices.Concat(cancelled, byName, replaced)

	s.addWaiting(t, append(plain,
		named("named", "named"), named("replaced", "the second body"), named("brought back", "after its cancel"),
		timer("near", 45*time.Minute), timer("far", 400*day), timer("put off", 27*time.Hour), timer("brought forward", 50*time.Minute))...)
	s.addWaiting(s.ungrouped, delay.After(time.Hour, []byte("waits without a group")), timer("far", 2*day))
}

// stageAttempted leaves retries, snoozes and dead letters, and returns a time at which all were stored.
func (s *everyState) stageAttempted() time.Time {
	t, now := s.grouped, time.Now()
	var msgs []delay.Message
	plan := func(m delay.Message, inStopped, inPaused []outcome) delay.Message {
		s.outcomes[place{m.ID, s.stopped.name}], s.outcomes[place{m.ID, s.paused.name}] = inStopped, inPaused
		msgs = append(msgs, m)
		return m
	}
	plain := func(body string) delay.Message {
		return delay.Message{ID: delay.At(now, nil).ID, Key: "customer 0", Body: []byte(body)}
	}
	timer := func(name string) delay.Message { return delay.Timer(name, now, []byte(name)) }
	retry := func(wait time.Duration, text string) outcome { return outcome{wait: wait, err: failure(text)} }
	bury := func(text string) outcome { return outcome{err: failure(text), permanent: true} }

	plan(plain("retried by both"), []outcome{retry(2*time.Hour, "in one group")}, []outcome{retry(15*time.Minute, "in the other")})
	plan(plain("failed twice"), []outcome{retry(0, "at first"), retry(3*time.Hour, "again")}, nil)
	plan(plain("snoozed"), []outcome{{wait: 4 * time.Hour}}, nil)
	plan(delay.Named("retried", now.Truncate(time.Second), []byte("retried, named")), nil, []outcome{retry(5*time.Hour, "in the other")})
	plan(timer("snoozed far ahead, and retried"), []outcome{{wait: 30 * time.Hour}}, []outcome{retry(6*time.Hour, "in the other")})
	plan(plain("dead in both"), []outcome{retry(0, "at first"), bury("at last")}, []outcome{bury("at once")})
	deadTimer := plan(timer("dead, and then replaced"), []outcome{bury("as a timer")}, nil)
	s.overdue = []delay.Message{
		plan(plain("an overdue retry"), nil, []outcome{retry(shortRetry, "before the pause")}),
		plan(s.c.everySecond("schedule"), []outcome{{wait: 7 * time.Hour}}, []outcome{retry(shortRetry, "before the pause"), {wait: 8 * time.Hour}}),
	}
	cancelled := plan(plain("retried or dead, and then cancelled"), []outcome{retry(10*time.Minute, "in vain")}, []outcome{bury("in vain")})
	replaced := plan(timer("snoozed, and then replaced"), []outcome{{wait: 11 * time.Minute}}, []outcome{{wait: 2 * day}})

	consumers := []*consumer{s.stopped.start(s.handler(s.stopped)), s.paused.start(s.handler(s.paused))}
	t.publish(msgs...)
	for _, g := range s.groups() {
		for _, m := range msgs {
			g.expect(attempts(s.firstAttempts(g, m)...), m)
		}
		g.await()
	}
	for _, con := range consumers {
		con.cancel()
	}
	close(s.stopping)
	for _, con := range consumers {
		con.stop()
	}
	stored := span{now, time.Now()}

	t.cancel(cancelled)
	s.addWaiting(t, delay.Timer(replaced.Timer, now.Add(9*time.Hour), []byte("after a snooze")),
		delay.Timer(deadTimer.Timer, now.Add(10*time.Hour), []byte("after a dead letter")))
	s.withdrawn = append(s.withdrawn, cancelled, replaced)
	s.noteOutcomes(stored, msgs[:len(msgs)-2])
	return stored.to
}

// firstAttempts returns those that a group makes until a message is done, dead, or has to wait.
func (s *everyState) firstAttempts(g *group, m delay.Message) []int {
	made := []int{1}
	for _, o := range s.outcomes[place{m.ID, g.name}] {
		if o.wait > 0 || o.permanent {
			break
		}
		made = append(made, len(made)+1)
	}
	return made
}

// noteOutcomes works out what the groups hold of the messages. The exact times are the broker's, once they are plausible.
func (s *everyState) noteOutcomes(stored span, msgs []delay.Message) {
	listed := s.grouped.list(delay.Filter{})
	for _, g := range s.groups() {
		letters := g.deadLetters()
		for _, m := range msgs {
			outcomes, calls := s.outcomes[place{m.ID, g.name}], len(s.firstAttempts(g, m))
			if len(outcomes) == 0 {
				continue
			}
			last := outcomes[calls-1]
			want := delay.Pending{Message: m, Group: g.name, At: stored.from.Add(last.wait)}
			if last.err != nil {
				want.Attempts, want.Error = calls, last.err.Error()
			}
			adopt := func(at time.Time) {
				if !at.Before(want.At.Truncate(time.Millisecond)) && at.Before(stored.to.Add(last.wait+pollInterval)) {
					want.At = at
				}
			}
			if last.permanent {
				if i := slices.IndexFunc(letters, func(l delay.DeadLetter) bool { return l.ID == m.ID }); i >= 0 {
					adopt(letters[i].FailedAt)
				}
				s.dead[g] = append(s.dead[g], delay.DeadLetter{Message: m, Attempts: want.Attempts, Error: want.Error, FailedAt: want.At})
			} else if last.wait != shortRetry {
				if i := slices.IndexFunc(listed, func(p delay.Pending) bool { return placeOf(p) == placeOf(want) }); i >= 0 {
					adopt(listed[i].At)
				}
				s.waiting[s.grouped] = append(s.waiting[s.grouped], want)
			}
		}
	}
}

func (s *everyState) stageDue(t *topic) {
	now := time.Now()
	withdrawn := t.publish(delay.At(now, []byte("due, and cancelled")), delay.Timer("overdue", now, []byte("due, and replaced")))
	t.cancel(withdrawn[0])
	s.due[t] = t.publish(append(dueNow("due", 10),
		delay.Named("due", now.Truncate(time.Second), []byte("due, named")), delay.Timer("overdue", now, []byte("a due timer")))...)
	s.withdrawn, s.withdrawnDue = append(s.withdrawn, withdrawn...), len(withdrawn)
}

func (s *everyState) handler(g *group) delay.Handler {
	planned := func(_ context.Context, d delay.Delivery) error {
		outcomes, earlier := s.outcomes[place{d.ID, g.name}], len(g.callsOf(d.ID))-1
		if earlier >= len(outcomes) {
			return nil
		}
		o := outcomes[earlier]
		if o.wait == shortRetry { // or this consumer might make the next attempt
			select {
			case <-s.stopping:
			case <-s.c.ctx.Done():
			}
		}
		switch {
		case o.permanent:
			return delay.Permanent(o.err)
		case o.err != nil:
			return delay.RetryAfter(o.wait, o.err)
		}
		return delay.Snooze(o.wait)
	}
	repeat := cron.Repeat(func(ctx context.Context, d delay.Delivery, occurrence time.Time) error {
		if !occurrence.Equal(d.ID.Due()) {
			s.c.Errorf("%s: in %v, attempt %d of a schedule is for the occurrence of %s, want %s", altered, g, d.Attempt, clock(occurrence), clock(d.ID.Due()))
			return delay.Snooze(time.Hour)
		}
		return planned(ctx, d)
	})
	return func(ctx context.Context, d delay.Delivery) error {
		if d.Timer == "schedule" {
			return repeat(ctx, d)
		}
		return planned(ctx, d)
	}
}

// check ends the case unless a client sees all that was staged.
func (s *everyState) check(when string, client client) {
	s.c.Helper()
	for _, t := range s.topics() {
		t.via(client).checkListed(when, delay.Filter{}, s.waiting[t]...)
		t.via(client).awaitReport(when, func(r delay.Report) error { return s.reportProblem(t, r) })
	}
	for _, g := range s.groups() {
		var msgs []delay.Message
		for _, want := range s.dead[g] {
			msgs = append(msgs, want.Message)
		}
		letters := g.via(client).awaitDead(msgs...)
		for _, want := range s.dead[g] {
			s.c.checkDeadLetter(letters[want.ID], want.Attempts, want.Error)
			if got := letters[want.ID].FailedAt; !got.Equal(want.FailedAt) {
				s.c.Errorf("%s: %s, dead letter %v failed at %s, want %s", altered, when, want.ID, clock(got), clock(want.FailedAt))
			}
		}
	}
}

// checkGone ends the case if a client still sees a waiting message or a dead letter.
func (s *everyState) checkGone(when string, client client) {
	s.c.Helper()
	for _, t := range s.topics() {
		t.via(client).checkListed(when, delay.Filter{})
	}
	for _, g := range s.groups() {
		g.via(client).awaitDead()
	}
}

func (s *everyState) reportProblem(t *topic, r delay.Report) error {
	byGroup := map[string][]delay.Pending{}
	for _, p := range soonestFirst(s.waiting[t]) {
		byGroup[p.Group] = append(byGroup[p.Group], p)
	}
	waiting, due := byGroup[""], len(s.due[t])
	switch {
	case !isCount(r.Waiting, len(waiting), len(waiting)) || !r.NextDue.Equal(waiting[0].At):
		return fmt.Errorf("want %d waiting, the first at %v", len(waiting), waiting[0].At)
	case t == s.ungrouped && (len(r.Groups) > 0 || !isCount(r.Kept, due, due+s.withdrawnDue) && !s.repeats):
		return fmt.Errorf("want %d kept, and no group", due)
	case t == s.ungrouped:
		return nil
	case !isCount(r.Kept, 0, 0):
		return fmt.Errorf("want none kept, and the groups %v and %v", s.paused, s.stopped)
	}
	if err := s.groupsProblem(r); err != nil {
		return err
	}
	for i, want := range []struct {
		*group
		due       int
		lastError string
	}{{s.paused, due + len(s.overdue), "in the other"}, {s.stopped, due, "again"}} {
		got, retrying, dead := r.Groups[i], len(byGroup[want.name]), len(s.dead[want.group])
		switch {
		case !isCount(got.Due, want.due, want.due+s.withdrawnDue) && !s.repeats:
			return fmt.Errorf("want %d due in %v", want.due, want.group)
		case got.Late != -1 && (got.Late <= 0 || got.Late > time.Since(s.began)):
			return fmt.Errorf("want %v to be late, by under %v", want.group, time.Since(s.began))
		case got.Retrying != int64(retrying) || !isError(got.LastError, want.lastError):
			return fmt.Errorf("want %d retrying in %v, and the error %q", retrying, want.group, want.lastError)
		case !isCount(got.Dead, dead, dead+1): // one was cancelled
			return fmt.Errorf("want %d dead in %v", dead, want.group)
		}
	}
	return nil
}

func (s *everyState) groupsProblem(r delay.Report) error {
	got := map[string]bool{}
	for _, g := range r.Groups {
		got[g.Name] = g.Paused
	}
	if want := map[string]bool{s.stopped.name: false, s.paused.name: true}; !maps.Equal(got, want) {
		return fmt.Errorf("want the groups and pauses %v", want)
	}
	return nil
}

// consume checks that what is due comes, the paused group's only after Resume, and that dead letters can be redriven.
func (s *everyState) consume() {
	s.c.Helper()
	expect := func(g *group, m delay.Message, next int) {
		g.expect(attempts(append(slices.Clone(g.wanted[m.ID].attempts), next)...).orMoreIf(s.repeats), m)
	}
	first := s.ungrouped.group("first")
	sleepUntil(s.paused.pauses[0].from.Add(pauseMargin))
	for _, g := range []*group{s.paused, s.stopped, first} {
		g.start(s.handler(g))
		for _, m := range s.due[g.topic] {
			expect(g, m, 1)
		}
	}
	for _, m := range s.overdue {
		expect(s.paused, m, 2)
	}
	for _, letter := range s.dead[s.stopped] {
		if n := s.stopped.redrive(letter.ID); n != 1 {
			s.c.Errorf("%s: Redrive of %.40q returned %d, want 1", lost, letter.Body, n)
		}
		expect(s.stopped, letter.Message, 1)
	}
	s.stopped.await()
	first.await()
	s.paused.resume()
	s.paused.await()
}

// cancelAll checks that ordinary calls reach all that waits, timers by their name.
func (s *everyState) cancelAll(when string) {
	s.c.Helper()
	for _, t := range s.topics() {
		var msgs []delay.Message
		for _, p := range s.waiting[t] {
			if p.Timer != "" {
				p.ID = delay.TimerID(p.Timer)
			}
			msgs = append(msgs, p.Message)
		}
		t.cancel(msgs...)
		t.checkListed(when+" and a cancel", delay.Filter{})
	}
}
