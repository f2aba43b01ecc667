//go:build upgrade

package upgradetest

import (
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/fields"
	"github.com/anydelay/anydelay/internal/shared/payload"
	"github.com/anydelay/anydelay/internal/systemtest/upgradetest/agent"
)

const firstRelease = "55995d3"

func TestFirstReleaseBesideNewFormats(t *testing.T) {
	released, later := build(t, checkOut(t, firstRelease)), buildWithMigration(t)
	t.Run("payload with fields", func(t *testing.T) {
		onEachBroker(t, func(t *testing.T, url string) { leavesFieldsToALaterRelease(t, url, released, later) })
	})
	t.Run("timers", func(t *testing.T) {
		onEachBroker(t, func(t *testing.T, url string) { leavesTimersToALaterRelease(t, url, released, later) })
	})
	t.Run("rollback after snoozes, a rate and a pause", func(t *testing.T) {
		onEachBroker(t, func(t *testing.T, url string) { takesOverFromALaterRelease(t, url, released) })
	})
	for name, programs := range map[string][2]string{
		"SQLite file migrated while in use":   {released, later},
		"SQLite file migrated before opening": {later, released},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			path := filepath.Join(t.TempDir(), "anydelay.db")
			runsSideBySide(t, "sqlite:"+path, programs[0], programs[1])

			db, err := sql.Open("sqlite", path+"?_busy_timeout=60000")
			require.NoError(t, err)
			defer db.Close()
			var applied int
			require.NoError(t, db.QueryRow("SELECT count(*) FROM anydelay_added").Scan(&applied))
			assert.Equal(t, 1, applied)
		})
	}
}

// buildWithMigration builds the working tree's agent with one more SQLite migration, as a later release would have.
func buildWithMigration(t *testing.T) string {
	const source = `package sqlite

func init() {
	migrations = append(migrations, migration{"added", "CREATE TABLE anydelay_added (n); INSERT INTO anydelay_added VALUES (1);" +
		"CREATE INDEX anydelay_added_index ON anydelay_deliveries (grp, failures)"})
}`
	folder := t.TempDir()
	added, overlay, program := filepath.Join(folder, "added.go"), filepath.Join(folder, "overlay.json"), filepath.Join(folder, "agent")
	replacements, err := json.Marshal(map[string]any{"Replace": map[string]string{"backends/sqlite/added.go": added}})
	require.NoError(t, errors.Join(err, os.WriteFile(added, []byte(source), 0o600), os.WriteFile(overlay, replacements, 0o600)))
	run(t, root, "go", "build", "-buildvcs=false", "-overlay", overlay, "-o", program, "./"+agentDir+"/serve")
	return program
}

// leavesFieldsToALaterRelease has the first release as the only consumer and relay while
// a message with a field passes through the ladder, ahead of messages that have none.
func leavesFieldsToALaterRelease(t *testing.T, url, released, later string) {
	const topic, otherTopic, group = "orders", "other", "group"
	old, oldLog := startLogging(t, released, url)
	old.join(topic, group)
	old.join(otherTopic, group)

	due := wholeSecondIn(7 * time.Second)
	tagged, plain := message("tagged", idAt(due)), message("plain", idAt(due.Add(time.Second)))
	putWithField(t, url, topic, tagged)
	old.publish(topic, plain)
	old.publish(otherTopic, plain)
	old.awaitAttempts(topic, group, plain)
	old.awaitAttempts(otherTopic, group, plain)
	await(t, "the first release's error", func() bool { return strings.Contains(oldLog(), "ERROR message left in place") })
	assert.Regexp(t, tagged.ID.String()+".*upgrade anydelay", oldLog())
	assert.Len(t, old.attempts(topic, group), 1)
	assert.Empty(t, old.deadLetters(topic, group))
	old.do("Close", agent.Call{})

	upgraded := start(t, later, url)
	upgraded.do("Consume", agent.Call{Topic: topic, Group: group})
	upgraded.awaitAttempts(topic, group, tagged)
	attempts := upgraded.attempts(topic, group)
	require.Equal(t, []delay.Message{tagged}, handled(t, attempts))
	assert.Equal(t, 1, attempts[0].Attempt)
}

// putWithField goes through the driver, to add an optional field that no release knows.
func putWithField(t *testing.T, url, topic string, msg delay.Message) {
	backend, err := driver.Open(t.Context(), url, nil)
	require.NoError(t, err)
	content := payload.Content{Key: msg.Key, Headers: msg.Headers, Body: msg.Body, Fields: fields.Map{1000: "value"}}
	err = backend.Put(t.Context(), topic, []driver.Record{{ID: driver.ID(msg.ID), Payload: content.Encode()}})
	require.NoError(t, errors.Join(err, backend.Close()))
}

// startLogging is start, but also returns a function that reads all that the agent has logged.
func startLogging(t *testing.T, program, url string) (*process, func() string) {
	script := filepath.Join(t.TempDir(), "agent.sh")
	// A shell writes the script: if this process did, a concurrent fork could keep it open, and it could not be run.
	run(t, ".", "sh", "-c", `echo "$1" >"$0" && chmod +x "$0"`, script, fmt.Sprintf("#!/bin/sh\nexec '%s' 2>\"$0.log\"", program))
	return start(t, script, url), func() string {
		logged, err := os.ReadFile(script + ".log")
		require.NoError(t, err)
		return string(logged)
	}
}
