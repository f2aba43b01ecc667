package wire

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/segmentio/kafka-go/protocol"
	"github.com/segmentio/kafka-go/protocol/apiversions"

	"github.com/anydelay/anydelay/delay/driver"
)

type versionRange struct{ least, most int16 }

// versions are those of each request that this client supports.
var versions = map[protocol.ApiKey]versionRange{
	protocol.ApiVersions:      {0, 0},
	protocol.SaslHandshake:    {1, 1},
	protocol.SaslAuthenticate: {0, 1},
	protocol.Metadata:         {7, 8},
	protocol.InitProducerId:   {0, 1},
	protocol.Produce:          {7, 8},
	protocol.Fetch:            {11, 11},
	protocol.ListOffsets:      {4, 5},
	protocol.CreateTopics:     {4, 4},
	protocol.DeleteTopics:     {1, 3},
	protocol.DescribeConfigs:  {1, 2},
	protocol.FindCoordinator:  {1, 2},
	protocol.JoinGroup:        {2, 5},
	protocol.SyncGroup:        {1, 3},
	protocol.Heartbeat:        {0, 0}, // kafka-go misreads the error code of later ones
	protocol.LeaveGroup:       {0, 0}, // likewise
	protocol.OffsetCommit:     {2, 4}, // the last that lets offsets outlive offsets.retention.minutes
	protocol.OffsetFetch:      {3, 5},
	protocol.DescribeGroups:   {0, 4},
	protocol.DeleteGroups:     {0, 1},
}

// errUnsupported marks a request of which the broker has no version that this client supports.
var errUnsupported = errors.New("the broker has no usable version")

// readVersions asks which versions the broker supports, and refuses one that is too old.
func (c *conn) readVersions(ctx context.Context) error {
	response, err := c.roundTrip(ctx, &apiversions.Request{})
	if err != nil {
		return err
	}
	c.offered = map[protocol.ApiKey]versionRange{}
	for _, api := range response.(*apiversions.Response).ApiKeys {
		key := protocol.ApiKey(api.ApiKey)
		c.offered[key] = versionRange{api.MinVersion, api.MaxVersion}
		if supported := versions[key]; api.MaxVersion < supported.least {
			err = cmp.Or(err, unsupported(key, supported, c.offered[key]))
		}
	}
	return err
}

// negotiate returns the highest version of a request that both sides support.
func (c *conn) negotiate(key protocol.ApiKey) (int16, error) {
	supported := versions[key]
	offered, listed := c.offered[key]
	switch version := min(supported.most, offered.most); {
	case !listed && key == protocol.InitProducerId:
		return 0, fmt.Errorf("%w: %w of the %s request", driver.ErrRefused, errUnsupported, key)
	case !listed: // some proxies answer requests that they do not list
		return supported.most, nil
	case version < max(supported.least, offered.least):
		return 0, unsupported(key, supported, offered)
	default:
		return version, nil
	}
}

func unsupported(key protocol.ApiKey, supported, offered versionRange) error {
	advice := "use Kafka 2.4 or later"
	if offered.least > supported.most {
		advice = "use a later anydelay"
	}
	return fmt.Errorf("%w: %w of the %s request: it has %d to %d, and this client %d to %d; %s",
		driver.ErrRefused, errUnsupported, key, offered.least, offered.most, supported.least, supported.most, advice)
}
