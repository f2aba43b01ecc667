package control

import (
	"context"
	"log/slog"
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

// Pauses tells all of a client's consumers whether their groups are paused. It asks the broker only while it is asked itself.
type Pauses struct{ replica *replica[PauseState] }

// NewPauses returns a Pauses that the caller must close.
func NewPauses(logs Logs, logger *slog.Logger) *Pauses {
	return &Pauses{newReplica(logs, PauseLog, logger, func(state *PauseState, record []byte) error {
		var paused int64
		if _, err := PauseLog.decode(record, &paused); err != nil {
			return err
		}
		if *state = Resumed; paused != 0 {
			*state = Paused
		}
		return nil
	})}
}

// Set pauses or resumes a group. This client's next Get sees that, however old an answer it allows.
func (p *Pauses) Set(ctx context.Context, group string, paused bool) error {
	defer p.replica.invalidate()
	var number int64
	if paused {
		number = 1
	}
	return p.replica.logs.AppendControl(ctx, PauseLog, group, PauseLog.encode(nil, &number))
}

// Get returns a group's state, with every Set that had returned by checked, which is asOf or later.
func (p *Pauses) Get(ctx context.Context, group string, asOf time.Time) (state PauseState, checked time.Time, err error) {
	err = p.replica.read(ctx, group, asOf, func(s PauseState, at time.Time) { state, checked = s, at })
	return state, checked, err
}

// Refresh starts the round trip that a Get with that time would need, if any, and does not wait for it.
func (p *Pauses) Refresh(asOf time.Time) { p.replica.refresh(asOf) }

// Close waits for a check that is under way.
func (p *Pauses) Close() { p.replica.close() }
