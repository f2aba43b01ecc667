package redis

import (
	"cmp"
	"context"

	goredis "github.com/redis/go-redis/v9"

	"github.com/anydelay/anydelay/delay/driver"
)

var _ driver.Housekeeper = (*backend)(nil)

// Describe asks one primary, also of a cluster.
func (b *backend) Describe(ctx context.Context) (driver.Description, error) {
	return await(ctx, b, func() (d driver.Description, err error) {
		node := b.client
		if cluster, ok := node.(*goredis.ClusterClient); ok {
			if node, err = cluster.MasterForKey(ctx, b.topics.namespace); err != nil {
				return d, err
			}
		}
		text, infoErr := node.Info(ctx).Result()
		config, configErr := node.ConfigGet(ctx, "appendfsync").Result()
		for _, err := range []error{infoErr, configErr} {
			if err != nil && !isReply(err) {
				return d, err
			}
		}
		return describe(parseInfo(text), config["appendfsync"]), nil
	})
}

func describe(info map[string]string, appendfsync string) driver.Description {
	d := driver.Description{Product: "Redis", Version: cmp.Or(info["valkey_version"], info["redis_version"])}
	if info["valkey_version"] != "" {
		d.Product = "Valkey"
	}
	for _, setting := range []driver.Setting{
		{Name: "appendonly", Value: map[string]string{"0": "no", "1": "yes"}[info["aof_enabled"]]},
		{Name: "appendfsync", Value: appendfsync},
		{Name: "maxmemory-policy", Value: info["maxmemory_policy"]},
		{Name: "replicas", Value: info["connected_slaves"]},
	} {
		if setting.Value != "" {
			d.Durability = append(d.Durability, setting)
		}
	}
	return d
}

// RemoveNamespace needs no SCAN, since a topic's list of groups gives all its keys.
func (b *backend) RemoveNamespace(ctx context.Context, used driver.Usage) error {
	for _, topic := range used.Topics {
		if _, err := b.run(ctx, dropTopicScript, topic, "", scriptArgs(0)); err != nil {
			return err
		}
	}
	_, err := await(ctx, b, func() (int64, error) { return b.client.Del(ctx, identityKey(b.topics.namespace)).Result() })
	return err
}
