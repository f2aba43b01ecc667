package control

import (
	"context"
	"errors"
	"log/slog"
	"math"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

const (
	// A reservation is long if it ends more than longAfter from now.
	longAfter = time.Minute
	// pushTimeout is how long a request may take to be pushed back, before the follower is asked.
	pushTimeout = 250 * time.Millisecond
)

var errRequestLost = errors.New("the broker stored a reservation, but no longer has it")

// Rates makes reservations. Each is appended as a request and read back, and the order of the log decides.
//
// That log is busy, so a reader replays only its last minutes. After a long reservation or a reset, which matter
// for longer, the calendar is copied to a second, quiet log, before the caller may use the reservation.
type Rates struct {
	logs     Logs
	requests *replica[recentCalendar]
	copies   *replica[calendar]
	waiting  sync.Map // by nonce, a channel for the answer to each request that is under way
}

// recentCalendar is a calendar as the rate log has it.
type recentCalendar struct {
	calendar
	// complete is set once a request of this client has brought in the calendar's last copy.
	complete bool
}

type answer struct {
	start int64
	after calendar
}

// NewRates returns a Rates that the caller must close.
func NewRates(logs Logs, logger *slog.Logger) *Rates {
	r := &Rates{logs: logs, copies: newReplica(logs, longRateLog, logger, applyCopy)}
	r.requests = newReplica(logs, rateLog, logger, r.applyRequest)
	return r
}

func applyCopy(c *calendar, record []byte) error {
	var copied calendar
	_, err := longRateLog.decode(record, copied.numbers()...)
	if err == nil {
		c.merge(copied)
	}
	return err
}

func (r *Rates) applyRequest(c *recentCalendar, record []byte) error {
	var q request
	if _, err := rateLog.decode(record, q.numbers()...); err != nil {
		return err
	}
	start := c.reserve(q)
	if waiter, own := r.waiting.LoadAndDelete(q.nonce); own {
		c.complete = true
		waiter.(chan answer) <- answer{start, c.calendar}
	}
	return nil
}

// Reserve is [driver.RateKeeper.Reserve].
func (r *Rates) Reserve(ctx context.Context, group string, wanted driver.Reservation) (start time.Time, err error) {
	q := request{nonce: rand.Int64(), from: wanted.From.UnixMicro(), latest: wanted.Latest.UnixMicro(), span: wanted.Span.Microseconds(), staleAfter: math.MaxInt64}
	if !wanted.StaleAfter.IsZero() {
		q.staleAfter = wanted.StaleAfter.UnixMicro()
	}
	if q.known, err = r.knownCalendar(ctx, group); err != nil {
		return time.Time{}, err
	}
	a, err := r.submit(ctx, group, q)
	if err != nil {
		return time.Time{}, err
	}
	if long := time.Until(time.UnixMicro(a.after.end)) > longAfter; a.start <= q.latest && (long || a.after.resets > q.known.resets) {
		if err := r.logs.AppendControl(ctx, longRateLog, group, longRateLog.encode(nil, a.after.numbers()...)); err != nil {
			return time.Time{}, err
		}
	}
	return time.UnixMicro(a.start), nil
}

// knownCalendar asks the broker only for a group's first request in a while.
func (r *Rates) knownCalendar(ctx context.Context, group string) (calendar, error) {
	var known recentCalendar
	err := r.requests.read(ctx, group, time.Time{}, func(c recentCalendar, _ time.Time) { known = c })
	if err == nil && !known.complete {
		err = r.copies.read(ctx, group, time.Now(), func(copied calendar, _ time.Time) { known.merge(copied) })
	}
	return known.calendar, err
}

// submit appends a request, and returns what replaying it gives.
func (r *Rates) submit(ctx context.Context, group string, q request) (answer, error) {
	answered := make(chan answer, 1)
	r.waiting.Store(q.nonce, answered)
	defer r.waiting.Delete(q.nonce)
	if err := r.logs.AppendControl(ctx, rateLog, group, rateLog.encode(nil, q.numbers()...)); err != nil {
		return answer{}, err
	}
	stored := time.Now()
	if r.requests.pushes() {
		select {
		case a := <-answered:
			return a, nil
		case <-time.After(pushTimeout):
		case <-ctx.Done():
		}
	}
	if err := r.requests.read(ctx, group, stored, func(recentCalendar, time.Time) {}); err != nil {
		return answer{}, err
	}
	select {
	case a := <-answered:
		return a, nil
	default:
		return answer{}, errRequestLost
	}
}

// Close waits for the checks that are under way.
func (r *Rates) Close() {
	r.requests.close()
	r.copies.close()
}
