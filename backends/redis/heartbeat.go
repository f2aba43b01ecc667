package redis

import (
	"context"
	"errors"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/concur"
)

const (
	heartbeatInterval = 10 * time.Second
	// heartbeatRetry replaces the interval after a failure.
	heartbeatRetry = 2 * time.Second
	// heartbeatLife is how long a consumer counts after its last heartbeat.
	heartbeatLife = 25 * time.Second
)

// heartbeat keeps a subscription in its topic's set of consumers, which only Inspect reads. It has a
// goroutine of its own, because a consumer that is busy or rate-limited may make no other call.
type heartbeat struct {
	backend              *backend
	topic, group, member string
	stop                 context.CancelFunc
	stopped              chan struct{}
}

// startHeartbeat sends the first heartbeat before it returns. No failure of one stops the consumer.
func (b *backend) startHeartbeat(ctx context.Context, topic, group string) *heartbeat {
	running, stop := context.WithCancel(b.closing)
	h := &heartbeat{backend: b, topic: topic, group: group, member: group + " " + randomName(), stop: stop, stopped: make(chan struct{})}
	err := h.runScript(ctx, nextHeartbeatExpiry())
	b.background.Go(func() {
		defer close(h.stopped)
		for logged := false; running.Err() == nil; err = h.beat(running) {
			pause := heartbeatInterval
			if refused := errors.Is(err, driver.ErrRefused); refused && !logged {
				logged = true
				b.logger.Warn("Inspect will not count this consumer", "topic", topic, "group", group, "error", err)
			} else if err != nil && !refused {
				pause = heartbeatRetry // the core logs an outage
			}
			concur.Sleep(running, pause)
		}
	})
	return h
}

func nextHeartbeatExpiry() int64 { return time.Now().Add(heartbeatLife).UnixMicro() }

func (h *heartbeat) runScript(ctx context.Context, expiry int64) error {
	_, err := h.backend.run(ctx, heartbeatScript, h.topic, h.group, append(scriptArgs(2), h.member, expiry))
	return err
}

// beat is one command, which keeps an idle consumer under one a second. The script is
// needed only if the entry has gone, or the server is full and refuses that command.
func (h *heartbeat) beat(ctx context.Context) error {
	b := h.backend
	entry := goredis.ZAddArgs{XX: true, Ch: true, Members: []goredis.Z{{Score: float64(nextHeartbeatExpiry()), Member: h.member}}}
	changed, err := await(ctx, b, func() (int64, error) {
		return b.client.ZAddArgs(ctx, keyPrefix(b.topics.namespace, h.topic)+"consumers", entry).Result()
	})
	if changed == 1 || err != nil && !isReply(err) {
		return err
	}
	return h.runScript(ctx, nextHeartbeatExpiry())
}

// leave ends the heartbeats. If it cannot tell Redis, the last one runs out.
func (h *heartbeat) leave(ctx context.Context) {
	h.stop()
	<-h.stopped
	_ = h.runScript(ctx, 0)
}
