package redis

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

// How long before its time a message can leave its place in an index.
const (
	// claimReach covers maxLookahead, and a consumer's clock that is a second ahead.
	claimReach = 2 * time.Second
	// exportReach is for a group's queue, where an export also holds what is due within HOLD of scripts/export.lua.
	exportReach = 15*time.Second + claimReach
)

// listed knows which messages of one index a listing has yielded, so that it can yield each once although
// they move on while it runs. It need not remember them all: a message that was out of reach when the
// listing passed its place was certainly there. So it keeps those stretches, and the IDs of the others.
type listed struct {
	reach     time.Duration
	stretches []stretch
	ids       map[driver.ID]int64 // with each one's time, in Unix microseconds
	pruneAt   int
}

// position is a place in an index, whose scores are Unix microseconds.
type position struct {
	score  float64
	member string
}

func (p position) compare(other position) int {
	return cmp.Or(cmp.Compare(p.score, other.score), strings.Compare(p.member, other.member))
}

// position takes the zero cursor for the given score.
func (c cursor) position(zero float64) position {
	score, err := strconv.ParseFloat(c.score, 64)
	if err != nil {
		return position{score: zero}
	}
	return position{score, c.member}
}

type stretch struct{ after, through position }

func newListed(reach time.Duration) *listed { return &listed{reach: reach, ids: map[driver.ID]int64{}} }

// cover notes that a page of the index, which was read at now, has been yielded.
func (l *listed) cover(from, to cursor, now time.Time) {
	s := stretch{from.position(math.Inf(-1)), to.position(math.Inf(1))}
	if outOfReach := (position{score: float64(now.Add(l.reach).UnixMicro() + 1)}); s.after.compare(outOfReach) < 0 {
		s.after = outOfReach
	}
	switch last := len(l.stretches) - 1; {
	case s.after.compare(s.through) >= 0:
	case last >= 0 && l.stretches[last].through == s.after:
		l.stretches[last].through = s.through
	default:
		l.stretches = append(l.stretches, s)
	}
}

// add reports whether a message that was read at now, in the index or elsewhere, has yet to be yielded.
func (l *listed) add(p driver.Pending, now time.Time, inIndex bool) bool {
	at := p.At.UnixMicro()
	if at > now.Add(l.reach).UnixMicro() {
		if inIndex {
			return true
		}
	} else if l.covers(position{float64(at), string(p.ID[:])}) {
		return false
	}
	if _, repeat := l.ids[p.ID]; repeat {
		return false
	}
	if len(l.ids) >= l.pruneAt {
		maps.DeleteFunc(l.ids, func(_ driver.ID, at int64) bool { return at <= now.UnixMicro() })
		l.pruneAt = 2*len(l.ids) + listPageSize
	}
	l.ids[p.ID] = at
	return true
}

func (l *listed) covers(p position) bool {
	return slices.ContainsFunc(l.stretches, func(s stretch) bool { return s.after.compare(p) < 0 && p.compare(s.through) <= 0 })
}
