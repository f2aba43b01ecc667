package control

import (
	"context"
	"log/slog"
	"maps"
	"time"

	"github.com/anydelay/anydelay/internal/shared/fields"
)

// startEntries is a group's start entries, by consumer.
type startEntries map[string]startEntry

type startEntry struct {
	data  string
	saved time.Time
}

func (e startEntry) expired() bool { return time.Since(e.saved) > startLog.window }

// Starts keeps the start entries. Each record replaces or deletes one.
type Starts struct{ replica *replica[startEntries] }

// NewStarts returns a Starts that the caller must close.
func NewStarts(logs Logs, logger *slog.Logger) *Starts {
	return &Starts{newReplica(logs, startLog, logger, applyStartEntry)}
}

func applyStartEntry(entries *startEntries, record []byte) error {
	var saved int64
	m, err := startLog.decode(record, &saved)
	if err != nil {
		return err
	}
	if *entries == nil {
		*entries = startEntries{}
	}
	consumer := m[consumerTag]
	if _, known := (*entries)[consumer]; !known { // only a new consumer makes the map grow
		maps.DeleteFunc(*entries, func(_ string, e startEntry) bool { return e.expired() })
	}
	if m[entryTag] == "" {
		delete(*entries, consumer)
	} else {
		(*entries)[consumer] = startEntry{m[entryTag], time.UnixMilli(saved)}
	}
	return nil
}

// Save is driver.StartKeeper's SaveStarts.
func (s *Starts) Save(ctx context.Context, group, consumer string, entry []byte) error {
	record := startLog.encode(fields.Map{consumerTag: consumer, entryTag: string(entry)}, new(time.Now().UnixMilli()))
	return s.replica.logs.AppendControl(ctx, startLog, group, record)
}

// Load is driver.StartKeeper's LoadStarts.
func (s *Starts) Load(ctx context.Context, group string) (map[string][]byte, error) {
	loaded := map[string][]byte{}
	err := s.replica.read(ctx, group, time.Now(), func(entries startEntries, _ time.Time) {
		for consumer, e := range entries {
			if !e.expired() {
				loaded[consumer] = []byte(e.data)
			}
		}
	})
	return loaded, err
}

// Close waits for a check that is under way.
func (s *Starts) Close() { s.replica.close() }
