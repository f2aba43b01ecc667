package consume

import (
	"hash/maphash"

	amqp "github.com/rabbitmq/amqp091-go"
)

const (
	// maxRequeuesRemembered is for each of two generations.
	maxRequeuesRemembered = maxCredit
	// identifyingBytes of a message hold its ID, stamp, time and failures.
	identifyingBytes = 64
)

var requeueSeed = maphash.MakeSeed()

// redeliveries tells the messages that a dead consumer may have held from those that were only requeued.
//
// RabbitMQ 4.3 counts the two apart. Earlier versions count every return as one more delivery. There a session
// remembers what it has requeued, and so knows a message that comes straight back. One that goes to another
// consumer counts as redelivered from then on.
type redeliveries struct {
	countsRequeues bool
	// These have the delivery count with which each requeued message would come straight back.
	recent, older map[uint64]int64
}

func requeueKey(body []byte) uint64 {
	return maphash.Bytes(requeueSeed, body[:min(len(body), identifyingBytes)])
}

// classify returns a message's delivery count, and whether a dead consumer may have held it.
func (r *redeliveries) classify(m *amqp.Delivery) (count int64, redelivered bool) {
	if !m.Redelivered {
		return 0, false
	}
	count, _ = m.Headers["x-delivery-count"].(int64)
	if _, countedApart := m.Headers["x-acquired-count"]; countedApart {
		return count, count > 0
	}
	key := requeueKey(m.Body)
	expected := max(r.recent[key], r.older[key])
	delete(r.recent, key)
	delete(r.older, key)
	return count, count == 0 || count != expected
}

// requeuing is for a delivery that is about to be requeued.
func (r *redeliveries) requeuing(d *delivery) {
	if d.redelivered || !r.countsRequeues {
		return
	}
	if r.recent == nil || len(r.recent) >= maxRequeuesRemembered {
		r.older, r.recent = r.recent, map[uint64]int64{}
	}
	r.recent[requeueKey(d.body)] = d.count + 1
}
