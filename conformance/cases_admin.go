package conformance

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/limits"
)

var limitsCases = []testCase{
	{"Messages", messageLimits, short},
	{"Names", nameLimits, short},
	{"Namespaces", namespaceLimits, short},
}

var adminCases = []testCase{
	{"Stats", stats, 0},
	{"RedriveAndDiscard", redriveAndDiscard, short},
	{"ManyDeadLetters", manyDeadLetters, noSlot},
	{"NoSuchGroup", noSuchGroup, short},
	{"Ping", ping, short},
}

func messageLimits(c *check) {
	now := time.Now()
	with := func(key string, headers map[string]string) delay.Message {
		return delay.Message{ID: delay.At(now, nil).ID, Key: key, Headers: headers}
	}
	manyHeaders := map[string]string{}
	for i := range limits.Headers + 1 {
		manyHeaders[fmt.Sprint(i)] = ""
	}

	t := c.newTopic()
	g := t.group("g")
	g.join(succeed)
	for _, bad := range []struct {
		what, names string
		message     delay.Message
	}{
		{"a long body", "body", delay.At(now, make([]byte, limits.BodyBytes+1))},
		{"a long key", "key", with(strings.Repeat("k", limits.KeyBytes+1), nil)},
		{"many headers", "header", with("", manyHeaders)},
		{"long headers", "header", with("", map[string]string{"h": strings.Repeat("v", limits.HeaderBytes)})},
		{"an empty header name", "header", with("", map[string]string{"": "v"})},
		{"a header name that is not UTF-8", "header", with("", map[string]string{"\xff": "v"})},
		{"no ID", "id", delay.Message{}},
		{"the zero time", "due", delay.At(time.Time{}, nil)},
		{"a time before 1970", "due", delay.At(time.Unix(-1, 0), nil)},
		{"over ten years", "due", delay.After(limits.Delay+time.Hour, nil)},
		{"the largest duration", "due", delay.After(math.MaxInt64, nil)},
		{"the year 9999", "due", delay.At(time.Date(9999, 1, 1, 0, 0, 0, 0, time.UTC), nil)},
		{"a name and a split second", "second", delay.Named("n", now.Truncate(time.Second).Add(time.Millisecond), nil)},
		{"a timer with no name", "timer", delay.Timer("", now, nil)},
		{"a long timer name", "timer", delay.Timer(strings.Repeat("n", limits.TimerBytes+1), now, nil)},
		{"a timer name that is not UTF-8", "timer", delay.Timer("\xff", now, nil)},
	} {
		// None of the seven before it may arrive.
		err := t.client.Publish(c.ctx, t.name, append(dueNow("beside "+bad.what, 7), bad.message)...)
		switch {
		case !errors.Is(err, delay.ErrInvalid):
			c.Errorf("with %s, Publish returned %v, want ErrInvalid", bad.what, err)
		case !strings.Contains(err.Error(), "7") || !strings.Contains(strings.ToLower(err.Error()), bad.names):
			c.Errorf("with %s, Publish returned %q, which should name the index 7 and say %q", bad.what, err, bad.names)
		}
	}
	t.publish()
	g.expect(once, t.publish(dueNow("valid", 1)...)...)
}

