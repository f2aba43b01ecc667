package kafka

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"math"

	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
)

// A page of records or dead letters ends at either of these.
const maxPageRecords, maxPageBytes = 1000, 1 << 20

// deadKey is an ID and then random bytes. Each dead letter needs a key of its own. Otherwise
// a redrive's tombstone could remove the letter of the same message, which has failed again.
type deadKey [24]byte

func (k deadKey) id() driver.ID { return driver.ID(k[:]) }

func (g *topicGroup) Bury(ctx context.Context, records []envelope.Record) ([]logengine.Write, error) {
	spec := g.transport.deadSpec(g.groupRecord)
	if err := g.transport.ensure(ctx, spec); err != nil {
		return nil, err
	}
	batch := g.transport.newBatch(len(records))
	for _, record := range records {
		var key deadKey
		rand.Read(key[copy(key[:], record.ID[:]):])
		batch.add(&spec, wire.Message{Key: key[:], Value: record.Encode()})
	}
	return batch.sendEach(ctx), nil
}

// storedLetter is a dead letter without its contents.
type storedLetter struct {
	envelope.Copy
	timer  driver.ID
	offset int64
}

// Browse gives one letter for each ID, although a crash can leave several. Its receipt is the keys of all.
func (g *topicGroup) Browse(ctx context.Context, selection logengine.Selection, visit logengine.PageVisitor) error {
	stored, err := g.scanLetters(ctx, selection.IDs)
	if err != nil || len(stored) == 0 {
		return err
	}
	latest, keys := map[driver.ID]storedLetter{}, map[driver.ID][]deadKey{}
	first, last := int64(math.MaxInt64), int64(0)
	for key, l := range stored {
		if other, ok := latest[l.ID]; !ok || cmp.Or(l.Stamp.Compare(other.Stamp), cmp.Compare(l.offset, other.offset)) > 0 {
			latest[l.ID] = l
		}
		keys[l.ID] = append(keys[l.ID], key)
		first, last = min(first, l.offset), max(last, l.offset)
	}

	var page []logengine.Letter
	var pageBytes int
	var visitErr error
	flush := func() (more bool) {
		more, visitErr = visit(ctx, page, func(letters []logengine.Letter) error { return g.removeLetters(ctx, letters) })
		page, pageBytes = nil, 0
		return more && visitErr == nil
	}
	add := func(record envelope.Record) (more bool) {
		record.Payload = bytes.Clone(record.Payload) // or each could keep a whole fetch in memory
		page, pageBytes = append(page, logengine.Letter{Record: record, Receipt: keys[record.ID]}), pageBytes+len(record.Payload)
		return len(page) < maxPageRecords && pageBytes < maxPageBytes || flush()
	}
	if selection.Contents {
		_, err = g.transport.cluster.Scan(ctx, wire.Partition{Topic: g.transport.names.dead(g.groupRecord)}, first, last+1, func(r wire.Record) bool {
			record, err := decodeRecord(r.Value)
			l, listed := latest[record.ID]
			return err != nil || !listed || l.offset != r.Offset || add(record)
		})
	} else {
		for _, l := range latest {
			if !add(envelope.Record{Copy: l.Copy, Timer: l.timer}) {
				break
			}
		}
	}
	if err == nil && len(page) > 0 {
		flush()
	}
	return cmp.Or(err, visitErr)
}

// scanLetters finds the letters whose IDs are keys of wanted, or all letters if that is nil.
func (g *topicGroup) scanLetters(ctx context.Context, wanted map[driver.ID]bool) (map[deadKey]storedLetter, error) {
	letters := map[deadKey]storedLetter{}
	topic := g.transport.names.dead(g.groupRecord)
	err := g.transport.scanTopic(ctx, topic, func(r wire.Record) error {
		keyed := len(r.Key) == len(deadKey{})
		if keyed && wanted != nil {
			if _, ok := wanted[deadKey(r.Key).id()]; !ok {
				return nil
			}
		}
		switch record, err := decodeRecord(r.Value); {
		case keyed && r.Value == nil:
			delete(letters, deadKey(r.Key))
		case errors.Is(err, envelope.ErrNewer):
			return fmt.Errorf("the dead letter at offset %d of Kafka topic %s: %w", r.Offset, topic, err)
		case keyed && err == nil:
			record.FindTimer()
			letters[deadKey(r.Key)] = storedLetter{record.Copy, record.Timer, r.Offset}
		default:
			g.transport.cluster.LogOnce.Warn("passing over a damaged or foreign record in Kafka topic "+topic, "offset", r.Offset)
		}
		return nil
	})
	return letters, err
}

func (g *topicGroup) removeLetters(ctx context.Context, letters []logengine.Letter) error {
	var tombstones []wire.Message
	for _, l := range letters {
		for _, key := range l.Receipt.([]deadKey) {
			tombstones = append(tombstones, wire.Message{Key: key[:]})
		}
	}
	return g.transport.write(ctx, g.transport.deadSpec(g.groupRecord), wire.AllReplicas, tombstones...)
}
