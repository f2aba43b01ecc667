package consume

import (
	"context"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/anydelay/anydelay/backends/rabbitmq/internal/amqpconn"
	"github.com/anydelay/anydelay/backends/rabbitmq/internal/topology"
	"github.com/anydelay/anydelay/internal/logengine/marks"
)

const (
	offsetHeader = "x-stream-offset"

	// streamPrefetch is the most records that a stream's consumer has unacknowledged.
	streamPrefetch = 1024
)

// visitor takes a stream's record, and reports whether it wants more.
type visitor = func(offset int64, record []byte) bool

// labelVisitor is a visitor for the records of any label.
type labelVisitor = func(label string, offset int64, record []byte) bool

func only(topic string, visit visitor) labelVisitor {
	return func(label string, offset int64, record []byte) bool { return label != topic || visit(offset, record) }
}

// streamArgs asks for the records with those labels, or for all if there are none.
func streamArgs(from marks.Position, labels []any) amqp.Table {
	args := amqp.Table{offsetHeader: from.Offset}
	if len(labels) > 0 {
		args["x-stream-filter"] = labels
	}
	if !from.Time.IsZero() {
		args[offsetHeader] = from.Time
	}
	return args
}

func offsetOf(d *amqp.Delivery) int64 {
	offset, _ := d.Headers[offsetHeader].(int64)
	return offset
}

func labelOf(d *amqp.Delivery) string {
	label, _ := d.Headers[topology.LabelHeader].(string)
	return label
}

// ScanStream visits a topic's records up to the stream's end, and returns the offset
// to go on from, or 0 if visit stopped it. It writes nothing, so it works
// during an alarm and leaves nothing behind in streams that are kept for years.
func ScanStream(ctx context.Context, ns *topology.Namespace, conn *amqpconn.Conn, stream, topic string, from marks.Position, visit visitor) (int64, error) {
	return scanLabels(ctx, ns, conn, stream, []any{topic}, from, streamPrefetch, only(topic, visit))
}

// ScanAll is ScanStream for the records of every label.
func ScanAll(ctx context.Context, ns *topology.Namespace, conn *amqpconn.Conn, stream string, visit labelVisitor) error {
	_, err := scanLabels(ctx, ns, conn, stream, nil, marks.Position{}, streamPrefetch, visit)
	return err
}

// scanLabels is ScanStream for several labels, or for all, a page of records at a time. It visits some records of other labels too.
//
// Far from the end it reads several pages at once, each on a channel of its own. One process of the broker does all
// of a channel's work, so a lone reader gets too small a share of a busy broker to keep up with many writers.
func scanLabels(ctx context.Context, ns *topology.Namespace, conn *amqpconn.Conn, stream string, labels []any, from marks.Position, page int, visit labelVisitor) (int64, error) {
	reader := pageReader{ns: ns, conn: conn, stream: stream, labels: labels}
	defer reader.close()
	for pages := []streamPage{{from: from, size: page}}; ; {
		if err := reader.read(ctx, pages); err != nil {
			return 0, err
		}
		var last *streamPage
		for i := range pages {
			if pages[i].from.Offset > from.Offset {
				break // the page before it ended sooner than expected
			}
			last = &pages[i]
			for _, r := range last.records {
				if r.offset < from.Offset && i > 0 {
					continue
				}
				if !visit(r.label, r.offset, r.data) {
					return 0, nil
				}
				from = marks.Position{Offset: r.offset + 1}
			}
			if len(last.records) < last.size {
				return max(from.Offset, last.end), nil
			}
		}
		pages = last.following(from.Offset, page)
	}
}
