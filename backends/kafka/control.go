package kafka

import (
	"context"
	"strings"
	"time"

	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
	"github.com/anydelay/anydelay/internal/logengine/control"
	"github.com/anydelay/anydelay/internal/logengine/marks"
	"github.com/anydelay/anydelay/internal/shared/concur"
)

// pauseKeyPrefix begins with a slash, as no topic's name does, so readers of the groups pass over the pause log.
const pauseKeyPrefix = "/paused/"

// controlSpec returns the topic of a control log, and the prefix of its keys there.
func (t *transport) controlSpec(log control.Log) (spec topicSpec, keyPrefix string) {
	if log == control.PauseLog {
		return t.groupsSpec(), pauseKeyPrefix
	}
	return topicSpec{name: t.names.control(log), partitions: 1, retention: log.Retention, shortLived: true}, ""
}

// controlSpecs are not among the sharedSpecs, so that a namespace whose topics were made by hand works without them.
func (t *transport) controlSpecs() (specs []topicSpec) {
	for _, log := range control.OwnLogs() {
		spec, _ := t.controlSpec(log)
		specs = append(specs, spec)
	}
	return specs
}

func (t *transport) AppendControl(ctx context.Context, log control.Log, group string, record []byte) error {
	spec, keyPrefix := t.controlSpec(log)
	needed := t.controlSpecs()
	if log == control.PauseLog {
		needed = []topicSpec{spec} // a purge or a move may be the namespace's first use
	}
	if err := t.ensure(ctx, needed...); err != nil {
		return err
	}
	return t.write(ctx, spec, wire.AllReplicas, wire.Message{Key: []byte(keyPrefix + group), Value: record})
}

func (t *transport) FollowControl(log control.Log, since time.Time, sink control.Sink) control.Follower {
	spec, keyPrefix := t.controlSpec(log)
	following := marks.Following{Since: since, Sink: func(key string, _ int64, record []byte) bool {
		if group, ok := strings.CutPrefix(key, keyPrefix); ok {
			sink(group, record)
		}
		return true
	}}
	return controlFollower{&markFollower{Following: following, cluster: t.cluster, partition: wire.Partition{Topic: spec.name}, reading: concur.NewSemaphore(1)}}
}

// controlFollower is a [control.Follower]. It reads its partition as one of marks is read.
type controlFollower struct{ marks.Follower }

func (f controlFollower) Pushes() bool { return false }

func (f controlFollower) CatchUp(ctx context.Context) error {
	_, err := f.Check(ctx)
	return err
}
