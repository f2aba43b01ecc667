package redis

import (
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/limits"
)

// scanCount is how many of the database's keys one SCAN looks at.
const scanCount = 1000

// Topics scans each primary for meta keys, which every release keeps while a topic has a group or a message.
func (b *backend) Topics(ctx context.Context) ([]string, error) {
	return await(ctx, b, func() ([]string, error) {
		var mu sync.Mutex
		found := map[string]bool{} // SCAN may repeat a key
		scan := func(ctx context.Context, node goredis.Cmdable) error {
			keys := node.Scan(ctx, 0, keyPrefix(b.topics.namespace, "*")+"meta", scanCount).Iterator()
			for key := range keys.Vals(ctx) {
				topic := strings.TrimSuffix(strings.TrimPrefix(key, b.topics.namespace+":{"), "}:meta")
				if limits.CheckName("topic", topic) == nil {
					mu.Lock()
					found[topic] = true
					mu.Unlock()
				}
			}
			return keys.Err()
		}
		var err error
		if cluster, ok := b.client.(*goredis.ClusterClient); ok {
			err = cluster.ForEachMaster(ctx, func(ctx context.Context, node *goredis.Client) error { return scan(ctx, node) })
		} else {
			err = scan(ctx, b.client)
		}
		if err != nil {
			return nil, err
		}
		return slices.Collect(maps.Keys(found)), nil
	})
}

func (b *backend) Inspect(ctx context.Context, topic string) (driver.TopicState, error) {
	state, _, err := b.inspect(ctx, topic)
	return state, err
}

func (b *backend) Groups(ctx context.Context, topic string) (map[string]bool, error) {
	state, _, err := b.inspect(ctx, topic)
	if err != nil {
		return nil, err
	}
	paused := make(map[string]bool, len(state.Groups))
	for _, group := range state.Groups {
		paused[group.Name] = group.Paused
	}
	return paused, nil
}

// inspect also returns how many copies the topic has, in any state.
func (b *backend) inspect(ctx context.Context, topic string) (state driver.TopicState, copies int64, err error) {
	reply, err := b.run(ctx, inspectScript, topic, "", scriptArgs(0))
	if err != nil {
		return state, 0, err
	}
	counts, _ := reply.([]any)
	if len(counts) != 4 {
		return state, 0, errBadReply
	}
	state = driver.TopicState{Exists: numberAt(counts, 0) == 1, Kept: numberAt(counts, 1)}
	groups, _ := counts[3].([]any)
	for _, group := range groups {
		fields, _ := group.([]any)
		state.Groups = append(state.Groups, driver.GroupState{
			Name: textAt(fields, 0), Due: numberAt(fields, 1), Late: time.Duration(numberAt(fields, 2)) * time.Microsecond,
			Dead: numberAt(fields, 3), Consumers: int(numberAt(fields, 4)), Paused: numberAt(fields, 5) == 1,
		})
	}
	return state, numberAt(counts, 2), nil
}
