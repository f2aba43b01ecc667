package move

import (
	"context"
	"maps"
	"slices"
	"sync/atomic"

	"github.com/anydelay/anydelay/internal/shared/concur"
)

// topicSync says whether this pair has given both brokers a topic's groups.
type topicSync struct {
	turn concur.Semaphore
	done atomic.Bool
}

func (p *Pair) syncOnce(ctx context.Context, topic string) error {
	found, ok := p.synced.Load(topic)
	if !ok {
		found, _ = p.synced.LoadOrStore(topic, &topicSync{turn: concur.NewSemaphore(1)})
	}
	s := found.(*topicSync)
	if s.done.Load() {
		return nil
	}
	return s.turn.Do(ctx, func() (err error) {
		if !s.done.Load() {
			err = p.syncGroups(ctx, topic)
			s.done.Store(err == nil)
		}
		return err
	})
}

func (p *Pair) groupsOfBoth(ctx context.Context, topic string) (paused [2]map[string]bool, err error) {
	err = p.onBoth(func(i int, b *broker) (err error) {
		paused[i], err = b.Groups(ctx, topic)
		return err
	})
	return paused, err
}

// syncGroups gives each broker the groups and the pauses that the other has.
func (p *Pair) syncGroups(ctx context.Context, topic string) error {
	groups, err := p.groupsOfBoth(ctx, topic)
	if err != nil {
		return err
	}
	brokers := [2]*broker{p.to, p.from}
	for i, b := range brokers {
		for _, group := range slices.Sorted(maps.Keys(groups[1-i])) {
			paused, exists := groups[i][group]
			if !exists {
				if err := b.CreateGroup(ctx, topic, group); err != nil {
					return b.explain(err)
				}
			}
			if groups[1-i][group] && !paused {
				if err := copyPause(ctx, b, brokers[1-i], topic, group); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// copyPause takes the pause back if it turns out that a Resume was half done.
func copyPause(ctx context.Context, to, from *broker, topic, group string) error {
	if err := to.SetPaused(ctx, topic, group, true); err != nil {
		return to.explain(err)
	}
	paused, err := from.Groups(ctx, topic)
	if err != nil || paused[group] {
		return from.explain(err)
	}
	return to.explain(to.SetPaused(ctx, topic, group, false))
}

// SetPaused implements [driver.Pauser]. It reads both brokers back, since another client may be copying the old state from one to the other.
func (p *Pair) SetPaused(ctx context.Context, topic, group string, paused bool) error {
	if err := p.syncOnce(ctx, topic); err != nil {
		return err
	}
	for {
		if err := p.onEither(func(_ int, b *broker) error { return b.SetPaused(ctx, topic, group, paused) }); err != nil {
			return err
		}
		groups, err := p.groupsOfBoth(ctx, topic)
		differs := func(states map[string]bool) bool {
			state, exists := states[group]
			return exists && state != paused
		}
		if err != nil || !slices.ContainsFunc(groups[:], differs) {
			return err
		}
	}
}

// CreateGroup implements [driver.GroupCreator].
func (p *Pair) CreateGroup(ctx context.Context, topic, group string) error {
	if err := p.syncOnce(ctx, topic); err != nil {
		return err
	}
	return p.onBoth(func(_ int, b *broker) error { return b.CreateGroup(ctx, topic, group) })
}

// DeleteGroup implements [driver.Backend].
func (p *Pair) DeleteGroup(ctx context.Context, topic, group string) error {
	return p.onEither(func(_ int, b *broker) error { return b.DeleteGroup(ctx, topic, group) })
}
