package wire

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol"
	"github.com/segmentio/kafka-go/protocol/deletegroups"
	"github.com/segmentio/kafka-go/protocol/describegroups"
	"github.com/segmentio/kafka-go/protocol/findcoordinator"
	"github.com/segmentio/kafka-go/protocol/heartbeat"
	"github.com/segmentio/kafka-go/protocol/joingroup"
	"github.com/segmentio/kafka-go/protocol/leavegroup"
	"github.com/segmentio/kafka-go/protocol/offsetcommit"
	"github.com/segmentio/kafka-go/protocol/offsetfetch"
	"github.com/segmentio/kafka-go/protocol/syncgroup"

	"github.com/anydelay/anydelay/internal/shared/limits"
)

// Coordinator makes one consumer group's requests. It is safe for concurrent use.
type Coordinator struct {
	cluster *Cluster
	group   string
	address atomic.Pointer[string]
}

// Coordinator returns a client of a group's coordinator, which it finds when first needed.
func (c *Cluster) Coordinator(group string) *Coordinator {
	return &Coordinator{cluster: c, group: group}
}

// Identity is a member's ID and its group's generation.
type Identity struct {
	Member     string
	Generation int32
}

// NoMember commits to a group that has no members.
var NoMember = Identity{Generation: -1}

// callCoordinator sends a request, and retries if the coordinator has moved. The operation is
// that of the ACL which the request needs, and code extracts the error code from its response.
func callCoordinator[R protocol.Message](ctx context.Context, co *Coordinator, operation string, request protocol.Message, wait time.Duration, code func(R) int16) (response R, err error) {
	err = retryLeaderChange(ctx, func() error {
		address, err := co.find(ctx)
		if err != nil {
			return err
		}
		if response, err = call[R](ctx, co.cluster, address, request, wait); err != nil {
			co.address.Store(nil)
			return err
		}
		if err = codeError(code(response), operation, "group", co.group); IsLeaderChange(err) {
			co.address.Store(nil)
		}
		return err
	})
	return response, err
}

func (co *Coordinator) find(ctx context.Context) (string, error) {
	if known := co.address.Load(); known != nil {
		return *known, nil
	}
	response, err := callAny[*findcoordinator.Response](ctx, co.cluster, &findcoordinator.Request{Key: co.group})
	if err != nil {
		return "", err
	}
	if err := codeError(response.ErrorCode, "Read", "group", co.group); err != nil {
		return "", err
	}
	address := joinAddress(response.Host, response.Port)
	co.address.Store(&address)
	return address, nil
}

// Join waits for a generation to form. With [kafka.MemberIDRequired] it returns a response too.
// The member's client ID is the cluster's, followed by the suffix.
func (co *Coordinator) Join(ctx context.Context, suffix string, request *joingroup.Request) (*joingroup.Response, error) {
	request.GroupID = co.group
	wait := time.Duration(request.RebalanceTimeoutMS) * time.Millisecond
	return callCoordinator(ctx, co, "Read", suffixedRequest{request, suffix}, wait, func(r *joingroup.Response) int16 { return r.ErrorCode })
}

// Sync returns the member's assignment. The leader gives everyone's.
func (co *Coordinator) Sync(ctx context.Context, id Identity, assignments []syncgroup.RequestAssignment) ([]byte, error) {
	request := &syncgroup.Request{GroupID: co.group, MemberID: id.Member, GenerationID: id.Generation, Assignments: assignments}
	response, err := callCoordinator(ctx, co, "Read", request, 0, func(r *syncgroup.Response) int16 { return r.ErrorCode })
	if err != nil {
		return nil, err
	}
	return response.Assignments, nil
}

// Heartbeat keeps a member in its group.
func (co *Coordinator) Heartbeat(ctx context.Context, id Identity) error {
	request := &heartbeat.Request{GroupID: co.group, MemberID: id.Member, GenerationID: id.Generation}
	_, err := callCoordinator(ctx, co, "Read", request, 0, func(r *heartbeat.Response) int16 { return r.ErrorCode })
	return err
}

// Leave takes a member out of its group. One that is already out is no error.
func (co *Coordinator) Leave(ctx context.Context, member string) error {
	_, err := co.Evict(ctx, member)
	return err
}

// Evict is Leave, and reports whether the member was in the group.
func (co *Coordinator) Evict(ctx context.Context, member string) (bool, error) {
	request := &leavegroup.Request{GroupID: co.group, MemberID: member}
	_, err := callCoordinator(ctx, co, "Read", request, 0, func(r *leavegroup.Response) int16 { return r.ErrorCode })
	return err == nil, Ignore(err, kafka.UnknownMemberId)
}

