// Package wire sends requests to a Kafka cluster, in kafka-go's encodings.
//
// It stands in for kafka-go's Transport, Writer and Reader, which cannot interrupt
// a request, linger before they write, and skip lost records in silence. It runs
// no goroutine between calls.
package wire

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/segmentio/kafka-go/protocol"
	"github.com/segmentio/kafka-go/sasl"

	"github.com/anydelay/anydelay/delay/driver"
)

const (
	// RequestTimeout is how long a broker may be silent before its connection is replaced.
	RequestTimeout = 10 * time.Second

	// maxIdleConns has room for dozens of subscriptions, each with several requests under way.
	maxIdleConns = 256
	// maxIdleTime is below what brokers and load balancers allow.
	maxIdleTime = time.Minute
)

var errSilent = errors.New("no answer in time")

// Config says how to reach a cluster.
type Config struct {
	Addresses []string
	TLS       *tls.Config
	SASL      sasl.Mechanism
}

// Cluster is a pool of connections, and what is known of who leads what. It is safe for concurrent use.
type Cluster struct {
	config Config

	mu         sync.Mutex
	closed     bool
	idle       map[string][]*conn // by address, the most recently used last
	contacts   []string           // whom to ask for metadata, the likeliest to answer first
	brokers    int
	controller string
	topics     map[string]*Topic
}

// Connect returns once a broker has answered.
func Connect(ctx context.Context, config Config) (*Cluster, error) {
	c := &Cluster{config: config, contacts: slices.Clone(config.Addresses), idle: map[string][]*conn{}, topics: map[string]*Topic{}}
	if _, err := c.describe(ctx, []string{}, false); err != nil {
		c.Close()
		if config.SASL == nil && isHangUp(err) {
			err = fmt.Errorf("%w; if the broker expects a login, give a user, a password and the sasl parameter", err)
		}
		return nil, err
	}
	return c, nil
}

// Close closes the idle connections, and the others as their requests end.
func (c *Cluster) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed = true
	for address := range c.idle {
		c.dropIdle(address, len(c.idle[address]))
	}
}

// dropIdle closes the n connections to a broker that have been idle longest. It needs mu.
func (c *Cluster) dropIdle(address string, n int) {
	for _, cn := range c.idle[address][:n] {
		cn.close()
	}
	c.idle[address] = slices.Delete(c.idle[address], 0, n)
}

func (c *Cluster) takeIdle(address string) *conn {
	c.mu.Lock()
	defer c.mu.Unlock()
	for len(c.idle[address]) > 0 && time.Since(c.idle[address][0].idleSince) > maxIdleTime {
		c.dropIdle(address, 1)
	}
	idle := c.idle[address]
	if len(idle) == 0 {
		return nil
	}
	c.idle[address] = idle[:len(idle)-1]
	return idle[len(idle)-1]
}

func (c *Cluster) putIdle(address string, cn *conn) {
	c.mu.Lock()
	defer c.mu.Unlock()
	cn.idleSince = time.Now()
	c.idle[address] = append(c.idle[address], cn)
	if c.closed || len(c.idle[address]) > maxIdleConns {
		c.dropIdle(address, 1)
	}
}

// suspect gives up on a broker's other connections, which have most likely gone the way of the
// one that failed. It spares those that have been answered since a time: the broker is then
// only slow, and having to connect again would make more requests time out.
func (c *Cluster) suspect(address string, since time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if stale := slices.IndexFunc(c.idle[address], func(cn *conn) bool { return cn.idleSince.After(since) }); stale >= 0 {
		c.dropIdle(address, stale)
		return
	}
	c.dropIdle(address, len(c.idle[address]))
	if i := slices.Index(c.contacts, address); i >= 0 {
		c.contacts = append(slices.Delete(c.contacts, i, i+1), address)
	}
	for name, topic := range c.topics {
		if slices.Contains(topic.Leaders, address) {
			delete(c.topics, name)
		}
	}
}

// call makes one request of one broker, which may take wait longer than usual to answer it.
func call[R protocol.Message](ctx context.Context, c *Cluster, address string, request protocol.Message, wait time.Duration) (response R, err error) {
	if err := ctx.Err(); err != nil {
		return response, err
	}
	bounded, cancel := context.WithTimeoutCause(ctx, RequestTimeout+wait, errSilent)
	defer cancel()
	began := time.Now()
	cn := c.takeIdle(address)
	if cn == nil {
		cn, err = c.connect(bounded, address)
	}
	if err == nil {
		var message protocol.Message
		if message, err = cn.roundTrip(bounded, request); err == nil {
			c.putIdle(address, cn)
			response, _ = message.(R)
			return response, nil
		}
		cn.close()
	}
	switch {
	case bounded.Err() == nil:
		c.suspect(address, time.Now())
	case !errors.Is(ctx.Err(), context.Canceled):
		c.suspect(address, began.Add(time.Since(began)/2))
	}
	return response, fmt.Errorf("kafka broker %s: %w", address, err)
}

// callAny makes a request that any broker can answer, of one after another.
func callAny[R protocol.Message](ctx context.Context, c *Cluster, request protocol.Message) (response R, err error) {
	c.mu.Lock()
	contacts := slices.Clone(c.contacts)
	c.mu.Unlock()
	for _, address := range contacts {
		response, err = call[R](ctx, c, address, request, 0)
		if err == nil || ctx.Err() != nil || errors.Is(err, driver.ErrRefused) {
			break
		}
	}
	return response, err
}

func joinAddress(host string, port int32) string {
	return net.JoinHostPort(host, strconv.Itoa(int(port)))
}
