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
	c.expectOneAfterSnoozing(first, c.expect("schedule")["schedule"])
}

func (c *consumer) expectOneAfterSnoozing(first, second *driver.Claim) {
	snooze := func(claim *driver.Claim, after time.Duration, note string) {
		outcome := retry(claim, after)
		outcome.Note = note
		c.settle(outcome)
	}
	snooze(first, 0, "first")
	snooze(second, time.Second, "second")
	survivor := c.expect("schedule")["schedule"]
	require.Equal(c, "second", string(survivor.Note))
	snooze(survivor, 0, "third")
	require.Equal(c, "third", string(c.expect("schedule")["schedule"].Note))
	c.expectNoneFor(time.Second)
}

// twiceImportedScheduleBecomesOneAgain imports a version under two stamps, as a mover does that was killed and run again.
func twiceImportedScheduleBecomesOneAgain(f *fixture) {
	c := f.subscribe()
	schedule := version("schedule", 0, "schedule")
	var copies []*driver.Claim
	for range 2 {
		item := driver.Item{Pending: driver.Pending{Record: schedule, At: schedule.ID.Due()}, Stamp: envelope.NewStamp()}
		f.retry(func() error {
			return f.backend.Import(f.ctx, f.topic, time.Unix(0, item.Stamp.Clock), []driver.Item{item})
		})
		copies = append(copies, c.expect("schedule")["schedule"])
	}
	c.expectOneAfterSnoozing(copies[0], copies[1])
}
