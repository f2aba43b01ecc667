package kafka

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
)

// The groups topic has a key TOPIC/GROUP/INCARNATION for each group, and a key
// TOPIC// for the last deletion of one, or purge of what was kept. Each value is one time.
var groupFormat = envelope.Format{Kind: "adg", Version: 1}

// groupRecord is a group from its creation to its deletion.
type groupRecord struct {
	topic, name string
	// incarnation keeps the group apart from earlier ones of its name.
	incarnation string
	// after is the time, in Unix milliseconds, after which a message must come due to be the group's.
	after  int64
	offset int64
}

func (g groupRecord) key() []byte { return []byte(g.topic + "/" + g.name + "/" + g.incarnation) }

func (g groupRecord) address() string { return g.name + "/" + g.incarnation }

// selector returns a test of whether a record of the ready topic is the group's.
func (g groupRecord) selector() func(*envelope.Record) bool {
	address := g.address()
	return func(r *envelope.Record) bool {
		return r.Group == address || r.Group == "" && r.At.UnixMilli() > g.after
	}
}

// seekTime is the timestamp from which the group reads a partition where it has no commit, or 0 for the start.
func (g groupRecord) seekTime() int64 { return max(0, g.after-seekMargin.Milliseconds()) }

func (g groupRecord) message() wire.Message {
	return wire.Message{Key: g.key(), Value: groupFormat.Append(nil, func(b []byte) []byte { return binary.BigEndian.AppendUint64(b, uint64(g.after)) })}
}

func decodeGroup(r wire.Record) (groupRecord, error) {
	body, rest, err := groupFormat.Open(r.Value)
	if err != nil {
		return groupRecord{}, err
	}
	words := strings.Split(string(r.Key), "/")
	if len(body) != 8 || len(rest) > 0 || len(words) != 3 {
		return groupRecord{}, fmt.Errorf("%w: it is no group", envelope.ErrDamaged)
	}
	return groupRecord{words[0], words[1], words[2], int64(binary.BigEndian.Uint64(body)), r.Offset}, nil
}

// groupList is what the groups topic says of one topic.
type groupList struct {
	groups []groupRecord
	// duplicates are from consumers that lost a race to create a group.
	duplicates []groupRecord
	// keptAfter is when a group was last deleted, or the topic purged while it had none: what came due before is not kept for a new one.
	keptAfter int64
}

func (l groupList) find(name string) (groupRecord, bool) {
	if i := slices.IndexFunc(l.groups, func(g groupRecord) bool { return g.name == name }); i >= 0 {
		return l.groups[i], true
	}
	return groupRecord{}, false
}

// kept stands for a topic's first group, while it has none.
func (l groupList) kept(topic string) groupRecord {
	return groupRecord{topic: topic, after: l.keptAfter}
}

// scanTopic visits the records of a topic that has one partition, until visit fails. A topic that does not exist is empty.
func (t *transport) scanTopic(ctx context.Context, topic string, visit func(wire.Record) error) error {
	p := wire.Partition{Topic: topic}
	end, err := t.cluster.Offset(ctx, wire.End, p)
	if err != nil || end == 0 {
		return wire.Ignore(err, wire.ErrNoTopic)
	}
	start, err := t.cluster.Offset(ctx, wire.Start, p)
	if err != nil {
		return err
	}
	var visitErr error
	_, err = t.cluster.Scan(ctx, p, start, end, func(r wire.Record) bool {
		visitErr = visit(r)
		return visitErr == nil
	})
	return cmp.Or(err, visitErr)
}

// scanGroups returns the records of the groups topic by the topic that they are for: all, or only those of one.
func (t *transport) scanGroups(ctx context.Context, only string) (map[string][]wire.Record, error) {
	records := map[string][]wire.Record{}
	return records, t.scanTopic(ctx, t.names.groups(), func(r wire.Record) error {
		if topic, _, ok := bytes.Cut(r.Key, []byte("/")); ok && (only == "" || only == string(topic)) {
			records[string(topic)] = append(records[string(topic)], r)
		}
		return nil
	})
}

func (t *transport) readGroups(ctx context.Context, topic string) (groupList, error) {
	records, err := t.scanGroups(ctx, topic)
	if err != nil {
		return groupList{}, err
	}
	return t.listGroups(topic, records[topic])
}

func (t *transport) listGroups(topic string, records []wire.Record) (list groupList, err error) {
	live := map[string]groupRecord{}
	for _, r := range records {
		switch g, err := decodeGroup(r); {
		case r.Value == nil:
			delete(live, string(r.Key))
		case errors.Is(err, envelope.ErrNewer):
			return list, fmt.Errorf("the groups of topic %s: %w", topic, err)
		case err != nil:
			t.cluster.LogOnce.Warn("passing over a damaged record among the groups", "topic", t.names.groups(), "offset", r.Offset, "error", err)
		default:
			live[string(r.Key)] = g
		}
	}

	for _, g := range slices.SortedFunc(maps.Values(live), func(a, b groupRecord) int { return cmp.Compare(a.offset, b.offset) }) {
		switch _, found := list.find(g.name); {
		case g.name == "":
			list.keptAfter = g.after
		case found:
			list.duplicates = append(list.duplicates, g)
		default:
			list.groups = append(list.groups, g)
		}
	}
	return list, nil
}

func (t *transport) writeGroups(ctx context.Context, messages ...wire.Message) error {
	return t.write(ctx, t.groupsSpec(), wire.AllReplicas, messages...)
}

// commitFlag is a [group.CommitFlag] in the groups topic. Its key begins
// with a slash, as no topic's name does, so readGroups passes over it.
type commitFlag struct {
	transport *transport
	consumers string
}

func (f commitFlag) key() []byte { return []byte("/committed/" + f.consumers) }

func (f commitFlag) IsSet(ctx context.Context) (set bool, err error) {
	key := f.key()
	err = f.transport.scanTopic(ctx, f.transport.names.groups(), func(r wire.Record) error {
		if bytes.Equal(r.Key, key) {
			set = r.Value != nil
		}
		return nil
	})
	return set, err
}

func (f commitFlag) Set(ctx context.Context) error {
	if set, err := f.IsSet(ctx); set || err != nil {
		return err
	}
	return f.transport.writeGroups(ctx, wire.Message{Key: f.key(), Value: groupFormat.Append(nil, func(b []byte) []byte { return b })})
}
