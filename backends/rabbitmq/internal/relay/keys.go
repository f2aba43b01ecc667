package relay

import (
	"context"
	"sync"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/topology"
)

// KeyChecker tells the routing keys of deleted groups from the others, for one pass. It is safe for concurrent use.
type KeyChecker struct {
	groups GroupLister

	mu   sync.Mutex
	live map[string]bool
}

// NewKeyChecker returns a checker that asks about each key once.
func NewKeyChecker(groups GroupLister) *KeyChecker {
	return &KeyChecker{groups: groups, live: map[string]bool{}}
}

// IsLive reports whether a key is a topic's, or that of a group which exists.
func (c *KeyChecker) IsLive(ctx context.Context, key string) (bool, error) {
	topic := topology.TopicOf(key)
	if key == topic {
		return true, nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, known := c.live[key]; !known {
		groups, err := c.groups(ctx, topic)
		if err != nil {
			return false, err
		}
		c.live[key] = false
		for _, g := range groups {
			c.live[g.RoutingKey()] = true
		}
	}
	return c.live[key], nil
}
