package redis

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	goredis "github.com/redis/go-redis/v9"
)

// scriptArgs returns a script's arguments with room for more. eval fills in the first two: the topic's list
// of groups, and the group.
func scriptArgs(more int) []any { return make([]any, 2, 2+more) }

// run runs a script on a topic, and returns early if ctx ends.
func (b *backend) run(ctx context.Context, script *script, topic, group string, args []any) (any, error) {
	return await(ctx, b, func() (any, error) { return b.eval(ctx, b.client, script, topic, group, args) })
}

// write is run for a change that must last, such as a Put or a Cancel. It keeps a topic's writes in order,
// and waits for replicas or the disk if that is configured.
func (b *backend) write(ctx context.Context, script *script, topic, group string, args []any) (any, error) {
	return b.inOrder(ctx, topic, func() (reply any, err error) {
		if b.durability == nil {
			return b.eval(ctx, b.client, script, topic, group, args)
		}
		err = b.durability.writeAndWait(ctx, b.client, b.topics.get(topic).names[0], func(conn goredis.Scripter) (err error) {
			reply, err = b.eval(ctx, conn, script, topic, group, args)
			return err
		})
		return reply, err
	})
}

// inOrder is await for a write. It first waits for the abandoned writes to the same target, which could
// otherwise reach the server later and undo this one.
func (b *backend) inOrder(ctx context.Context, target string, write func() (any, error)) (any, error) {
	if err := b.abandoned.wait(ctx, target); err != nil {
		return nil, wrapError(ctx, err)
	}
	ended := make(chan struct{})
	reply, err := await(ctx, b, func() (any, error) {
		defer close(ended)
		return write()
	})
	if errors.Is(err, errNoAnswer) {
		b.abandoned.add(target, ended)
	}
	return reply, err
}

// eval runs a script with the keys of the topic's cached groups. If that list is out of date, the script
// returns the current one instead of running, and eval tries again with it.
func (b *backend) eval(ctx context.Context, client goredis.Scripter, script *script, topic, group string, args []any) (any, error) {
	keys := b.topics.get(topic)
	for {
		args[0], args[1] = keys.groupList, group
		// Run sends the source if the server has forgotten it.
		reply, err := script.Run(ctx, client, keys.with(script.ownParts), args...).Result()
		stored, stale := reply.(string)
		if !stale {
			return reply, err
		}
		if keys, err = b.topics.update(topic, stored); err != nil {
			return nil, err
		}
	}
}

// abandonedWrites are the writes that are still in flight though their callers gave up.
type abandonedWrites struct {
	mu     sync.Mutex
	writes []abandonedWrite
}

type abandonedWrite struct {
	target string
	ended  <-chan struct{}
}

func (a *abandonedWrites) add(target string, ended <-chan struct{}) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.writes = append(a.writes, abandonedWrite{target, ended})
}

func (a *abandonedWrites) wait(ctx context.Context, target string) error {
	a.mu.Lock()
	a.writes = slices.DeleteFunc(a.writes, func(w abandonedWrite) bool { return isClosed(w.ended) })
	writes := slices.Clone(a.writes)
	a.mu.Unlock()
	for _, w := range writes {
		if w.target == target {
			select {
			case <-w.ended:
			case <-ctx.Done():
				return errNoAnswer
			}
		}
	}
	return nil
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// await calls Redis in a goroutine, and returns as soon as ctx ends. go-redis honours a context's deadline
// at best, and not its cancellation, so the call itself may go on until it times out.
func await[T any](ctx context.Context, b *backend, call func() (T, error)) (T, error) {
	type result struct {
		value T
		err   error
	}
	var none T
	if err := ctx.Err(); err != nil {
		return none, err
	}
	done := make(chan result, 1)
	b.background.Go(func() {
		started := time.Now()
		value, err := call()
		if isTimeout(err) && b.dialer != nil {
			b.dialer.closeIdleSince(started)
		}
		done <- result{value, err}
	})
	select {
	case r := <-done:
		return r.value, wrapError(ctx, r.err)
	case <-ctx.Done():
		return none, wrapError(ctx, errNoAnswer)
	}
}
