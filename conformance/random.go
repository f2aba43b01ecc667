package conformance

import (
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
)

var historyCases = []testCase{
	{"RandomRun", randomRun, noSlot | killsProcesses},
}

const (
	membersPerGroup    = 2
	defaultConcurrency = 16
	// poisonLease is short, since each death costs one, and yet outlasts a stall of the machine.
	poisonLease = 5 * time.Second
)

// run is a seeded mix of calls, changes of consumers and faults. The seed fixes what
// is done and in which order, but not how it interleaves with the broker.
//
// Its topic has three groups, of which any may be paused. The consumers of two come and go, and
// one of those has a rate. The third has a process that dies of poison messages.
// The topic is listed throughout, and purged once.
type run struct {
	*check
	random        *rand.Rand
	topic         *topic
	checkedGroups []*group
	members       []*member
	history       *history
	traffic       *traffic
	result        result

	// Each of these is zero if the backend or the harness cannot do that.
	canPause     bool
	purged       span
	limitedGroup *group
	rate         int // per ratePeriod
	supervisor   *supervisor
	poisons      []delay.ID
	// supervised is probed only in a soak. A usual run does not wait for the culprit to be found.
	supervised []*consumer
}

// member is a consumer with a client, or a process, of its own.
type member struct {
	*consumer
	client client
}

type namedFault struct {
	name    string
	trigger func()
}

func randomRun(c *check) {
	soaking := c.soakFaults > 0 || c.soakMessages > 0
	if soaking {
		c.await(c.timeline.soak)
	}
	c.Logf("ANYDELAY_CONFORMANCE_SEED=%d", c.seed)
	r := &run{
		check: c, random: rand.New(rand.NewPCG(c.seed, 0)), topic: c.newTopic(),
		history: &history{}, result: newResult(c.seed), canPause: hasOptional[driver.Pauser](c),
	}
	r.topic.group("a")
	b := r.topic.group("b")
	if hasOptional[driver.RateKeeper](c) {
		// It holds back the backlog that follows a pause or a fault, and takes twenty periods or more over a round of a soak.
		// At the least it is well above the idle traffic and the probes together, or they would pile up for ever.
		r.limitedGroup, r.rate = b, min(max(c.soakMessages/(c.soakFaults+1)/20, 90), 400)
	}
	for _, g := range c.groups {
		r.add(g, false)
		r.add(g, true)
	}
	if c.harness.URL != nil && hasOptional[driver.StartKeeper](c) {
		r.supervisor = c.newSupervisor(Config{Namespace: c.namespace, Lease: poisonLease}, 1, r.topic.group("c"))
		r.supervised = r.supervisor.start()
	}
	r.checkedGroups, c.groups = c.groups, nil // evaluate checks them against the history instead
	r.awaitMembers()
	if !soaking {
		r.supervised = nil
	}

	r.traffic = startTraffic(r)
	defer r.traffic.stop()
	// Evaluate even if a fault is not survived, since that is when the IDs matter most.
	defer r.evaluate()
	if soaking {
		r.runSoak()
	} else {
		r.runQuick()
	}
}

// runQuick has each kind of process killed once, and joins in the other cases' outages.
func (r *run) runQuick() {
	r.whilePaused(r.checkedGroups[1], func() {
		backlogged := time.Now().Add(ladderDelay + time.Second)
		time.Sleep(pauseMargin)
		r.purge()
		sleepUntil(backlogged)
		r.publish(dueNow("more than the rate lets start at once", 3*r.rate)...)
		r.publishPoison()
		time.Sleep(time.Second)
	})
	time.Sleep(6 * ratePeriod) // in which the rate holds, since no consumer joins or leaves
	r.replaceConsumer()
	for _, m := range r.shuffled(r.processFaults()) {
		r.injectAndRecover(m)
	}
	r.replaceConsumer()

	for _, o := range r.timeline.outages {
		if o.fault == nil {
			continue
		}
		r.traffic.setRate(0) // other cases need the broker to themselves before this outage
		r.injectAndRecover(namedFault{faultNames[o.name], func() {
			r.joinOutage(o, func() {
				r.traffic.setRate(idleRate)
				time.Sleep(300 * time.Millisecond)
			}, func() {})
		}})
	}
}

func (r *run) runSoak() {
	faults := slices.Concat(r.processFaults(), r.brokerFaults())
	count := r.soakFaults
	if len(faults) == 0 {
		count = 0
	}
	// The first round has no fault, so that no duplicate in it is excused.
	rounds := count + 1
	var upcoming []namedFault
	time.Sleep(declareTime)
	r.purge()
	for round := range rounds {
		quota := r.soakMessages * (round + 1) / rounds
		r.traffic.setQuota(quota)
		if round%5 == 1 || rounds == 1 {
			r.publishPoison()
		}
		if round > 0 {
			if len(upcoming) == 0 {
				upcoming = r.shuffled(faults)
			}
			if r.random.IntN(3) == 0 {
				r.replaceConsumer()
			}
			time.Sleep(time.Second + r.upTo(2*time.Second))
			fault := upcoming[0]
			if round%3 == 2 {
				fault.trigger = func() { r.whilePaused(r.checkedGroups[r.random.IntN(len(r.checkedGroups))], upcoming[0].trigger) }
			}
			r.injectAndRecover(fault)
			upcoming = upcoming[1:]
		}
		if !r.awaitProgress(func() int { return quota - int(r.traffic.published.Load()) }) {
			r.Fatalf("no Publish has succeeded for %v", waitTimeout)
		}
		r.awaitMembers()
	}
}

