// Package cron runs recurring jobs on any backend, with no leader and no extra store.
//
// For a job that the program knows, every replica calls [Serve] with the same [Job], and each shard of each
// occurrence runs on one of them. For schedules that are made at run time, such as one for each
// customer, publish a [Schedule], and consume with [Repeat].
package cron

import (
	"fmt"
	"time"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/internal/shared/limits"
)

const (
	maxNameLength = limits.NameLength - len("cron..tick")
	maxShards     = 10_000
	// searchYears covers the rarest date that a spec can name: a fifth Monday
	// of February comes every 28 years, or 40 across a century.
	searchYears = 41
	allHours    = 1<<24 - 1
)

// Run is one shard of one occurrence.
type Run struct {
	// Due is the occurrence, in the job's time zone.
	Due time.Time
	// Shard is from 0 to Shards-1. Shards is the count that this occurrence was
	// split into, which can differ from the job's while a change rolls out.
	Shard, Shards int
	// Attempt starts at 1.
	Attempt int
}

// Next returns the first occurrence later than after, in the job's time zone. It
// looks at Spec and Location only. A spec that is wrong or never fires is a
// [delay.ErrInvalid].
func (j Job) Next(after time.Time) (time.Time, error) {
	s, err := j.schedule()
	if err != nil {
		return time.Time{}, err
	}
	return s.next(after)
}

func (j Job) tickTopic() string { return "cron." + j.Name + ".tick" }
func (j Job) runTopic() string  { return "cron." + j.Name + ".run" }

func (j Job) check() error {
	if len(j.Name) > maxNameLength || limits.CheckName("job", j.Name) != nil {
		return fmt.Errorf("%w: job name %.80q must be 1 to %d of A-Z a-z 0-9 . _ -", delay.ErrInvalid, j.Name, maxNameLength)
	}
	if j.Shards < 0 || j.Shards > maxShards {
		return fmt.Errorf("%w: Shards is %d; it must be from 0 to %d", delay.ErrInvalid, j.Shards, maxShards)
	}
	return nil
}
