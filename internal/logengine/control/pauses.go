package control

import (
	"cmp"
	"context"
	"log/slog"
	"math/rand/v2"
	"time"
)

// PauseState is what a group's last record in the [PauseLog] says.
type PauseState int

// A group without a record was never paused, or the broker has lost its pause.
const (
	NoRecord PauseState = iota
	Resumed
	Paused
)

// The first number of a record in the PauseLog is its kind, and the second its value.
const (
	resumeKind   = iota
	pauseKind    // the value is when, in Unix milliseconds
	purgeKind    // under a topic's name; the value is the cutoff, in Unix nanoseconds
	identityKind // under identityKey; the value is random

	identityKey = "/identity"
)

// pauseRow is what the records of one key come to.
type pauseRow struct {
	state PauseState
	value int64
}

func (r *pauseRow) apply(record []byte) error {
	var kind, value int64
	if _, err := PauseLog.decode(record, &kind, &value); err != nil {
		return err
	}
	switch kind {
	case resumeKind:
		*r = pauseRow{state: Resumed}
	case purgeKind:
		r.value = max(r.value, value)
	case identityKind:
		r.value = cmp.Or(r.value, value)
	default:
		*r = pauseRow{Paused, cmp.Or(r.value, value)}
	}
	return nil
}

// Pauses tells all of a client's consumers whether their groups are paused, and their topics
// purged. One reading answers both. It asks the broker only while it is asked itself.
type Pauses struct{ replica *replica[pauseRow] }

// NewPauses returns a Pauses that the caller must close.
func NewPauses(logs Logs, logger *slog.Logger) *Pauses {
	return &Pauses{newReplica(logs, PauseLog, logger, (*pauseRow).apply)}
}

// write makes this client's next reading see the record, however old an answer that allows.
func (p *Pauses) write(ctx context.Context, key string, kind, value int64) error {
	defer p.replica.invalidate()
	return p.replica.logs.AppendControl(ctx, PauseLog, key, PauseLog.encode(nil, &kind, &value))
}

func (p *Pauses) read(ctx context.Context, key string, asOf time.Time) (row pauseRow, checked time.Time, err error) {
	err = p.replica.read(ctx, key, asOf, func(r pauseRow, at time.Time) { row, checked = r, at })
	return row, checked, err
}

// Set pauses or resumes a group.
func (p *Pauses) Set(ctx context.Context, group string, paused bool) error {
	if paused {
		return p.write(ctx, group, pauseKind, time.Now().UnixMilli())
	}
	return p.write(ctx, group, resumeKind, 0)
}

// Get returns a group's state, with every Set that had returned by checked, which is asOf or later.
func (p *Pauses) Get(ctx context.Context, group string, asOf time.Time) (state PauseState, checked time.Time, err error) {
	row, checked, err := p.read(ctx, group, asOf)
	return row.state, checked, err
}

// PausedSince is Get for when a group's pause began. That is zero if the group runs.
func (p *Pauses) PausedSince(ctx context.Context, group string, asOf time.Time) (time.Time, error) {
	row, _, err := p.read(ctx, group, asOf)
	if row.state != Paused {
		return time.Time{}, err
	}
	return time.UnixMilli(row.value), err
}

// SetCutoff withdraws a topic's records whose stamps are before a time.
func (p *Pauses) SetCutoff(ctx context.Context, topic string, cutoff time.Time) error {
	if err := p.write(ctx, topic, purgeKind, cutoff.UnixNano()); err != nil {
		return err
	}
	latest, err := p.Cutoff(ctx, topic, time.Now())
	if err == nil && latest.After(cutoff.Round(0)) { // compaction keeps only the last record
		return p.write(ctx, topic, purgeKind, latest.UnixNano())
	}
	return err
}

// Cutoff returns the latest that was set for a topic before asOf, or 1970.
func (p *Pauses) Cutoff(ctx context.Context, topic string, asOf time.Time) (time.Time, error) {
	row, _, err := p.read(ctx, topic, asOf)
	return time.Unix(0, row.value), err
}

// Identity returns the namespace's random number, which the first caller stores.
func (p *Pauses) Identity(ctx context.Context) (int64, error) {
	for {
		row, _, err := p.read(ctx, identityKey, time.Now())
		if err != nil || row.value != 0 {
			return row.value, err
		}
		if err := p.write(ctx, identityKey, identityKind, rand.Int64()); err != nil {
			return 0, err
		}
	}
}

// Refresh starts the round trip that a Get with that time would need, if any, and does not wait for it.
func (p *Pauses) Refresh(asOf time.Time) { p.replica.refresh(asOf) }

// Close waits for a check that is under way.
func (p *Pauses) Close() { p.replica.close() }
