package control

// calendar is a group's reservations. Times here are Unix microseconds.
type calendar struct {
	// resets counts the stale reservations that were dropped. Between two of them, end only rises.
	resets, end int64
}

// request is a record of the rate log.
type request struct {
	nonce                          int64 // by which its writer finds it
	from, latest, span, staleAfter int64
	// known is the calendar as its writer knew it, which brings a reader who started late into agreement with the others.
	known calendar
}

func (r *request) numbers() []*int64 {
	return []*int64{&r.nonce, &r.from, &r.latest, &r.span, &r.staleAfter, &r.known.resets, &r.known.end}
}

func (c *calendar) numbers() []*int64 { return []*int64{&c.resets, &c.end} }

// merge takes over another view of the calendar, if that is a later one.
func (c *calendar) merge(other calendar) {
	if other.resets > c.resets || other.resets == c.resets && other.end > c.end {
		*c = other
	}
}

// reserve returns the start of a request, which is granted unless that is too late.
func (c *calendar) reserve(r request) (start int64) {
	if c.merge(r.known); c.end > r.staleAfter {
		*c = calendar{resets: c.resets + 1}
	}
	if start = max(c.end, r.from); start <= r.latest {
		c.end = start + r.span
	}
	return start
}
