package rabbitmq

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/amqpconn"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/consume"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/topology"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/logengine/marks"
	"github.com/anydelay/anydelay/internal/shared/limits"
)

const (
	groupEventVersion = 1
	groupCreated      = "created"
	groupDeleted      = "deleted"
)

// groupEvent is a record of the groups stream, which exists because AMQP cannot list queues.
type groupEvent struct {
	Version int    `json:"version"`
	Group   string `json:"group"`
	Change  string `json:"change"`
	// Time is in Unix milliseconds. The first release writes none.
	Time int64 `json:"time,omitempty"`
}

func decodeGroupEvent(data []byte) (groupEvent, error) {
	var versioned struct {
		Version int `json:"version"`
	}
	if json.Unmarshal(data, &versioned) == nil && versioned.Version > groupEventVersion {
		return groupEvent{}, fmt.Errorf("a record of the groups has version %d: %w", versioned.Version, envelope.ErrNewer)
	}
	var e groupEvent
	err := json.Unmarshal(data, &e)
	if err != nil || e.Version != groupEventVersion || e.Change != groupCreated && e.Change != groupDeleted || limits.CheckName("group", e.Group) != nil {
		return groupEvent{}, envelope.ErrDamaged
	}
	return e, nil
}

// readGroupList replays a topic's events. All clients read them in the same
// order, so they agree on each group's generation, and on which group was first.
func (t *transport) readGroupList(ctx context.Context, topic string) (map[string]topology.Group, error) {
	conn, err := t.ns.Connect(ctx, t.ns.Client.Consuming)
	if err != nil {
		return nil, err
	}
	stream, groups, deletions := t.ns.Groups(), map[string]topology.Group{}, map[string]int{}
	var lastDeletion int64
	var newer error
	_, err = consume.ScanStream(ctx, t.ns, conn, stream, topic, marks.Position{}, func(offset int64, record []byte) bool {
		e, err := decodeGroupEvent(record)
		switch _, exists := groups[e.Group]; {
		case errors.Is(err, envelope.ErrNewer):
			newer = err
		case err != nil:
			t.ns.Logger.Error("skipped a damaged or foreign record", "stream", stream, "offset", offset)
		case e.Change == groupCreated && !exists:
			g := topology.Group{Topic: topic, Name: e.Group, Generation: deletions[e.Group], First: len(groups) == 0}
			if g.First {
				e.Time = min(e.Time, lastDeletion) // it also gets what was kept
			}
			g.Since = time.UnixMilli(e.Time)
			groups[e.Group] = g
		case e.Change == groupDeleted && exists:
			delete(groups, e.Group)
			deletions[e.Group]++
			lastDeletion = e.Time
		}
		return newer == nil
	})
	if amqpconn.IsNotFound(err) {
		return groups, t.ns.RestoreGroupsStream(ctx, conn)
	}
	return groups, errors.Join(err, newer)
}

func (t *transport) appendGroupEvent(ctx context.Context, topic, name, change string, at int64) error {
	record, err := json.Marshal(groupEvent{Version: groupEventVersion, Group: name, Change: change, Time: at})
	if err != nil {
		return err
	}
	return t.ns.AppendToStream(ctx, t.ns.Client.Publishing, t.ns.Groups(), topic, record)
}
