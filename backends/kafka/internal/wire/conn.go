package wire

import (
	"bufio"
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"strconv"
	"time"

	"github.com/segmentio/kafka-go/protocol"
	"github.com/segmentio/kafka-go/protocol/rawproduce"
	"github.com/segmentio/kafka-go/sasl"
)

const connectTimeout = 5 * time.Second

var errNotKafka = errors.New("the answer is not Kafka's; check the port, and set tls=on if the broker expects TLS")

// conn has at most one request, or batch of heartbeats, under way. After an error it is of no further use.
type conn struct {
	net.Conn
	socket   net.Conn // beneath TLS, whose Close would wait for a silent broker
	reader   *bufio.Reader
	clientID string
	offered  map[protocol.ApiKey]versionRange
	requests int32

	idleSince      time.Time
	throttledUntil time.Time // by a quota
	expires        time.Time // zero unless its SASL session does
	// oneWay connections carry only writes with acks=0, since the broker can throttle them without saying so.
	oneWay bool
}

func (c *Cluster) connect(ctx context.Context, address string) (*conn, error) {
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	cn, err := c.dial(ctx, address, c.config.TLS)
	if err != nil || c.config.SASL == nil {
		return cn, err
	}
	host, port, _ := net.SplitHostPort(address)
	number, _ := strconv.Atoi(port)
	if err := c.logIn(sasl.WithMetadata(ctx, &sasl.Metadata{Host: host, Port: number}), cn); err != nil {
		cn.close()
		return nil, err
	}
	return cn, nil
}

// dial returns a connection that has yet to log in.
func (c *Cluster) dial(ctx context.Context, address string, config *tls.Config) (*conn, error) {
	socket, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	cn := &conn{Conn: socket, socket: socket, clientID: c.config.ClientID}
	if config != nil {
		if config = config.Clone(); config.ServerName == "" {
			config.ServerName, _, _ = net.SplitHostPort(address)
		}
		secure := tls.Client(socket, config)
		if err := secure.HandshakeContext(ctx); err != nil {
			cn.close()
			return nil, fmt.Errorf("TLS handshake (check tls and tls_ca): %w", explainEarlyDisconnect(err))
		}
		cn.Conn = secure
	}
	cn.reader = bufio.NewReader(cn.Conn)
	if err := cn.readVersions(ctx); err != nil {
		cn.close()
		return nil, explainEarlyDisconnect(err)
	}
	return cn, nil
}

func explainEarlyDisconnect(err error) error {
	if !isDisconnect(err) {
		return err
	}
	return fmt.Errorf("%w; the broker closed a new connection, as it does while it stops, or at a limit such as max.connections.per.ip", err)
}

func (c *conn) close() { _ = c.socket.Close() }

// roundTrip returns no response to a write that asks for no acknowledgement.
func (c *conn) roundTrip(ctx context.Context, request protocol.Message) (protocol.Message, error) {
	stop := context.AfterFunc(ctx, c.close)
	response, err := c.exchange(request)
	if !stop() {
		return nil, context.Cause(ctx)
	}
	return response, err
}

// suffixedRequest is sent with a suffix to the client ID.
type suffixedRequest struct {
	protocol.Message
	suffix string
}

func (c *conn) exchange(request protocol.Message) (protocol.Message, error) {
	version, err := c.negotiate(request.ApiKey())
	if err != nil {
		return nil, err
	}
	if batch, ok := request.(*heartbeatBatch); ok {
		return batch, c.exchangeHeartbeats(batch, version)
	}
	clientID := c.clientID
	if suffixed, ok := request.(suffixedRequest); ok {
		request, clientID = suffixed.Message, clientID+suffixed.suffix
	}
	c.requests++
	if err := protocol.WriteRequest(c.Conn, version, c.requests, clientID, request); err != nil || isOneWay(request) {
		return nil, err
	}

	const tlsAlert = 0x15
	head, err := c.reader.Peek(8)
	switch {
	case len(head) > 0 && head[0] == tlsAlert, err == nil && int32(binary.BigEndian.Uint32(head[4:])) != c.requests:
		return nil, errNotKafka
	case err != nil:
		return nil, fmt.Errorf("the connection ended: %w", err)
	case request.ApiKey() == protocol.Fetch:
		return readFetchResponse(c.reader)
	}
	_, response, err := protocol.ReadResponse(c.reader, request.ApiKey(), version)
	return response, err
}

// isOneWay reports whether a request gets no response.
func isOneWay(request protocol.Message) bool {
	write, ok := request.(*rawproduce.Request)
	return ok && !write.HasResponse()
}
