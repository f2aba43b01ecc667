package topology

import (
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/amqpconn"
)

// OpenInbox consumes a new queue, which gets what ToInboxes addresses to the key. The broker deletes it with the channel.
func (n Names) OpenInbox(ch *amqpconn.Channel, id, key string) (amqpconn.Consumer, error) {
	queue := n.inbox(id)
	if _, err := ch.QueueDeclare(queue, false, true, true, false, amqp.Table{amqp.QueueTypeArg: amqp.QueueTypeClassic}); err != nil {
		return amqpconn.Consumer{}, err
	}
	// The broker deletes the queue only once it has had a consumer, so that comes before what else may fail.
	consumer, err := ch.StartAutoAckConsumer(queue)
	if err != nil {
		return amqpconn.Consumer{}, err
	}
	return consumer, ch.QueueBind(queue, n.inbox(key), n.direct(), false, nil)
}

// ToInboxes addresses a message to the inboxes with a key, if there are any.
func (n Names) ToInboxes(key string, body []byte) amqpconn.Message {
	return amqpconn.Message{Exchange: n.direct(), Key: n.inbox(key), Body: body, NotMandatory: true}
}
