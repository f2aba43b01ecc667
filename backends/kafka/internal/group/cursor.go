package group

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
	"github.com/anydelay/anydelay/internal/logengine"
)

// Processor handles the records of one cursor.
type Processor interface {
	// Process is given unsettled records in order, one call at a time, and returns how many
	// it took. It gets the others again, and must eventually settle those that it took.
	Process(ctx context.Context, records []wire.Record) (int, error)
	// Revoke returns once no more of a revoked cursor's records will be settled.
	Revoke(ctx context.Context)
}

// Cursor is a member's position and progress in one assigned partition. It is safe for concurrent use.
//
// While it is Held it is fetched, unless it is busy with a fetch or the [poller], paused, or backing off after an error.
// A handover makes it Revoking: no work should start, but what is settled still counts. After the commit it is
// Lost, and the next owner gets the rest. It is lost at once if the member loses its place, or if a truncation
// replaces it by a new cursor.
type Cursor struct {
	wire.Partition
	member    *Member
	processor Processor
	state     atomic.Int32 // a logengine.State

	// The fetch that has set busy owns these. Otherwise member.mu guards them.
	next     int64     // the offset to fetch from
	epoch    int32     // of the leader, at the last fetch
	fetched  time.Time // when that was answered
	tailing  bool      // the fetch under way began at the partition's end
	verified bool      // nothing suggests a truncation since then
	clamped  bool      // its redelivered offsets have been cut to the partition's end

	// Guarded by member.mu.
	leader       string // at the last fetch
	busy, paused bool
	atEnd        bool
	awaitsCommit bool // it is not fetched until a commit says that it is in use
	topicUnknown bool // a broker did not know the topic; no commit is made, since it could apply to a recreated one
	notBefore    time.Time

	audited  auditState
	progress *liveProgress
}

// liveProgress is a cursor's progress. It is a separate object so that it can outlast
// the cursor, without keeping the processor's records in memory.
type liveProgress struct {
	mu sync.Mutex // guards the rest
	Progress
	dirty bool
}

func (p *liveProgress) snapshot() Progress {
	p.mu.Lock()
	defer p.mu.Unlock()
	copied := p.Progress
	copied.spans, copied.history = slices.Clone(p.spans), slices.Clone(p.history)
	return copied
}

// State returns the cursor's present state.
func (c *Cursor) State() logengine.State { return logengine.State(c.state.Load()) }

// Owned reports whether work on its records may start.
func (c *Cursor) Owned() bool { return c.State() == logengine.Held }

// Tailing reports whether the records that [Processor.Process] is given were appended only just now. Only Process may call it.
func (c *Cursor) Tailing() bool { return c.tailing }

// Settle records that the group is done with an offset. It is committed within moments.
func (c *Cursor) Settle(offset int64) { c.update(func(p *Progress) { p.add(offset, offset+1) }) }

// update changes the cursor's progress, and asks for a commit.
func (c *Cursor) update(change func(*Progress)) {
	p := c.progress
	p.mu.Lock()
	defer p.mu.Unlock()
	change(&p.Progress)
	if !p.dirty {
		p.dirty = true
		c.member.wakeCommitter.Raise()
	}
}

// Scattered returns the offsets between which the settled records are
// too scattered for a commit to list them. Usually the two are equal.
func (c *Cursor) Scattered() (from, to int64) {
	p := c.progress.snapshot()
	if _, cut := p.commit(); cut > 0 {
		return cut, p.spans[len(p.spans)-1].to
	}
	return 0, 0
}

// Pause stops fetching from the partition. The member keeps it meanwhile.
func (c *Cursor) Pause() {
	c.member.mu.Lock()
	defer c.member.mu.Unlock()
	c.paused = true
}

// Resume undoes Pause.
func (c *Cursor) Resume() {
	c.member.mu.Lock()
	defer c.member.mu.Unlock()
	c.paused, c.atEnd = false, false
	c.member.wakeFetcher.Raise()
}

// deliver passes fetched records to the processor, and moves the position past those that it took.
func (c *Cursor) deliver(ctx context.Context, read *wire.Read) error {
	var records []wire.Record
	c.update(func(p *Progress) {
		// Offsets that no record has, such as those of transaction markers, must not hold back the commit.
		expected := read.From
		for _, record := range read.Records {
			p.add(expected, record.Offset)
			expected = record.Offset + 1
		}
		p.add(expected, read.Next)
		p.history = p.history.extend(read.Records)
		records = slices.DeleteFunc(read.Records, func(r wire.Record) bool { return r.Offset < c.next || p.has(r.Offset) })
	})
	c.next = read.Next
	if len(records) == 0 {
		return nil
	}
	taken, err := c.processor.Process(ctx, records)
	if taken < len(records) {
		c.next = records[taken].Offset
	}
	return err
}
