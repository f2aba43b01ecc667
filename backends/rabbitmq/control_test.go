package rabbitmq

import (
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/amqpconn"
	"github.com/anydelay/anydelay/internal/logengine/controltest"
)

func TestControl(t *testing.T) {
	t.Parallel()
	r := sharedFixture(t)
	conn, err := amqp.Dial(r.server.URL())
	must(t, err)
	must(t, conn.Close())
	controltest.Run(t, controltest.Broker{URL: r.url("relay", "off"), CountsReleases: amqpconn.ReleasedBefore(conn.Properties, 4, 3)})
}
