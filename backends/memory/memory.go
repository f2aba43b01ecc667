// Package memory keeps delayed messages in one client's memory, for tests.
// Nothing is stored, and nothing is shared between clients.
//
// Importing it registers the URL "memory:". It works inside testing/synctest,
// where a 30-minute delay passes at once.
package memory

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"iter"
	"log/slog"
	"sync"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/brokerurl"
)

func init() { driver.Register("memory", open) }

func open(_ context.Context, rawURL string, _ *slog.Logger) (driver.Backend, error) {
	if err := checkURL(rawURL); err != nil {
		return nil, fmt.Errorf("%w: %w", driver.ErrInvalid, err)
	}
	return New(), nil
}

func checkURL(rawURL string) error {
	u, err := brokerurl.Parse(rawURL)
	if err != nil {
		return err
	}
	if u.User != nil || len(u.Hosts) > 0 || u.Path != "" {
		return errors.New(`a memory URL has no host or path: write "memory:"`)
	}
	u.Params.Namespace() // accepted as on every backend, but unused, since clients share nothing
	return u.Params.Err()
}

// New returns an empty backend, for delay.New.
func New() driver.Backend {
	return &backend{identity: rand.Text(), topics: map[string]*topic{}, purged: map[string]time.Time{}}
}

type backend struct {
	identity string

	mu     sync.Mutex // guards the rest, and all that the topics hold
	topics map[string]*topic
	purged map[string]time.Time // by topic, whether or not it exists
}

// topic returns a topic after distributing what has come due, so that each group
// gets exactly what came due while it existed. The caller holds mu.
func (b *backend) topic(name string) *topic {
	t := b.topics[name]
	if t == nil {
		t = newTopic()
		b.topics[name] = t
	}
	t.distributeDue(time.Now())
	return t
}

// peek is topic, but does not create one: it returns an empty one that is not kept. The caller holds mu.
func (b *backend) peek(name string) *topic {
	if b.topics[name] == nil {
		return newTopic()
	}
	return b.topic(name)
}

// withGroup runs f on an existing group, under the lock.
func (b *backend) withGroup(topic, name string, f func(*topic, *group)) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	t := b.peek(topic)
	g := t.groups[name]
	if g == nil {
		return driver.ErrNoGroup
	}
	f(t, g)
	return nil
}

func (b *backend) Put(_ context.Context, topic string, records []driver.Record) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	t := b.topic(topic)
	for _, record := range records {
		t.remove(record.ID)
		t.withdrawVersions(record.Timer)
		t.addVersion(record)
		t.scheduled.put(&entry{Record: record, at: record.ID.Due()})
	}
	t.notify()
	return nil
}

func (b *backend) Cancel(_ context.Context, topic string, ids []driver.ID) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	t := b.peek(topic)
	for _, id := range ids {
		for version := range t.timers[id] {
			t.remove(version)
		}
		t.remove(id)
	}
	return nil
}

func (b *backend) Subscribe(_ context.Context, topic, group string) (driver.Subscription, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	t := b.topic(topic)
	g := t.join(group)
	g.consumers++
	return &subscription{mu: &b.mu, topic: t, group: g}, nil
}

func (b *backend) Stats(_ context.Context, topic string) (driver.Stats, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	t := b.peek(topic)
	stats := driver.Stats{Scheduled: int64(t.scheduled.Len()), Kept: int64(t.kept.Len())}
	for name, g := range t.groups {
		due := g.waiting.countDue(time.Now())
		stats.Groups = append(stats.Groups, driver.GroupStats{
			Name: name, Due: int64(due), Retrying: int64(g.waiting.Len() - due), Dead: int64(len(g.dead)),
		})
	}
	return stats, nil
}

func (b *backend) DeadLetters(_ context.Context, topicName, groupName string) iter.Seq2[driver.DeadLetter, error] {
	return func(yield func(driver.DeadLetter, error) bool) {
		var letters []driver.DeadLetter
		if err := b.withGroup(topicName, groupName, func(_ *topic, g *group) { letters = g.deadLetters() }); err != nil {
			yield(driver.DeadLetter{}, err)
		}
		for _, letter := range letters {
			if !yield(letter, nil) {
				return
			}
		}
	}
}

func (b *backend) Redrive(_ context.Context, topicName, groupName string, ids []driver.ID) (count int, err error) {
	err = b.withGroup(topicName, groupName, func(t *topic, g *group) {
		for _, record := range g.takeDead(ids) {
			g.waiting.put(&entry{Record: record, at: time.Now()})
			count++
		}
		t.notify()
	})
	return count, err
}

func (b *backend) Discard(_ context.Context, topicName, groupName string, ids []driver.ID) (count int, err error) {
	err = b.withGroup(topicName, groupName, func(t *topic, g *group) {
		for _, record := range g.takeDead(ids) {
			t.forgetIfGone(record)
			count++
		}
	})
	return count, err
}

func (b *backend) DeleteGroup(_ context.Context, topicName, groupName string) error {
	return b.withGroup(topicName, groupName, func(t *topic, _ *group) {
		delete(t.groups, groupName)
		for timer := range t.timers {
			t.forgetGoneVersions(timer)
		}
	})
}

func (b *backend) Close() error { return nil }
