// Package index keeps a readable copy of the records that wait, since a quorum queue cannot be browsed.
//
// An entry is a bundle for one routing key, in one of a few streams, by how long it will be needed. The broker copies
// the bundles of a large batch there, and the publisher packs the other records into entries of their own.
// The streams' retention deletes them in time. Delivery never reads the index.
package index

import (
	"errors"
	"time"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/amqpconn"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/relay"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/topology"
	"github.com/anydelay/anydelay/internal/logengine"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
)

const (
	// checksNeededFor is how long past its time a check may be unfinished, and so be its timer's only record.
	checksNeededFor = 8 * 24 * time.Hour

	// Up to smallBatchBytes, the broker's work for an entry matters more than that for its bytes.
	smallBatchBytes = 32 << 10
	recordOverhead  = 100 // about an envelope
)

// neededFor is how much longer the index needs a topic's record that is due at a time.
func neededFor(topic string, at, now time.Time) time.Duration {
	if topic == logengine.CheckTopic {
		return at.Sub(now) + checksNeededFor
	}
	return at.Sub(now)
}

// pack returns the entries for those records that are still needed.
func pack(names topology.Names, key string, records []envelope.Record, now time.Time) (entries []amqpconn.Message) {
	var byTier [topology.IndexTiers][]*envelope.Record
	topic := topology.TopicOf(key)
	for i := range records {
		if needed := neededFor(topic, records[i].At, now); needed > 0 {
			tier := topology.IndexTier(needed)
			byTier[tier] = append(byTier[tier], &records[i])
		}
	}
	mergeTiers(&byTier)
	for tier, records := range byTier {
		for _, entry := range relay.Pack(key, records) {
			entries = append(entries, names.ToIndex(tier, topic, entry))
		}
	}
	return entries
}

// mergeTiers puts a small batch into one entry, of its highest tier, unless that would more than double its share of the disk.
func mergeTiers(byTier *[topology.IndexTiers][]*envelope.Record) {
	var all []*envelope.Record
	var bytes, highest int
	var byteHours float64
	for tier, records := range byTier {
		for _, r := range records {
			size := recordOverhead + len(r.Payload)
			if bytes, highest = bytes+size, tier; bytes > smallBatchBytes {
				return
			}
			all, byteHours = append(all, r), byteHours+float64(size)*topology.IndexRetention(tier).Hours()
		}
	}
	if float64(bytes)*topology.IndexRetention(highest).Hours() <= 2*byteHours {
		clear(byTier[:])
		byTier[highest] = all
	}
}

// isSmallBatch reports whether records cost less in entries of their own, which are few, than as copies of their bundles, which are many.
func isSmallBatch(records []envelope.Record) bool {
	bytes := 0
	for i := range records {
		bytes += recordOverhead + len(records[i].Payload)
	}
	return len(records) > 2 && bytes <= smallBatchBytes
}

// unpack appends those records of a topic's entry that are still needed, which share memory with
// it. An error wraps [envelope.ErrNewer], or else [envelope.ErrDamaged] and comes with the sound records.
func unpack(records []envelope.Record, topic string, entry []byte, now time.Time) (key string, _ []envelope.Record, _ error) {
	packed, err := relay.Unpack(entry)
	if err != nil {
		return "", records, err
	}
	key = packed[0].Topic
	for _, p := range packed {
		if neededFor(topic, p.At, now) <= 0 {
			continue
		}
		switch r, failure := envelope.Decode(p.Value); {
		case errors.Is(failure, envelope.ErrNewer):
			return "", records, failure
		case failure != nil:
			err = failure
		case p.Topic != key || r.Topic != topic:
			err = envelope.ErrDamaged
		default:
			records = append(records, r)
		}
	}
	return key, records, err
}