func nameLimits(c *check) {
	t := c.newTopic()
	ctx, cancel := context.WithTimeout(c.ctx, 10*time.Second)
	defer cancel()
	refused := func(what string, err error) {
		if !errors.Is(err, delay.ErrInvalid) {
			c.Errorf("%s returned %v, want ErrInvalid", what, err)
		}
	}
	m := delay.After(0, nil)
	for _, name := range []string{"", strings.Repeat("n", limits.NameLength+1), "a b", "a/b", "a:b", "{a}", "a*", "é", "a\x00"} {
		refused(fmt.Sprintf("Publish to topic %q", name), t.client.Publish(ctx, name, m))
		refused(fmt.Sprintf("Cancel on topic %q", name), t.client.Cancel(ctx, name, m.ID))
		refused(fmt.Sprintf("Consume of topic %q", name), t.client.Consume(ctx, name, succeed))
		refused(fmt.Sprintf("Consume in group %q", name), t.client.Consume(ctx, t.name, succeed, delay.Group(name)))
		_, err := t.client.Stats(ctx, name)
		refused(fmt.Sprintf("Stats of topic %q", name), err)
		refused(fmt.Sprintf("CreateGroup of %q", name), t.client.CreateGroup(ctx, t.name, name))
		refused(fmt.Sprintf("Pause of group %q", name), t.client.Pause(ctx, t.name, name))
		refused(fmt.Sprintf("Resume of group %q", name), t.client.Resume(ctx, t.name, name))
		for call, err := range groupCalls(ctx, t.client, t.name, name) {
			refused(fmt.Sprintf("%s in group %q", call, name), err)
		}
	}
	refused("Consume with no attempts", t.client.Consume(ctx, t.name, succeed, delay.MaxAttempts(0)))
	refused("Consume with no crashes", t.client.Consume(ctx, t.name, succeed, delay.MaxCrashes(0)))
	refused("Consume at a rate of none", t.client.Consume(ctx, t.name, succeed, delay.Rate(0, time.Second)))
}

func namespaceLimits(c *check) {
	c.needs("URL", c.harness.URL != nil)
	ctx, cancel := c.call()
	defer cancel()
	for _, name := range []string{strings.Repeat("n", limits.NamespaceLength+1), "a:b", "a*", "a~b"} {
		client, err := delay.Open(ctx, c.harness.URL(Config{Namespace: name}), delay.WithLogger(c.log.logger()))
		if err == nil {
			c.must("Close", client.Close())
		}
		if !errors.Is(err, delay.ErrInvalid) {
			c.Errorf("Open of namespace %q returned %v, want ErrInvalid", name, err)
		}
	}
}

// groupCalls makes each call that needs an existing group, and returns the errors.
func groupCalls(ctx context.Context, client client, topic, group string) map[string]error {
	errs := map[string]error{"DeadLetters": nil}
	for _, err := range client.DeadLetters(ctx, topic, group) {
		errs["DeadLetters"] = err
	}
	id := delay.After(0, nil).ID
	_, errs["Redrive"] = client.Redrive(ctx, topic, group, id)
	_, errs["Discard"] = client.Discard(ctx, topic, group, id)
	errs["DeleteGroup"] = client.DeleteGroup(ctx, topic, group)
	return errs
}

func (g *group) checkAbsent() {
	g.c.Helper()
	ctx, cancel := g.c.call()
	defer cancel()
	for call, err := range groupCalls(ctx, g.topic.client, g.topic.name, g.name) {
		if !errors.Is(err, delay.ErrNoGroup) {
			g.c.Errorf("for the absent %v, %s returned %v, want ErrNoGroup", g, call, err)
		}
	}
}

func noSuchGroup(c *check) {
	t := c.newTopic()
	absent, present := t.group("absent"), t.group("present")
	absent.checkAbsent()
	present.expect(once, t.publish(dueNow("kept through it all", 5)...)...)
	absent.checkAbsent()
	present.start(succeed)
	present.await()
	absent.checkAbsent()
	t.awaitStats(func(s delay.Stats) error { return hasGroups(s, present.name) })
}

// ping has only a broker that is up. Recover/CallsReturnByTheirDeadline has one that is away.
func ping(c *check) {
	needsOptional[driver.Pinger](c)
	c.mustEventually("Ping", c.client(0).Ping) // which itself makes only one try
}

func hasGroups(s delay.Stats, sortedNames ...string) error {
	var names []string
	for _, g := range s.Groups {
		names = append(names, g.Name)
	}
	slices.Sort(names)
	if !slices.Equal(names, sortedNames) {
		return fmt.Errorf("want the groups %q", sortedNames)
	}
	return nil
}

