package main

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/anydelay/anydelay/backends/memory"
	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/concur"
	"github.com/anydelay/anydelay/internal/testkit/bubble"
)

// unevenBroker is down for a while, and cannot name the topics that it has.
type unevenBroker struct {
	driver.Backend
	driver.Lister
	downFrom, downTo time.Time
}

func (b unevenBroker) Topics(context.Context) ([]string, error) { return nil, nil }

func (b unevenBroker) Ping(context.Context) error {
	if now := time.Now(); now.After(b.downFrom) && now.Before(b.downTo) {
		return errors.New("connection refused")
	}
	return nil
}

func connectUneven(t *testing.T, outage time.Duration) connection {
	backend, from := memory.New(), time.Now().Add(time.Minute)
	uneven := unevenBroker{backend, backend.(driver.Lister), from, from.Add(outage)}
	c := connection{Client: delay.New(uneven), backend: uneven}
	t.Cleanup(func() { c.Close() })
	return c
}

func TestScanLastsWhileTheBrokerAnswers(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		slowly := func(ctx context.Context) error {
			concur.Sleep(ctx, time.Hour)
			return ctx.Err()
		}
		require.NoError(t, new(app).scan(t.Context(), connectUneven(t, callTimeout/2), slowly))
		require.ErrorContains(t, new(app).scan(t.Context(), connectUneven(t, 2*callTimeout), slowly), "no answer from the broker in 30s (see --timeout): ping: connection refused")
	})
}

func TestTopicThatTheBrokerCannotNameExists(t *testing.T) {
	c := connectUneven(t, 0)
	require.NoError(t, c.Publish(t.Context(), "old", delay.After(time.Hour, nil)))
	require.NoError(t, new(app).requireTopic(t.Context(), c, "old"))
	require.ErrorContains(t, new(app).requireTopic(t.Context(), c, "other"), "there is no topic other")
}
