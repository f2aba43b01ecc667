package redis

import (
	"context"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

// This file has the state that a group's consumers share: its pause, its rate and what each has started.

func (b *backend) SetPaused(ctx context.Context, topic, group string, paused bool) error {
	_, err := b.write(ctx, setPausedScript, topic, group, append(scriptArgs(1), paused))
	return err
}

func (b *backend) Reserve(ctx context.Context, topic, group string, r driver.Reservation) (time.Time, error) {
	var staleAfter any = ""
	if !r.StaleAfter.IsZero() {
		staleAfter = r.StaleAfter.UnixMicro()
	}
	args := append(scriptArgs(4), r.From.UnixMicro(), r.Latest.UnixMicro(), r.Span.Microseconds(), staleAfter)
	reply, err := b.run(ctx, reserveScript, topic, group, args)
	if err != nil {
		return time.Time{}, err
	}
	start, ok := reply.(int64)
	if !ok {
		return time.Time{}, errBadReply
	}
	return time.UnixMicro(start), nil
}

func (b *backend) SaveStarts(ctx context.Context, topic, group, consumer string, entry []byte) error {
	// The entry is copied because the call may still be running when the caller reuses it.
	args := append(scriptArgs(2), consumer, string(entry))
	_, err := b.inOrder(ctx, topic+" "+group+" "+consumer, func() (any, error) {
		return b.eval(ctx, b.client, saveStartsScript, topic, group, args)
	})
	return err
}

func (b *backend) LoadStarts(ctx context.Context, topic, group string) (map[string][]byte, error) {
	reply, err := b.run(ctx, loadStartsScript, topic, group, scriptArgs(0))
	if err != nil {
		return nil, err
	}
	fields, ok := reply.([]any)
	if !ok {
		return nil, errBadReply
	}
	starts := make(map[string][]byte, len(fields)/2)
	for i := 0; i < len(fields); i += 2 {
		starts[textAt(fields, i)] = []byte(textAt(fields, i+1))
	}
	return starts, nil
}
