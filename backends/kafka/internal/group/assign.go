package group

import (
	"cmp"
	"encoding/binary"
	"maps"
	"slices"

	"github.com/segmentio/kafka-go/protocol"
	"github.com/segmentio/kafka-go/protocol/consumer"

	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
)

// Members speak Kafka's consumer protocol, so that the usual tools can show their lag.
const (
	protocolType    = "consumer"
	protocolName    = "anydelay-1"
	protocolVersion = 1
)

// The last byte of a subscription's user data.
const juniorRank, seniorRank, moverRank byte = 0, 1, 2

// subscription is what a member tells the group's leader when it joins.
type subscription struct {
	sizes map[string]int // how many partitions it has seen of each topic
	owned []wire.Partition
	seniority
	mover bool
}

// seniority keeps partitions from a process that may be in a crash loop. It is zero for a member that sends none.
type seniority struct {
	started int64 // in Unix milliseconds
	junior  bool
}

func (o subscription) encode() ([]byte, error) {
	s := consumer.Subscription{Version: protocolVersion, Topics: slices.Sorted(maps.Keys(o.sizes)), OwnedPartitions: pack(o.owned)}
	for _, topic := range s.Topics {
		s.UserData = binary.BigEndian.AppendUint32(s.UserData, uint32(o.sizes[topic]))
	}
	if o.started != 0 || o.mover {
		rank := seniorRank
		if o.mover {
			rank = moverRank
		} else if o.junior {
			rank = juniorRank
		}
		s.UserData = append(binary.BigEndian.AppendUint64(s.UserData, uint64(o.started)), rank)
	}
	return protocol.Marshal(protocolVersion, s)
}

func decodeSubscription(data []byte) (subscription, error) {
	var s consumer.Subscription
	if err := protocol.Unmarshal(data, protocolVersion, &s); err != nil {
		return subscription{}, err
	}
	o := subscription{sizes: map[string]int{}, owned: unpack(s.OwnedPartitions)}
	for i, topic := range s.Topics[:min(len(s.Topics), len(s.UserData)/4)] {
		o.sizes[topic] = int(binary.BigEndian.Uint32(s.UserData[4*i:]))
	}
	if rest := s.UserData[min(4*len(s.Topics), len(s.UserData)):]; len(rest) >= 9 {
		o.seniority = seniority{started: int64(binary.BigEndian.Uint64(rest)), junior: rest[8] == juniorRank}
		o.mover = rest[8] == moverRank
	}
	return o, nil
}

func encodeAssignment(partitions []wire.Partition) ([]byte, error) {
	return protocol.Marshal(protocolVersion, consumer.Assignment{Version: protocolVersion, AssignedPartitions: pack(partitions)})
}

func decodeAssignment(data []byte) ([]wire.Partition, error) {
	var a consumer.Assignment
	err := protocol.Unmarshal(data, protocolVersion, &a)
	return unpack(a.AssignedPartitions), err
}

func pack(partitions []wire.Partition) (packed []consumer.TopicPartition) {
	for topic, numbers := range wire.ByTopic(partitions) {
		packed = append(packed, consumer.TopicPartition{Topic: topic, Partitions: numbers})
	}
	return packed
}

func unpack(packed []consumer.TopicPartition) (partitions []wire.Partition) {
	for _, topic := range packed {
		for _, number := range topic.Partitions {
			partitions = append(partitions, wire.Partition{Topic: topic.Topic, Number: number})
		}
	}
	return partitions
}

// eligible returns those of the members that may have partitions: the movers, or else the seniors, or else the oldest.
func eligible(members []string, subscriptions map[string]subscription) []string {
	if movers := slices.DeleteFunc(slices.Clone(members), func(member string) bool { return !subscriptions[member].mover }); len(movers) > 0 {
		return movers
	}
	seniors := slices.DeleteFunc(slices.Clone(members), func(member string) bool { return subscriptions[member].junior })
	if len(seniors) > 0 || len(members) == 0 {
		return seniors
	}
	return []string{slices.MinFunc(members, func(a, b string) int { return cmp.Compare(subscriptions[a].started, subscriptions[b].started) })}
}

// assign is a cooperative sticky assignor. It spreads each topic that any member has seen evenly over the
// eligible members, and moves as few partitions as it can. One that must move is assigned to nobody: its
// owner hands it over and joins again, and the next round finds it free.
func assign(subscriptions map[string]subscription) map[string][]wire.Partition {
	members := slices.Sorted(maps.Keys(subscriptions))
	sizes, owners := map[string]int{}, map[wire.Partition]string{}
	for _, member := range members {
		for topic, size := range subscriptions[member].sizes {
			sizes[topic] = max(sizes[topic], size)
		}
		for _, p := range subscriptions[member].owned {
			owners[p] = member
		}
	}

	members = eligible(members, subscriptions)
	assigned := map[string][]wire.Partition{}
	for _, topic := range slices.Sorted(maps.Keys(sizes)) {
		each, extras := sizes[topic]/len(members), sizes[topic]%len(members)
		counts := map[string]int{}
		var free []wire.Partition
		for number := range int32(sizes[topic]) {
			p := wire.Partition{Topic: topic, Number: number}
			switch owner, owned := owners[p]; {
			case !owned:
				free = append(free, p)
			case !slices.Contains(members, owner):
			case counts[owner] < each || counts[owner] == each && extras > 0:
				if counts[owner] == each {
					extras--
				}
				counts[owner]++
				assigned[owner] = append(assigned[owner], p)
			}
		}
		for _, p := range free {
			idlest := slices.MinFunc(members, func(a, b string) int {
				return cmp.Or(cmp.Compare(counts[a], counts[b]), cmp.Compare(len(assigned[a]), len(assigned[b])))
			})
			counts[idlest]++
			assigned[idlest] = append(assigned[idlest], p)
		}
	}
	return assigned
}
