package timertest

import (
	"time"

	"github.com/stretchr/testify/require"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
)

// forkedSnoozeBecomesOneAgain stores a version twice, as a crash can, and snoozes both copies to different times.
func forkedSnoozeBecomesOneAgain(f *fixture) {
	c := f.subscribe()
	transport, err := f.namespace.Transport(f.ctx, f.namespace.url, f.logger)
	require.NoError(f, err)
	defer transport.Close()
	f.put(version("schedule", 0, "schedule"))
	first := c.expect("schedule")["schedule"]
	fork := *first.Receipt.(logengine.Delivery).Record()
	fork.At = fork.At.Add(time.Millisecond) // or this consumer would know it for a repeat
	writes, err := transport.Publish(f.ctx, f.topic, []envelope.Record{fork})
	require.NoError(f, err)
	require.NoError(f, logengine.Await(f.ctx, writes[0]))
	second := c.expect("schedule")["schedule"]

	snooze := func(claim *driver.Claim, after time.Duration, note string) {
		outcome := retry(claim, after)
		outcome.Note = []byte(note)
		c.settle(outcome)
	}
	snooze(first, 0, "first")
	snooze(second, time.Second, "second")
	survivor := c.expect("schedule")["schedule"]
	require.Equal(f, "second", string(survivor.Note))
	snooze(survivor, 0, "third")
	require.Equal(f, "third", string(c.expect("schedule")["schedule"].Note))
	c.expectNoneFor(time.Second)
}
