package logengine

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine/marks"
)

const (
	// exportHorizon is how far ahead a record must be for its removal's mark to be stored before any consumer has it.
	exportHorizon = 20 * time.Second
	// exportMarksAge is how old a reading of the marks may be to serve a batch.
	exportMarksAge = time.Second
	// persistentFailures is how many suggest that a record's retries will stay within the horizon.
	persistentFailures = 3
)

// topicExport is one topic's part of an [export].
type topicExport struct {
	export *export
	view   *topicView

	mu   sync.Mutex // guards the rest, and the view but for its withdrawals
	left int64
	// seen has the removal IDs of the records that were counted or are being taken, since a pass may meet each several times.
	seen map[driver.ID]bool
	// removals are those of seen whose marks are stored, oldest first. They are forgotten once the view has read those.
	removals []removal
	// recurring says, by group, when the last of its records comes due that may never be beyond the horizon.
	recurring map[string]time.Time
}

type removal struct {
	ids    []driver.ID
	stored time.Time
}

func (x *export) newTopicExport(topic string) *topicExport {
	return &topicExport{export: x, view: x.backend.newTopicView(topic), seen: map[driver.ID]bool{}, recurring: map[string]time.Time{}}
}

// marksAge lets no reading serve that is from before the pass, and so may lack the last one's removals.
func (t *topicExport) marksAge() time.Duration {
	return min(exportMarksAge, time.Since(t.export.began))
}

// takeScanned takes the records that are beyond the horizon and, if they are swept, the overdue ones.
// It counts the others as left, and returns those that were withdrawn or are now.
func (t *topicExport) takeScanned(ctx context.Context, scanned []*scannedRecord, swept bool) (gone []*scannedRecord, err error) {
	chosen, gone, checked, err := t.choose(ctx, scanned, swept)
	if err != nil {
		return nil, err
	}
	items, ids := make([]driver.Item, len(chosen)), make([]driver.ID, len(chosen))
	for i, r := range chosen {
		items[i], ids[i] = r.Item(r.group), r.Removal().ID
	}
	topic := t.view.topic
	return append(gone, chosen...), t.export.takeItems(ctx, topic, checked, items, func(from, to int) error {
		// The other broker has them now, so a pass that has failed elsewhere still removes these.
		ctx, cancel := finishContext(ctx)
		defer cancel()
		if err := marks.Cancel(ctx, t.view.transport.Marks(topic), ids[from:to]); err != nil {
			return err
		}
		t.mu.Lock()
		defer t.mu.Unlock()
		t.removals = append(t.removals, removal{ids[from:to], time.Now()})
		return nil
	})
}

func (t *topicExport) choose(ctx context.Context, scanned []*scannedRecord, swept bool) (chosen, gone []*scannedRecord, checked time.Time, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	// What is this near is only counted. If it has run and been snoozed again meanwhile,
	// it must count for its successor, which the scan may have missed.
	for _, r := range scanned {
		if !swept && time.Until(r.At) < exportHorizon {
			r.ForgetSnooze()
		}
	}
	// Readings of the upper tiers can be older than checked says, but only for a batch that is wholly within the horizon.
	standing, gone, checked, err := t.view.standing(ctx, scanned, t.marksAge())
	for err == nil && len(t.removals) > 0 && t.removals[0].stored.Before(checked) {
		for _, id := range t.removals[0].ids {
			delete(t.seen, id)
		}
		t.removals = t.removals[1:]
	}
	now := time.Now()
	return slices.DeleteFunc(standing, func(r *scannedRecord) bool {
		id := r.Removal().ID
		if t.seen[id] {
			return true
		}
		t.seen[id] = true
		if left := r.At.Sub(now); left > exportHorizon || swept && left <= 0 {
			return false
		}
		t.left++
		if p := r.Pending(r.group); (p.Note != nil || p.Failures >= persistentFailures) && r.At.After(t.recurring[r.group]) {
			t.recurring[r.group] = r.At
		}
		return true
	}), gone, checked, err
}

// finishTimeout bounds the removal of what the other broker has acknowledged.
const finishTimeout = 10 * time.Second

// finishContext outlasts ctx, since records that stay on both brokers run twice.
func finishContext(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), finishTimeout)
}
