package consume

import (
	"context"
	"math/rand/v2"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/amqpconn"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/topology"
	"github.com/anydelay/anydelay/internal/logengine/marks"
)

// marksPage keeps a first page of timers' marks near scanBytes, even if each record has those of a whole batch.
func marksPage(tier int) int {
	if tier == marks.TimerTier {
		return 128
	}
	return streamPrefetch
}

// MarkLog returns a topic's marks.
func MarkLog(packer *Packer, topic string) marks.Log { return markLog{packer.ns, packer, topic} }

type markLog struct {
	ns     *topology.Namespace
	packer *Packer
	topic  string
}

func (l markLog) Append(ctx context.Context, tier int, record []byte) error {
	if _, err := l.ns.ConnectForMarks(ctx, l.ns.Client.Publishing); err != nil {
		return err
	}
	err := l.ns.AppendToStream(ctx, l.ns.Client.Publishing, l.ns.Marks(tier), l.topic, record)
	if err == nil && len(record) < smallRecordBytes && rand.N(packEvery) == 0 { // by chance, so that clients need no common count
		l.packer.start(l, tier)
	}
	return err
}

func (l markLog) Read(ctx context.Context, tier int, from marks.Position, visit visitor) (int64, error) {
	return (&packedRead{log: l, tier: tier, visit: visit, next: from}).run(ctx)
}

// scan is Read without packs.
func (l markLog) scan(ctx context.Context, tier int, from marks.Position, visit visitor) (int64, error) {
	return scanMarks(ctx, l.ns, tier, []any{l.topic}, from, marksPage(tier), only(l.topic, visit))
}

func scanMarks(ctx context.Context, ns *topology.Namespace, tier int, labels []any, from marks.Position, page int, visit labelVisitor) (int64, error) {
	conn, err := ns.ConnectForMarks(ctx, ns.Client.Consuming)
	if err != nil {
		return 0, err
	}
	next, err := scanLabels(ctx, ns, conn, ns.Marks(tier), labels, from, page, visit)
	if amqpconn.IsNotFound(err) {
		conn.ForgetDeclarations()
	}
	return next, err
}