func stats(c *check) {
	t := c.newTopic()
	// A group's count may include probes that were sent to another.
	expect := func(scheduled, kept int64, groups ...delay.GroupStats) {
		c.Helper()
		t.awaitStats(func(s delay.Stats) error {
			right := s.Kept == kept && len(s.Groups) == len(groups) &&
				(s.Scheduled == scheduled || s.Scheduled == -1 && (s.Ladder >= scheduled || s.Ladder == -1))
			for _, want := range groups {
				right = right && slices.ContainsFunc(s.Groups, func(g delay.GroupStats) bool {
					return g.Name == want.Name && g.Dead == want.Dead && want.Due <= g.Due && g.Due <= want.Due+t.probes
				})
			}
			if !right {
				return fmt.Errorf("want %d scheduled, %d kept and the groups %+v", scheduled, kept, groups)
			}
			return nil
		})
	}
	expect(0, 0)
	t.publish(series("far ahead", 7, time.Now().Add(time.Hour), time.Hour)...)
	kept := t.publish(dueNow("kept", 5)...)
	expect(7, 5)

	g := t.group("g")
	g.expect(once, kept...)
	con := g.start(g.deadLetterOnce)
	g.await()
	con.stop()
	expect(7, 0, delay.GroupStats{Name: "g", Dead: 5})

	t.publish(dueNow("backlog", 30)...)
	g.discard(kept[0].ID)
	expect(7, 0, delay.GroupStats{Name: "g", Due: 30, Dead: 4})
}

func redriveAndDiscard(c *check) {
	t := c.newTopic()
	g := t.group("g")
	con := g.join(g.deadLetterOnce)
	msgs := t.publish(dueNow("dead", 6)...)
	g.expect(once, msgs...)
	g.awaitDead(msgs...)

	ids, unknown := idsOf(msgs...), delay.After(0, nil).ID
	counts := func(what string, got, want int) {
		c.Helper()
		if got != want {
			c.Errorf("%s returned %d, want %d", what, got, want)
		}
	}
	counts("Redrive of no IDs", g.redrive(), 0)
	counts("Discard of no IDs", g.discard(), 0)
	counts("Redrive of two, a repeat and an unknown ID", g.redrive(ids[0], ids[1], ids[0], unknown), 2)
	counts("Discard of two, a repeat and an unknown ID", g.discard(ids[2], ids[3], ids[2], unknown), 2)
	g.expect(attempts(1, 1), msgs[:2]...)
	g.await()
	g.awaitDead(msgs[4:]...)
	counts("Redrive of what is gone", g.redrive(ids[:4]...), 0)
	counts("Discard of what is gone", g.discard(ids[:4]...), 0)

	con.stop()
	counts("Redrive to a stopped group", g.redrive(ids[4]), 1)
	g.expect(attempts(1, 1), msgs[4])
	g.awaitDead(msgs[5])
	g.start(succeed)
}

func manyDeadLetters(c *check) {
	t := c.newTopic()
	g := t.group("g")
	g.join(g.deadLetterOnce)
	msgs := dueNow("dead", c.size(1_050, 10_000)) // more than a batch
	c.runBulk(func() {
		for part := range slices.Chunk(msgs, 350) {
			g.expect(once, t.publish(part...)...)
			g.await()
		}
		g.awaitDead(msgs...)
	})

	// A loop may call the client, and may end early.
	ctx, cancel := c.call()
	defer cancel()
	for letter, err := range t.client.DeadLetters(ctx, t.name, g.name) {
		c.must("DeadLetters", err)
		if n := g.discard(letter.ID); n != 1 {
			c.Errorf("inside a DeadLetters loop, Discard returned %d, want 1", n)
		}
		msgs = slices.DeleteFunc(msgs, func(m delay.Message) bool { return m.ID == letter.ID })
		break
	}
	c.runBulk(func() {
		if n := g.redrive(idsOf(msgs...)...); n != len(msgs) {
			c.Errorf("Redrive returned %d, want %d", n, len(msgs))
		}
		g.expect(attempts(1, 1), msgs...)
		g.await()
	})
	g.awaitDead()
}
