package memory

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

func (b *backend) CreateGroup(_ context.Context, topic, group string) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.topic(topic).join(group)
	return nil
}

func (b *backend) SetPaused(_ context.Context, topicName, groupName string, paused bool) error {
	return b.withGroup(topicName, groupName, func(_ *topic, g *group) { g.paused = paused })
}

func (b *backend) Reserve(_ context.Context, topicName, groupName string, r driver.Reservation) (start time.Time, err error) {
	err = b.withGroup(topicName, groupName, func(_ *topic, g *group) {
		start = r.From
		if g.reservedUntil.After(start) && (r.StaleAfter.IsZero() || !g.reservedUntil.After(r.StaleAfter)) {
			start = g.reservedUntil
		}
		if !start.After(r.Latest) {
			g.reservedUntil = start.Add(r.Span)
		}
	})
	return start, err
}

func (b *backend) SaveStarts(_ context.Context, topicName, groupName, consumer string, entry []byte) error {
	return b.withGroup(topicName, groupName, func(_ *topic, g *group) {
		if g.starts[consumer] = slices.Clone(entry); len(entry) == 0 {
			delete(g.starts, consumer)
		}
	})
}

func (b *backend) LoadStarts(_ context.Context, topicName, groupName string) (entries map[string][]byte, err error) {
	err = b.withGroup(topicName, groupName, func(_ *topic, g *group) { entries = maps.Clone(g.starts) })
	return entries, err
}

func (b *backend) Ping(context.Context) error { return nil }
