package redis

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

// producer makes a Put idempotent, as Kafka's idempotent producer does. It gives each script a sequence
// number, and has one script in flight at a time. Redis stores the last number in the same script as the
// records, so a failover keeps or loses both. A producer whose script failed is never reused, so its stored
// number keeps showing whether that script ran.
type producer struct {
	id string
	// sequence is close to the time in Unix microseconds, which lets put.lua expire old producers. It is even,
	// because put.lua stores the next odd number to fence off a first try that arrives after its retry.
	sequence int64
}

// producerPool has the producers whose last script succeeded.
type producerPool struct {
	mu   sync.Mutex
	idle []producer
}

// get returns a producer with its next sequence number.
func (pool *producerPool) get() (p producer) {
	pool.mu.Lock()
	defer pool.mu.Unlock()
	if last := len(pool.idle) - 1; last >= 0 {
		p, pool.idle = pool.idle[last], pool.idle[:last]
	} else {
		p.id = randomName()
	}
	p.sequence = max(p.sequence+2, time.Now().UnixMicro()&^1)
	return p
}

func (pool *producerPool) put(p producer) {
	pool.mu.Lock()
	defer pool.mu.Unlock()
	pool.idle = append(pool.idle, p)
}

func (b *backend) Put(ctx context.Context, topic string, records []driver.Record) error {
	for from, step := 0, b.topics.get(topic).batchSize(maxBatch); from < len(records); from += step {
		to, p := min(from+step, len(records)), b.producers.get()
		err := b.put(ctx, topic, records[from:to], p, "")
		if errors.Is(err, driver.ErrRefused) {
			return err
		}
		if err != nil {
			failed := &failedPut{
				backend: b, topic: topic, records: slices.Clone(records),
				producer: p, from: from, to: to, step: b.topics.get(topic).batchSize(maxBatch),
			}
			return &driver.PartialError{Err: err, Resume: failed.resume}
		}
		b.producers.put(p)
	}
	return nil
}

// failedPut is a Put whose script for records[from:to] may or may not have run.
// The records before those are stored, and those after them were not sent.
type failedPut struct {
	backend  *backend
	topic    string
	records  []driver.Record
	producer producer
	from, to int
	step     int // fixed, so that every resume splits a range into the same parts
}

// resume sends a range again, in parts. Each part's producer is derived from its bounds, so repeating it is
// idempotent too.
func (f *failedPut) resume(ctx context.Context, from, to int) error {
	for from = max(from, f.from); from < to; {
		end, original := min(from+f.step, to), ""
		if from < f.to {
			end, original = min(end, f.to), f.producer.id
		}
		part := producer{fmt.Sprint(f.producer.id, ":", from, "-", end), f.producer.sequence}
		if err := f.backend.put(ctx, f.topic, f.records[from:end], part, original); err != nil {
			return err
		}
		from = end
	}
	return nil
}

func (*backend) KeepsTimers() {}

// put runs the put script until it has stored the records. That takes several runs only if
// their timers have more redriven dead letters than one script may withdraw.
func (b *backend) put(ctx context.Context, topic string, records []driver.Record, p producer, original string) error {
	args := putArgs(records, p, original, b.topics.get(topic).batchSize(maxBatch))
	for {
		if stored, err := b.write(ctx, putScript, topic, "", args); err != nil || stored != int64(-1) {
			return err
		}
	}
}

// timersFirst returns each timer's last version, followed by the records that are no timers.
// It also returns those timers' IDs, packed.
func timersFirst(records []driver.Record) (ordered []driver.Record, timers []byte) {
	isVersion := func(record driver.Record) bool { return record.Timer != driver.ID{} }
	if !slices.ContainsFunc(records, isVersion) {
		return records, nil
	}
	ordered, timers = make([]driver.Record, 0, len(records)), make([]byte, 0, len(records)*len(driver.ID{}))
	seen := make(map[driver.ID]bool, len(records))
	for _, record := range slices.Backward(records) {
		if isVersion(record) && !seen[record.Timer] {
			seen[record.Timer] = true
			ordered, timers = append(ordered, record), append(timers, record.Timer[:]...)
		}
	}
	for _, record := range records {
		if !isVersion(record) {
			ordered = append(ordered, record)
		}
	}
	return ordered, timers
}

func putArgs(records []driver.Record, p producer, original string, step int) []any {
	records, timers := timersFirst(records)
	earliest, largest := records[0].ID.Due().UnixMicro(), 1
	for _, record := range records {
		earliest, largest = min(earliest, record.ID.Due().UnixMicro()), max(largest, len(record.Payload))
	}
	args := append(scriptArgs(7+3*len(records)), earliest, largest, p.id, p.sequence, original, timers, step)
	for _, record := range records {
		args = append(args, record.ID.Due().UnixMicro())
	}
	// The IDs are copied because the call may still be running when the caller reuses records.
	ids := make([]driver.ID, len(records))
	for i, record := range records {
		ids[i] = record.ID
		args = append(args, ids[i][:], record.Payload)
	}
	return args
}
