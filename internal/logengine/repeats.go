package logengine

import (
	"sync"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
)

// maxFinishedAttempts is how many finished attempts a subscription remembers.
const maxFinishedAttempts = 16 << 10

// attempt identifies one try at one copy of a record. Each retry and redrive is another.
type attempt struct {
	id       driver.ID
	clock    int64
	at       int64
	origin   uint32
	failures uint32
	snoozed  envelope.Stamp // sets apart two snoozes to one time, of which a mark withdraws only the earlier
}

func attemptOf(r *envelope.Record) attempt {
	snooze, _ := r.Snooze()
	return attempt{r.ID, r.Stamp.Clock, r.At.UnixMilli(), r.Stamp.Origin, uint32(r.Failures), snooze.Stamp}
}

// repeats keeps a subscription from making a second claim for one attempt. An attempt comes twice
// if a relay dies between a move and its acknowledgement, or if the consumer's own acknowledgement is lost.
//
// An attempt is unknown, claimed or finished. A repeat of a claimed one shares that claim's fate: to
// acknowledge it sooner would be unsafe, since another consumer might be doing the same the other way round.
// A repeat of a finished one is acknowledged at once. A released claim makes its attempt unknown again.
type repeats struct {
	mu       sync.Mutex           // guards the rest, and each receipt's repeats
	claims   map[attempt]*receipt // nil for a finished attempt
	finished []attempt            // a ring buffer
	oldest   int
}

// admit returns receipts for the deliveries that need a claim, and those that repeat a finished attempt.
func (t *repeats) admit(deliveries []Delivery) (receipts []*receipt, finished []Delivery) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.claims == nil {
		t.claims = map[attempt]*receipt{}
	}
	receipts = make([]*receipt, 0, len(deliveries))
	for _, d := range deliveries {
		a := attemptOf(d.Record())
		switch first, known := t.claims[a]; {
		case known && first == nil:
			finished = append(finished, d)
		case known && first.State() == Held:
			first.repeats = append(first.repeats, d)
		default:
			r := &receipt{Delivery: d}
			t.claims[a], receipts = r, append(receipts, r)
		}
	}
	return receipts, finished
}

// end settles receipts, as finished or as released, and returns their deliveries with the repeats of those.
func (t *repeats) end(receipts []*receipt, finished bool) []Delivery {
	t.mu.Lock()
	defer t.mu.Unlock()
	deliveries := make([]Delivery, 0, len(receipts))
	for _, r := range receipts {
		r.settled, deliveries = true, append(append(deliveries, r.Delivery), r.repeats...)
		a := attemptOf(r.Record())
		switch latest, known := t.claims[a]; {
		case finished && (!known || latest != nil):
			t.remember(a)
		case latest == r:
			delete(t.claims, a)
		}
	}
	return deliveries
}

func (t *repeats) remember(a attempt) {
	t.claims[a] = nil
	if len(t.finished) < maxFinishedAttempts {
		t.finished = append(t.finished, a)
		return
	}
	delete(t.claims, t.finished[t.oldest])
	t.finished[t.oldest], t.oldest = a, (t.oldest+1)%maxFinishedAttempts
}
