package rabbitmq

import (
	"bytes"
	"crypto/tls"
	"encoding/binary"
	"io"
	"net"
	"net/url"
	"regexp"
	"strings"
	"testing"

	"github.com/anydelay/anydelay/delay/driver"
)

// urlPosingAs returns a URL for the shared broker, without TLS, at which it gives another product and version.
func (r *fixture) urlPosingAs(product, version string) string {
	r.t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(r.t, err)
	r.t.Cleanup(func() { listener.Close() })
	serve := func(client net.Conn) {
		defer client.Close()
		server, err := tls.Dial("tcp", r.server.Addr(), r.server.TLSConfig())
		if err != nil {
			return
		}
		go func() {
			defer server.Close()
			_, _ = io.Copy(server, client)
		}()
		frame := make([]byte, 7)
		if _, err := io.ReadFull(server, frame); err != nil {
			return
		}
		if binary.BigEndian.Uint16(frame) == 1<<8 { // a method, and not the answer to another protocol
			frame = append(frame, make([]byte, binary.BigEndian.Uint32(frame[3:]))...)
			_, _ = io.ReadFull(server, frame[7:])
			frame = withProperty(withProperty(frame, "product", product), "version", version)
		}
		_, _ = io.Copy(client, io.MultiReader(bytes.NewReader(frame), server))
	}
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			go serve(client)
		}
	}()
	return r.editedURL(func(u *url.URL) {
		u.Scheme, u.Host, u.RawQuery = "amqp", listener.Addr().String(), "namespace="+string(r.names)
	})
}

// withProperty replaces a server property in the frame connection.start.
func withProperty(frame []byte, name, value string) []byte {
	const frameSize, tableSize = 3, 13
	at := bytes.Index(frame, []byte(string(rune(len(name)))+name+"S")) + len(name) + 2
	old := binary.BigEndian.Uint32(frame[at:])
	edited := append(append(bytes.Clone(frame[:at+4]), value...), frame[at+4+int(old):]...)
	for _, size := range [][]byte{edited[frameSize:], edited[tableSize:], edited[at:]} {
		binary.BigEndian.PutUint32(size, binary.BigEndian.Uint32(size)+uint32(len(value))-old)
	}
	return edited
}

// RabbitMQ 4.3.2 and later refuse a stream that has x-consumer-timeout.
func TestStreamsHaveNoConsumerTimeoutOn43(t *testing.T) {
	t.Parallel()
	r := newFixture(t, sharedBroker(t), newName())
	must(t, r.dial(r.urlPosingAs("RabbitMQ", "4.3.2")))
	r.join(succeed).stop()
	streams := regexp.MustCompile(string(r.names)+`:\S+\s+stream\s.*`).FindAllString(r.ctl("list_queues", "name", "type", "arguments"), -1)
	if len(streams) != 14 || strings.Contains(strings.Join(streams, ""), "x-consumer-timeout") {
		t.Errorf("the streams are %q", streams)
	}
	r.open().join(succeed) // which declares them again, as for the broker's own version
}

func TestLavinMQIsRefused(t *testing.T) {
	t.Parallel()
	r := newFixture(t, sharedBroker(t), sharedNamespace)
	wantError(t, r.dial(r.urlPosingAs("LavinMQ", "2.3.0")), driver.ErrRefused, "LavinMQ 2.3.0", "RabbitMQ")
}

func TestWrongSchemeGivesTheRightURL(t *testing.T) {
	t.Parallel()
	r := newFixture(t, sharedBroker(t), sharedNamespace)
	check := func(wrong, cause, right string) {
		t.Helper()
		err := r.dial(wrong)
		wantError(t, err, nil, cause, "use "+right)
		if strings.Contains(err.Error(), "p%40ss") || strings.Contains(err.Error(), brokerPassword) {
			t.Errorf("the password shows: %v", err)
		}
		if strings.HasPrefix(right, "amqp:") && strings.Contains(err.Error(), "cacertfile") {
			t.Errorf("the URL keeps a parameter that needs TLS: %v", err)
		}
	}
	check(r.editedURL(func(u *url.URL) { u.Scheme, u.RawQuery = "amqp", "" }), "serves TLS", "amqps://anydelay:")
	plain, err := url.Parse(r.urlPosingAs("RabbitMQ", "4.2.5"))
	must(t, err)
	check(r.editedURL(func(u *url.URL) { u.Host = plain.Host }), "does not serve TLS", "amqp://anydelay:")
}
