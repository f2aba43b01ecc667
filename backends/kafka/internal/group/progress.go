package group

import (
	"slices"
	"sort"
)

// Progress is the offsets of a partition that a group has settled. Records are
// settled out of order, so an offset alone would have a restart repeat some.
type Progress struct {
	// Offset is the first that is not settled.
	Offset int64
	spans  []span // settled beyond Offset: ascending, with gaps between them
	// history tells whether the offsets still mean the records that were read.
	history history
	// inUse says that a member may hold records. One that has died may have held those below redeliveredBelow.
	inUse            bool
	redeliveredBelow int64
}

type span struct{ from, to int64 } // to is not included

// add settles the offsets from one up to another.
func (p *Progress) add(from, to int64) {
	if from >= to || to <= p.Offset {
		return
	}
	first := sort.Search(len(p.spans), func(i int) bool { return p.spans[i].to >= from })
	end := first
	for ; end < len(p.spans) && p.spans[end].from <= to; end++ {
		from, to = min(from, p.spans[end].from), max(to, p.spans[end].to)
	}
	if from <= p.Offset {
		p.Offset, p.spans = to, p.spans[end:]
		return
	}
	p.spans = slices.Replace(p.spans, first, end, span{from, to})
}

func (p *Progress) has(offset int64) bool { return p.NextUnsettled(offset) != offset }

// NextUnsettled returns the first offset from one on that is not settled.
func (p *Progress) NextUnsettled(from int64) int64 {
	from = max(from, p.Offset)
	if i := sort.Search(len(p.spans), func(i int) bool { return p.spans[i].to > from }); i < len(p.spans) && p.spans[i].from <= from {
		return p.spans[i].to
	}
	return from
}

// Unsettled counts the offsets from start up to end that are not settled.
func (p *Progress) Unsettled(start, end int64) int64 {
	start = max(start, p.Offset)
	count := max(0, end-start)
	for _, s := range p.spans {
		count -= max(0, min(s.to, end)-max(s.from, start))
	}
	return count
}

// end returns the offset after the last that was read or settled.
func (p *Progress) end() int64 {
	end := max(p.Offset, p.history.end())
	if len(p.spans) > 0 {
		end = max(end, p.spans[len(p.spans)-1].to)
	}
	return end
}

// truncate forgets all from an offset on.
func (p *Progress) truncate(end int64) {
	p.Offset, p.redeliveredBelow, p.history = min(p.Offset, end), min(p.redeliveredBelow, end), p.history.before(end)
	p.spans = slices.DeleteFunc(p.spans, func(s span) bool { return s.from >= end })
	if last := len(p.spans) - 1; last >= 0 {
		p.spans[last].to = min(p.spans[last].to, end)
	}
}

// merge adds what an earlier cursor settled, if that had read the same records at least as far.
func (p *Progress) merge(previous Progress) {
	if last, ok := p.history.last(); !ok || !slices.Contains(previous.history, last) {
		return
	}
	p.add(0, previous.Offset)
	for _, s := range previous.spans {
		p.add(s.from, s.to)
	}
	p.history = previous.history
}
