package consume

import (
	"cmp"
	"context"
	"time"

	"github.com/anydelay/anydelay/internal/logengine"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/shared/concur"
)

const (
	// maxEarliness is more than a route and a second of clock error can explain.
	// A message comes earlier only if a level was deleted or shortened, or a clock is wrong.
	maxEarliness = 3 * time.Second

	// postponeTimeout has room for declaring the whole ladder on a busy broker.
	postponeTimeout = time.Minute
	postponeBackoff = time.Second
)

// postpone delays early deliveries again, for this group alone. It acknowledges
// those whose new copies the broker has stored, and releases the others.
func (r *receiver) postpone(s *session, early []*delivery) {
	writes, err := r.republish(s.ctx, early)
	var stored, failed []*delivery
	if err != nil {
		failed = early
	}
	for i, w := range writes {
		if failure := logengine.Await(s.ctx, w); failure != nil {
			failed, err = append(failed, early[i]), cmp.Or(err, failure)
		} else {
			stored = append(stored, early[i])
		}
	}
	s.settle(stored, ack)
	if len(failed) > 0 {
		r.logger.Warn("could not delay early messages again", "messages", len(failed), "error", err)
		concur.Sleep(s.ctx, postponeBackoff) // released at once, they would come straight back
		s.release(failed)
	}
}

func (r *receiver) republish(ctx context.Context, early []*delivery) ([]logengine.Write, error) {
	ctx, cancel := context.WithTimeout(ctx, postponeTimeout)
	defer cancel()
	if err := r.ns.RepairLadder(ctx); err != nil {
		return nil, err
	}
	g, records := r.joined.Load().(Group), make([]envelope.Record, len(early))
	for i, d := range early {
		records[i] = d.record
		records[i].Group = g.Address()
	}
	return g.SendAgain(ctx, records)
}
