package logengine

import (
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestInspectWarnsOnceABacklogHasUsedHalfOfKeep(t *testing.T) {
	const day = 24 * time.Hour
	for name, c := range map[string]struct {
		late, paused time.Duration
		warns        bool
	}{
		"late for under half":              {late: 6 * day},
		"late for over half":               {late: 8 * day, warns: true},
		"long paused, with nothing due":    {paused: 8 * day},
		"lateness unknown":                 {late: -1},
		"lateness unknown, briefly paused": {late: -1, paused: 6 * day},
		"lateness unknown, long paused":    {late: -1, paused: 8 * day, warns: true},
	} {
		var logged strings.Builder
		var pausedSince time.Time
		if c.paused > 0 {
			pausedSince = time.Now().Add(-c.paused)
		}
		b := &Backend{config: Config{Keep: 14 * day, Logger: slog.New(slog.NewTextHandler(&logged, nil))}}
		b.warnNearKeep("orders", "restock", Backlog{Late: c.late}, pausedSince)
		require.Equal(t, c.warns, strings.Contains(logged.String(), "half of keep"), name)
	}
}