// ClientIDs returns the client ID of each member. A group that does not exist has none.
func (co *Coordinator) ClientIDs(ctx context.Context) (ids []string, err error) {
	response, err := callCoordinator(ctx, co, "Describe", &describegroups.Request{Groups: []string{co.group}}, 0, func(r *describegroups.Response) (code int16) {
		for _, group := range r.Groups {
			code = group.ErrorCode
		}
		return code
	})
	if err != nil {
		return nil, Ignore(err, kafka.GroupIdNotFound)
	}
	for _, group := range response.Groups {
		for _, member := range group.Members {
			ids = append(ids, member.ClientID)
		}
	}
	return ids, nil
}

// Delete removes the group and its offsets. One that does not exist is no error.
func (co *Coordinator) Delete(ctx context.Context) error {
	_, err := callCoordinator(ctx, co, "Delete", &deletegroups.Request{GroupIDs: []string{co.group}}, 0, func(r *deletegroups.Response) (code int16) {
		for _, group := range r.Responses {
			code = group.ErrorCode
		}
		return code
	})
	return Ignore(err, kafka.GroupIdNotFound)
}

// Commit is a group's committed offset in a partition.
type Commit struct {
	Offset   int64
	Metadata string
}

// Commit stores offsets for ten years, however long the group is idle.
// It skips a partition that has been deleted.
func (co *Coordinator) Commit(ctx context.Context, id Identity, commits map[Partition]Commit) error {
	request := &offsetcommit.Request{GroupID: co.group, MemberID: id.Member, GenerationID: id.Generation, RetentionTimeMs: limits.Delay.Milliseconds()}
	for topic, numbers := range ByTopic(slices.Collect(maps.Keys(commits))) {
		part := offsetcommit.RequestTopic{Name: topic}
		for _, number := range numbers {
			commit := commits[Partition{topic, number}]
			part.Partitions = append(part.Partitions,
				offsetcommit.RequestPartition{PartitionIndex: number, CommittedOffset: commit.Offset, CommittedMetadata: commit.Metadata})
		}
		request.Topics = append(request.Topics, part)
	}
	var refusal error
	_, err := callCoordinator(ctx, co, "Read", request, 0, func(r *offsetcommit.Response) (code int16) {
		for _, topic := range r.Topics {
			for _, p := range topic.Partitions {
				switch kafka.Error(p.ErrorCode) {
				case kafka.UnknownTopicOrPartition:
				case kafka.TopicAuthorizationFailed:
					refusal = codeError(p.ErrorCode, "Read", "topic", topic.Name)
				default:
					code = cmp.Or(code, p.ErrorCode)
				}
			}
		}
		return code
	})
	return cmp.Or(err, refusal)
}

// Committed returns the commits of those partitions that have one.
func (co *Coordinator) Committed(ctx context.Context, partitions ...Partition) (map[Partition]Commit, error) {
	if len(partitions) == 0 {
		return map[Partition]Commit{}, nil
	}
	request := &offsetfetch.Request{GroupID: co.group}
	for topic, numbers := range ByTopic(partitions) {
		request.Topics = append(request.Topics, offsetfetch.RequestTopic{Name: topic, PartitionIndexes: numbers})
	}
	return co.fetchCommits(ctx, request)
}

// AllCommitted returns every commit of the group.
func (co *Coordinator) AllCommitted(ctx context.Context) (map[Partition]Commit, error) {
	return co.fetchCommits(ctx, &offsetfetch.Request{GroupID: co.group})
}

func (co *Coordinator) fetchCommits(ctx context.Context, request *offsetfetch.Request) (map[Partition]Commit, error) {
	commits := map[Partition]Commit{}
	response, err := callCoordinator(ctx, co, "Describe", request, 0, func(r *offsetfetch.Response) int16 { return r.ErrorCode })
	if err != nil {
		return nil, err
	}
	for _, topic := range response.Topics {
		for _, p := range topic.Partitions {
			if err := codeError(p.ErrorCode, "Describe", "topic", topic.Name); err != nil {
				return nil, err
			}
			if p.CommittedOffset >= 0 {
				commits[Partition{topic.Name, p.PartitionIndex}] = Commit{p.CommittedOffset, p.Metadata}
			}
		}
	}
	return commits, nil
}
