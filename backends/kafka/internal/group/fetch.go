package group

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
	"github.com/anydelay/anydelay/delay/driver"
)

// refusalPause is for a failure that lasts until an operator acts.
const refusalPause = 5 * time.Second

// fetchResult is a cursor's part of a fetch.
type fetchResult struct {
	cursor *Cursor
	read   *wire.Read
}

func (m *Member) fetchLoop(ctx context.Context) {
	for {
		var again <-chan time.Time
		if backingOff := m.dispatch(ctx); backingOff {
			again = time.After(retryPause)
		}
		select {
		case <-m.wakeFetcher:
		case <-again:
		case <-ctx.Done():
			return
		}
	}
}

// fetchable returns the cursors that are ready for a fetch, and whether any is backing off after a failure.
func (m *Member) fetchable() (cursors []*Cursor, backingOff bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	now := time.Now()
	for _, c := range m.cursors {
		switch {
		case c.busy || c.paused || m.paused || c.awaitsCommit || !c.Owned():
		case now.Before(c.notBefore):
			backingOff = true
		default:
			cursors = append(cursors, c)
		}
	}
	return cursors, backingOff
}

// dispatch gives the poller the cursors that are at their end. It fetches the others itself, one fetch
// at a time from each broker, so that a partition which is behind never waits for the long poll of idle ones.
func (m *Member) dispatch(ctx context.Context) (backingOff bool) {
	cursors, backingOff := m.fetchable()
	if len(cursors) == 0 {
		return backingOff
	}
	names := make([]string, len(cursors))
	for i, c := range cursors {
		names[i] = c.Topic
	}
	topics, err := m.cluster.Topics(ctx, names...)
	if err != nil {
		m.report(ctx, err)
		return true
	}

	atEnd, behind := map[string][]*Cursor{}, map[string][]*Cursor{}
	now := time.Now()
	var failure error
	m.mu.Lock()
	for _, c := range cursors {
		leader, epoch, err := topics[c.Topic].Leader(c.Number)
		if err != nil {
			failure = err
			c.backOff(err)
			continue
		}
		if epoch != c.epoch || now.Sub(c.fetched) > maxFetchGap {
			c.epoch, c.verified = epoch, false
		}
		switch c.leader = leader; {
		case c.atEnd && c.verified:
			c.busy, atEnd[leader] = true, append(atEnd[leader], c)
		case !m.catchingUp[leader]:
			c.busy, c.tailing, behind[leader] = true, false, append(behind[leader], c)
		}
	}
	for leader, cursors := range behind {
		m.catchingUp[leader] = true
		m.running.Go(func() { m.catchUp(ctx, leader, cursors) })
	}
	m.mu.Unlock()
	for leader, cursors := range atEnd {
		m.poller.add(leader, cursors)
	}
	if failure != nil {
		m.report(ctx, failure)
	}
	return backingOff || failure != nil
}

// backOff keeps a cursor from being fetched for a while. It needs member.mu.
func (c *Cursor) backOff(cause error) {
	pause := retryPause
	if errors.Is(cause, driver.ErrRefused) {
		pause = refusalPause
	}
	c.notBefore, c.atEnd, c.verified = time.Now().Add(pause), false, false
	c.topicUnknown = c.topicUnknown || errors.Is(cause, wire.ErrNoTopic) || errors.Is(cause, kafka.UnknownTopicOrPartition)
}

// nextRead needs the cursor to be busy.
func (c *Cursor) nextRead() *wire.Read {
	read := &wire.Read{Partition: c.Partition, LeaderEpoch: c.epoch, From: c.next}
	if !c.verified {
		if last, ok := c.progress.snapshot().history.last(); ok {
			read.From = last.Offset
		}
	}
	return read
}

func (m *Member) catchUp(ctx context.Context, leader string, cursors []*Cursor) {
	reads, results := make([]*wire.Read, len(cursors)), make([]fetchResult, len(cursors))
	for i, c := range cursors {
		reads[i] = c.nextRead()
		results[i] = fetchResult{c, reads[i]}
	}
	m.cluster.Fetch(ctx, leader, reads, wire.Wait{})
	m.finishFetch(ctx, leader, results, time.Now())

	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.catchingUp, leader)
	m.wakeFetcher.Raise()
}

// finishFetch handles what a fetch has brought. It gives the poller the cursors that are now at their end, and frees the others.
func (m *Member) finishFetch(ctx context.Context, leader string, results []fetchResult, fetched time.Time) {
	for _, r := range results {
		if r.read.Err = m.handleFetched(ctx, r.cursor, r.read); r.read.Err != nil {
			m.report(ctx, r.read.Err)
		}
	}

	var atEnd []*Cursor
	m.mu.Lock()
	for _, r := range results {
		c := r.cursor
		c.atEnd, c.fetched, c.verified = c.next >= r.read.End && !c.paused, fetched, true
		if r.read.Err != nil {
			c.backOff(r.read.Err)
		} else if c.topicUnknown {
			c.topicUnknown = false
			m.wakeCommitter.Raise()
		}
		if c.busy = c.atEnd; c.busy {
			atEnd = append(atEnd, c)
		} else {
			m.wakeFetcher.Raise()
		}
	}
	m.mu.Unlock()
	m.poller.add(leader, atEnd)
}

func (m *Member) handleFetched(ctx context.Context, c *Cursor, read *wire.Read) error {
	outOfRange := errors.Is(read.Err, kafka.OffsetOutOfRange)
	if read.Err != nil && !outOfRange {
		return read.Err
	}
	if !c.verified || outOfRange {
		if err := m.verify(ctx, c, read); err != nil {
			return err
		}
	}
	if err := m.clampRedelivered(ctx, c); err != nil {
		return err
	}
	switch {
	case !c.Owned():
		return nil
	case outOfRange && read.From == c.next:
		return m.skipExpired(ctx, c, read.Err)
	case read.From > c.next || read.Next <= c.next:
		return nil
	}
	return c.deliver(ctx, read)
}

// skipExpired moves a cursor past the records that retention has deleted. If there are none, it returns the cause.
func (m *Member) skipExpired(ctx context.Context, c *Cursor, cause error) error {
	start, err := m.cluster.Offset(ctx, wire.Start, c.Partition)
	if err != nil || c.next >= start {
		return cmp.Or(err, cause)
	}
	var lost int64
	c.update(func(p *Progress) {
		lost = p.Unsettled(c.next, start)
		p.add(c.next, start)
		if p.history.end() < start {
			p.history = append(p.history, wire.Anchor{Offset: start - 1})
		}
	})
	m.config.Logger.Error("messages were lost to retention before they were read; raise keep and the topic's retention.ms, "+
		"and run the relay and every group at least once per keep", "partition", c.String(), "offset", c.next, "lost", lost)
	c.next = start
	return nil
}
