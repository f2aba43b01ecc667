package group

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
)

// processGrace is how long the next poll waits for a member to process its records, so as to include its cursors again.
const processGrace = 20 * time.Millisecond

// poller runs one long poll on each broker, for the cursors of some members that have been read to their end.
//
// A cursor that it is given is busy, and goes from poll to poll while they bring nothing. Records and errors are
// handled on a goroutine of its member, which gives the cursor back or keeps it. A poll that has all of the
// members' cursors on its broker waits for IdleTime, and is interrupted if a new one must join.
// mu is never held together with a member's.
type poller struct {
	cluster *wire.Cluster
	polling Polling
	ctx     context.Context
	stop    context.CancelFunc
	running sync.WaitGroup

	mu      sync.Mutex // guards the rest
	members []*Member
	polls   map[string]*brokerPoll // by leader, for as long as it has cursors
}

type brokerPoll struct {
	waiting   []*Cursor // for the next poll
	interrupt func()    // set during a poll that waits for IdleTime
}

func newPoller(cluster *wire.Cluster, polling Polling) *poller {
	p := &poller{cluster: cluster, polling: polling, polls: map[string]*brokerPoll{}}
	p.ctx, p.stop = context.WithCancel(context.Background())
	return p
}

func (p *poller) close() {
	p.stop()
	p.running.Wait()
}

func (p *poller) addMember(m *Member) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.members = append(p.members, m)
}

func (p *poller) removeMember(m *Member) (left int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.members = slices.DeleteFunc(p.members, func(other *Member) bool { return other == m })
	return len(p.members)
}

func (p *poller) allMembers() []*Member {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.members)
}

// add has the next poll of a broker include some busy cursors.
func (p *poller) add(leader string, cursors []*Cursor) {
	if len(cursors) == 0 {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	poll := p.polls[leader]
	if poll == nil {
		poll = &brokerPoll{}
		p.polls[leader] = poll
		p.running.Go(func() {
			for more := true; more && p.ctx.Err() == nil; {
				more = p.pollOnce(leader, poll)
			}
		})
	}
	poll.waiting = append(poll.waiting, cursors...)
	if poll.interrupt != nil {
		poll.interrupt()
	}
}

// pollOnce returns false, and retires the broker's poll, if no cursor is waiting.
func (p *poller) pollOnce(leader string, poll *brokerPoll) bool {
	p.mu.Lock()
	cursors := poll.waiting
	if poll.waiting = nil; len(cursors) == 0 {
		delete(p.polls, leader)
		p.mu.Unlock()
		return false
	}
	p.mu.Unlock()
	sent := time.Now()
	if cursors = slices.DeleteFunc(cursors, func(c *Cursor) bool { return !c.staysInPoll(sent) }); len(cursors) == 0 {
		return true
	}
	reads := make([]*wire.Read, len(cursors))
	for i, c := range cursors {
		reads[i] = c.nextRead()
	}

	ctx, interrupt := context.WithCancel(p.ctx)
	defer interrupt()
	wait, complete := p.polling.Wait, p.polling.IdleTime > 0 && len(cursors) >= p.cursorsOn(leader)
	p.mu.Lock()
	if complete && len(poll.waiting) == 0 {
		wait.Time, poll.interrupt = p.polling.IdleTime, interrupt
	}
	p.mu.Unlock()
	p.cluster.Fetch(ctx, leader, reads, wait)
	p.mu.Lock()
	poll.interrupt = nil
	p.mu.Unlock()

	fetched := time.Now()
	quiet, eventful := make([]*Cursor, 0, len(cursors)), map[*Member][]fetchResult{}
	for i, c := range cursors {
		switch read := reads[i]; {
		case read.Err != nil && ctx.Err() != nil:
			// With no answer, nothing is known of the broker since the last one.
			quiet = append(quiet, c)
		case read.Err == nil && read.Next == read.From && read.End <= read.From:
			c.fetched, quiet = fetched, append(quiet, c)
		default:
			eventful[c.member] = append(eventful[c.member], fetchResult{c, read})
		}
	}
	p.mu.Lock()
	poll.waiting = append(quiet, poll.waiting...)
	p.mu.Unlock()
	p.process(leader, eventful, fetched)
	return true
}

// cursorsOn counts the members' cursors that a broker leads, or may lead.
func (p *poller) cursorsOn(leader string) (count int) {
	for _, m := range p.allMembers() {
		m.mu.Lock()
		for _, c := range m.cursors {
			if c.Owned() && !m.paused && cmp.Or(c.leader, leader) == leader {
				count++
			}
		}
		m.mu.Unlock()
	}
	return count
}

// process hands results to their members. It waits for a slow one only if the poller has no other.
func (p *poller) process(leader string, results map[*Member][]fetchResult, fetched time.Time) {
	done, pending := make(chan struct{}, len(results)), 0
	for m, own := range results {
		if m.spawn(func(ctx context.Context) {
			m.finishFetch(ctx, leader, own, fetched)
			done <- struct{}{}
		}) {
			pending++
		}
	}
	if pending == 0 {
		return
	}
	grace := time.NewTicker(processGrace)
	defer grace.Stop()
	for pending > 0 {
		select {
		case <-done:
			pending--
		case <-grace.C:
			if len(p.allMembers()) > 1 {
				return
			}
		}
	}
}

// staysInPoll gives a cursor back to its member if it is paused, given up, or has to be verified again.
func (c *Cursor) staysInPoll(now time.Time) bool {
	m := c.member
	m.mu.Lock()
	defer m.mu.Unlock()
	if c.busy = !c.paused && !m.paused && c.Owned() && now.Sub(c.fetched) <= maxFetchGap; !c.busy {
		m.wakeFetcher.Raise()
		return false
	}
	c.tailing = true
	return true
}
