package redis

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/anydelay/anydelay/delay/driver"
)

// The last parts of key names, in the order in which scripts/topic.lua takes them.
var (
	topicParts = []string{"meta", "scheduled", "payloads", "foreign", "producers", "timers", "versions", "letters", "redriven"}
	groupParts = []string{"queue", "claimed", "leases", "failures", "dead", "notes", "starts"}
)

// stampShards is SHARDS of scripts/stamps.lua.
const stampShards = 16

// withStamps adds the last parts of the keys that hold stamps.
func withStamps(parts ...string) []string {
	for shard := range stampShards {
		parts = append(parts, fmt.Sprintf("stamps:%d:0", shard), fmt.Sprintf("stamps:%d:1", shard))
	}
	return parts
}

// identityKey is the one key that belongs to no topic.
func identityKey(namespace string) string { return namespace + ":identity" }

// keyPrefix begins all of a topic's names. The braces put them on one cluster node.
func keyPrefix(namespace, topic string) string { return namespace + ":{" + topic + "}:" }

var groupEntry = regexp.MustCompile(`^([A-Za-z0-9._-]{1,64}):[0-9]{1,16}(:deleted)?$`)

// parseGroupList returns the names in a topic's stored list of groups.
func parseGroupList(list string) (names []string, ok bool) {
	if list == "" {
		return nil, true
	}
	for entry := range strings.SplitSeq(list, " ") {
		match := groupEntry.FindStringSubmatch(entry)
		if match == nil {
			return nil, false
		}
		names = append(names, match[1])
	}
	return names, true
}

// topicKeys is the keys that every script on a topic takes, as of one list of groups. It never changes.
type topicKeys struct {
	prefix    string
	groupList string
	groups    int
	names     []string
}

// with returns the names, followed by those that end in parts.
func (k *topicKeys) with(parts []string) []string {
	names := slices.Grow(slices.Clip(k.names), len(parts))
	for _, part := range parts {
		names = append(names, k.prefix+part)
	}
	return names
}

// batchSize is how many messages, up to most, one script may handle without blocking the server for long.
// It falls with the number of groups, since most scripts do some work for each message in each group.
func (k *topicKeys) batchSize(most int) int { return min(most, max(4000/max(k.groups, 1), 20)) }

// topicCache caches each topic's groups, and so its keys. Every script checks the list, so a missing or
// stale entry only costs one more round trip.
type topicCache struct {
	namespace string

	mu     sync.Mutex
	topics map[string]*topicKeys
}

const maxCachedTopics = 4096

func (c *topicCache) get(topic string) *topicKeys {
	c.mu.Lock()
	keys := c.topics[topic]
	c.mu.Unlock()
	if keys == nil {
		return c.store(topic, "", nil)
	}
	return keys
}

func (c *topicCache) update(topic, groupList string) (*topicKeys, error) {
	groups, ok := parseGroupList(groupList)
	if !ok {
		return nil, fmt.Errorf("%w: the list of groups in %smeta is damaged: %.200q",
			driver.ErrRefused, keyPrefix(c.namespace, topic), groupList)
	}
	return c.store(topic, groupList, groups), nil
}

func (c *topicCache) store(topic, groupList string, groups []string) *topicKeys {
	prefix := keyPrefix(c.namespace, topic)
	keys := &topicKeys{prefix: prefix, groupList: groupList, groups: len(groups)}
	for _, part := range topicParts {
		keys.names = append(keys.names, prefix+part)
	}
	for _, group := range groups {
		for _, part := range groupParts {
			keys.names = append(keys.names, prefix+"group:"+group+":"+part)
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.topics == nil || len(c.topics) >= maxCachedTopics {
		c.topics = map[string]*topicKeys{}
	}
	c.topics[topic] = keys
	return keys
}
