package conformance

import (
	"cmp"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/anydelay/anydelay/delay"
)

// supervisor runs child processes that die of poison messages, and restarts each as it dies.
//
// Such consumers must never run in the suite's own process, nor share a group with one that
// does: the search for a culprit holds up every handler of a process, and so all other cases.
type supervisor struct {
	c      *check
	config Config
	task   task
	groups []*group

	deaths atomic.Int64
	mu     sync.Mutex
	blamed map[delay.ID]int // how often each message set about killing a process
}

// newSupervisor is for groups of one name, each on a topic of its own.
func (c *check) newSupervisor(config Config, maxCrashes int, groups ...*group) *supervisor {
	t := task{Group: groups[0].name, DiesOfPoison: true, MaxCrashes: maxCrashes}
	for _, g := range groups {
		t.Topics = append(t.Topics, g.topic.name)
	}
	return &supervisor{c: c, config: config, task: t, groups: groups, blamed: map[delay.ID]int{}}
}

// start adds a process. It returns a consumer for each group, which stands for that process and its successors.
func (s *supervisor) start() []*consumer {
	stopped := make(chan struct{})
	cancel := sync.OnceFunc(func() { close(stopped) })
	done := make(chan struct{})
	var consumers []*consumer
	for _, g := range s.groups {
		consumers = append(consumers, &consumer{group: g, cancel: cancel, done: done})
	}
	s.c.consumers = append(s.c.consumers, consumers...)
	go func() {
		defer close(done)
		for !isClosed(stopped) && consumers[0].err == nil {
			consumers[0].err = s.runOnce(stopped, consumers)
		}
	}()
	return consumers
}

// runOnce runs one process, until it dies or is stopped.
func (s *supervisor) runOnce(stopped <-chan struct{}, consumers []*consumer) error {
	var crashed atomic.Bool
	p, err := s.c.launcher.child(s.config, s.task, func(e event) {
		if e.Handled != nil {
			consumers[max(0, slices.Index(s.task.Topics, e.Handled.Topic))].recordCall(*e.Handled)
		} else if e.Crashing != nil {
			crashed.Store(true)
			s.mu.Lock()
			defer s.mu.Unlock()
			s.blamed[*e.Crashing]++
		}
	})
	if err != nil {
		return err
	}
	select {
	case <-p.done:
	case <-stopped:
		p.finish()
		defer time.AfterFunc(waitTimeout/2, p.terminate).Stop()
		<-p.done
	}
	switch {
	case crashed.Load():
		s.recordDeath()
		return nil
	case isClosed(stopped):
		return p.err
	}
	return cmp.Or(p.err, errors.New("a child process ended unasked"))
}

func (s *supervisor) recordDeath() {
	s.deaths.Add(1)
	for _, g := range s.groups {
		s.c.incidents.begin(incident{
			name: "consumer poisoned", group: g,
			stopsRelaying: s.c.harness.Relay != nil && !s.config.NoRelay, namespace: s.config.Namespace,
		})()
	}
}

func (s *supervisor) maxCrashes() int {
	const byDefault = 3
	return cmp.Or(s.task.MaxCrashes, byDefault)
}

// deathsLeft returns how many more deaths the promise allows so many poison messages. It can be negative.
func (s *supervisor) deathsLeft(poisons int) int {
	return poisons*(s.maxCrashes()+searchDeaths) - int(s.deaths.Load())
}

// awaitContained waits for poison messages to be among a group's dead letters, or to have caused too many
// deaths. It adds what breaks the Poison promise to the findings.
func (s *supervisor) awaitContained(f *findings, g *group, poisons []delay.ID) {
	s.c.Helper()
	letters := map[delay.ID]delay.DeadLetter{}
	isLoose := func(id delay.ID) bool { return letters[id].ID != id }
	s.c.awaitProgress(func() int {
		for _, letter := range g.deadLetters() {
			letters[letter.ID] = letter
		}
		if !slices.ContainsFunc(poisons, isLoose) {
			return 0
		}
		time.Sleep(time.Second)
		return s.deathsLeft(len(poisons)) + 1
	})

	s.mu.Lock()
	defer s.mu.Unlock()
	for _, id := range poisons {
		switch letter := letters[id]; {
		case s.deathsLeft(len(poisons)) < 0:
			f.add(uncontained, id, "%d poison messages caused %d deaths, with MaxCrashes %d", len(poisons), s.deaths.Load(), s.maxCrashes())
		case isLoose(id):
			f.add(lost, id, "killed %d processes, and is not among the dead letters", s.blamed[id])
		case s.blamed[id] < s.maxCrashes():
			f.add(miscounted, id, "is a dead letter after it killed %d processes, with MaxCrashes %d", s.blamed[id], s.maxCrashes())
		case !strings.Contains(letter.Error, "crash"):
			f.add(altered, id, "is a dead letter whose error does not say \"crash\": %q", letter.Error)
		}
	}
}