// whilePaused pauses a group for some work, and for long enough that the pause must show.
func (r *run) whilePaused(g *group, work func()) {
	if !r.canPause {
		work()
		return
	}
	g.pause()
	least := time.Now().Add(pauseMargin + time.Second)
	work()
	sleepUntil(least)
	g.resume()
}

func (r *run) isPoisoned(g *group) bool { return r.supervisor != nil && r.supervisor.groups[0] == g }

// publishPoison publishes a message that kills the supervised process, and is harmless in the other groups.
func (r *run) publishPoison() {
	if r.supervisor == nil {
		return
	}
	r.poisons = append(r.poisons, idsOf(r.publish(poisonMessages(1, 0)...)...)...)
}

// publish adds messages to the history, beside the traffic's.
func (r *run) publish(msgs ...delay.Message) []delay.Message {
	began := time.Now()
	r.topic.publish(msgs...)
	for _, m := range msgs {
		r.history.add(&idHistory{id: m.ID, headers: m.Headers, steps: []step{{span: span{began, time.Now()}, succeeded: true, body: m.Body}}})
	}
	return msgs
}

func (r *run) upTo(d time.Duration) time.Duration { return time.Duration(r.random.Int64N(int64(d))) }

func (r *run) shuffled(faults []namedFault) []namedFault {
	faults = slices.Clone(faults)
	r.random.Shuffle(len(faults), func(i, j int) { faults[i], faults[j] = faults[j], faults[i] })
	return faults
}

// injectAndRecover counts a fault as survived once every consumer gets new messages again.
func (r *run) injectAndRecover(m namedFault) {
	r.result.injected++
	m.trigger()
	r.awaitMembers()
	r.result.survived[m.name]++
}

func (r *run) awaitMembers() {
	consumers := slices.Clone(r.supervised)
	for _, m := range r.members {
		consumers = append(consumers, m.consumer)
	}
	r.awaitJoined(consumers...)
}

func (r *run) add(g *group, inChild bool) {
	defer r.incidents.beginChange(g)()
	config := Config{Namespace: r.namespace}
	var t task
	if g == r.limitedGroup {
		t.Rate = r.rate
	}
	if inChild && r.harness.URL != nil {
		child := g.startChild(config, t)
		r.members = append(r.members, &member{consumer: child.consumer})
		return
	}
	client := r.ownClient(config)
	r.members = append(r.members, &member{consumer: g.startOn(context.Background(), client, scripted, t.options()...), client: client})
}

// remove takes a random one of the members that match out of the list.
func (r *run) remove(match func(*member) bool) *member {
	for {
		if i := r.random.IntN(len(r.members)); match(r.members[i]) {
			m := r.members[i]
			r.members = slices.Delete(r.members, i, i+1)
			return m
		}
	}
}

// replaceConsumer stops a consumer cleanly, and has another of its kind join before or after.
func (r *run) replaceConsumer() {
	m := r.remove(func(*member) bool { return true })
	joinFirst := r.random.IntN(2) == 0
	if joinFirst {
		r.add(m.group, m.process != nil)
		time.Sleep(r.upTo(time.Second))
	}
	left := r.incidents.beginChange(m.group)
	m.stop()
	if m.client != nil {
		r.must("Close", m.client.Close())
	}
	left()
	if !joinFirst {
		time.Sleep(r.upTo(time.Second))
		r.add(m.group, m.process != nil)
	}
	r.awaitMembers()
}

func (r *run) processFaults() (faults []namedFault) {
	if r.harness.URL != nil {
		faults = append(faults, namedFault{"consumer killed", func() {
			m := r.remove(func(m *member) bool { return m.process != nil })
			r.kill(m.process)
			r.add(m.group, true)
		}}, namedFault{"publisher killed", func() {
			began := time.Now()
			p := r.topic.startPublisherChild(Config{Namespace: r.namespace})
			defer func() {
				r.kill(p.process)
				r.history.addPublisher(p, span{began, time.Now()})
			}()
			p.awaitAcknowledged(20 + r.random.IntN(100))
		}})
	}
	// Killing a consumer kills a relay too, so only a soak takes the time for a separate one.
	if r.harness.Relay != nil && r.soakFaults > 0 {
		faults = append(faults, namedFault{"relay killed", func() {
			relay := r.startRelay(r.namespace)
			time.Sleep(ladderDelay + r.upTo(ladderDelay))
			r.kill(relay)
		}})
	}
	return faults
}

func (r *run) brokerFaults() (faults []namedFault) {
	h := r.harness
	byName := map[string]Fault{"Kill": h.Kill, "Stop": h.Stop, "Cut": h.Cut, "Slow": h.Slow, "Silence": h.Silence}
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		if byName[name] == nil {
			continue
		}
		faults = append(faults, namedFault{faultNames[name], func() {
			undo, err := r.incidents.injectOutage(name, byName[name])
			r.must("cannot go on", err)
			time.Sleep(time.Second + r.upTo(ladderDelay))
			r.must("cannot go on", undo())
		}})
	}
	return faults
}
