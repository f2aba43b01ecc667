package logengine

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/logengine/marks"
)

// letterChecks remembers the checks of dead letters that a client has stored.
//
// A dead letter can outlast the mark that cancels its timer. So while a group has dead timers, a check of
// its letters comes due at least once in each span, and deletes the cancelled ones. A client stores
// none if it has stored one in the last quarter of a span, which keeps them few however many timers die.
type letterChecks struct {
	mu     sync.Mutex
	stored map[string]time.Time // when the latest was planned, by the group's ID
}

func (l *letterChecks) storedSince(groupID string, t time.Time) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	maps.DeleteFunc(l.stored, func(_ string, planned time.Time) bool { return planned.Before(t) })
	_, found := l.stored[groupID]
	return found
}

func (l *letterChecks) add(groupID string, planned time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.stored == nil {
		l.stored = map[string]time.Time{}
	}
	l.stored[groupID] = planned
}

// ensureLetterCheck returns once a check is on its way for the letters that a group has now.
func (t *timers) ensureLetterCheck(ctx context.Context, topic, groupID string) error {
	now := time.Now()
	if t.letters.storedSince(groupID, now.Add(-t.span/4)) {
		return nil
	}
	check := envelope.Check{Record: envelope.Record{Copy: envelope.Copy{Since: now}, Topic: topic}, GroupID: groupID, Letters: true}
	err := sendEach(ctx, []envelope.Record{check.Wrap(CheckTopic, now.Add(t.span))}, t.publishChecks)[0].Wait(ctx)
	if err == nil {
		t.letters.add(groupID, now)
	}
	return err
}

// buriedTimers follows the burial of timers. A refusal is no reason to stop their consumer.
func (t *timers) buriedTimers(ctx context.Context, topic string, g Group) error {
	err := t.ensureLetterCheck(ctx, topic, g.ID())
	if errors.Is(err, driver.ErrRefused) {
		t.log.Error("dead timers cannot be checked, so one that is cancelled by name may come back once its mark has expired", "topic", topic, "error", err)
		return nil
	}
	return err
}

// checkLetters checks each group once, and leaves its tasks to be postponed if that fails.
func (c checker) checkLetters(ctx context.Context, tasks []*checkTask) {
	results := map[string]error{}
	for _, task := range tasks {
		topic, retention := task.Record.Topic, marks.Retention(marks.TimerTier, c.backend.config.Keep)
		if time.Since(task.Record.Since) > retention {
			c.log.Error("dead timers were not checked for so long that their cancel marks may have expired; they are listed even if they were cancelled; "+
				"raise keep, or run a consumer or relay", "topic", topic, "since", task.Record.Since)
		}
		err, done := results[task.GroupID]
		if !done {
			err = c.pruneLetters(ctx, topic, task.GroupID)
			results[task.GroupID] = err
		}
		if err == nil {
			task.next = FinishedWrite{}
		} else if c.ctx.Err() == nil {
			c.log.Warn("could not check dead timers for cancels; trying again", "topic", topic, "error", err)
		}
	}
}

// pruneLetters deletes a group's cancelled letters, and plans the next check if it has timers left.
func (c checker) pruneLetters(ctx context.Context, topic, groupID string) error {
	name, g, err := findGroupByID(ctx, c.backend.transport, topic, groupID)
	if err != nil || g == nil {
		return err
	}
	hasTimers := false
	err = c.backend.browse(ctx, topic, name, g, Selection{}, mustPrune, func(_ context.Context, page []Letter, _ func([]Letter) error) (bool, error) {
		hasTimers = hasTimers || slices.ContainsFunc(page, func(l Letter) bool { return l.IsTimer() })
		return true, nil
	})
	if err != nil || !hasTimers {
		return err
	}
	return c.ensureLetterCheck(ctx, topic, groupID)
}
