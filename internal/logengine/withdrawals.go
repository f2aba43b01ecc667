package logengine

import (
	"context"
	"time"

	"github.com/anydelay/anydelay/internal/logengine/control"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/logengine/marks"
)

// withdrawals tells which of a topic's records are withdrawn, by a mark or by a purge.
// Its methods answer as those of [marks.Reader] do, and need each record's Timer to be set.
type withdrawals struct {
	topic  string
	marks  *marks.Reader
	pauses *control.Pauses
}

// ownWithdrawals has a Reader of its own, so that a long read holds up none of the client's consumers.
func (b *Backend) ownWithdrawals(topic string) withdrawals {
	return withdrawals{topic, marks.NewReader(b.transport, topic, b.config.Keep, b.config.Logger.With("topic", topic)), b.pauses}
}

func (w withdrawals) ofRecords(ctx context.Context, records []*envelope.Record, maxAge time.Duration) ([]bool, time.Time, error) {
	withdrawn, checked, err := w.marks.WithdrawnRecords(ctx, records, maxAge)
	if err == nil {
		withdrawn, err = w.addPurged(ctx, records, withdrawn, checked)
	}
	if err != nil {
		return nil, time.Time{}, err
	}
	return withdrawn, checked, nil
}

func (w withdrawals) ofTimers(ctx context.Context, records []*envelope.Record, maxAge time.Duration) ([]bool, time.Time, error) {
	withdrawn, checked, err := w.marks.WithdrawnTimers(ctx, records, maxAge)
	if err == nil {
		withdrawn, err = w.addPurged(ctx, records, withdrawn, checked)
	}
	return withdrawn, checked, err
}

func (w withdrawals) ofLetters(ctx context.Context, letters []*envelope.Record, asOf time.Time) ([]bool, error) {
	withdrawn, err := w.marks.WithdrawnLetters(ctx, letters, time.Since(asOf))
	if err != nil {
		return nil, err
	}
	return w.addPurged(ctx, letters, withdrawn, asOf)
}

// addPurged heeds every Purge that had returned by asOf. It can take an older reading, since Purge waits that long.
func (w withdrawals) addPurged(ctx context.Context, records []*envelope.Record, withdrawn []bool, asOf time.Time) ([]bool, error) {
	if len(records) == 0 {
		return nil, nil
	}
	cutoff, err := w.pauses.Cutoff(ctx, w.topic, asOf.Add(-maxPauseAge))
	if err != nil {
		return nil, err
	}
	for i, r := range records {
		withdrawn[i] = withdrawn[i] || r.Stamp.Clock < cutoff.UnixNano()
	}
	return withdrawn, nil
}
