package sqlite

import (
	"strconv"
	"testing"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

func TestPurgeKeepsGroupsAndTheirState(t *testing.T) {
	t.Parallel()
	path := tempPath(t)
	b, neighbour := openUnshared(t, path), open(t, path, Config{Namespace: "neighbour"})
	useEverything(t, b, "topic")
	spared := put(t, neighbour, "topic", time.Now().Add(time.Hour), 1)
	check(t, openUnshared(t, path).Purge(t.Context(), "topic"))

	wantWaiting(t, neighbour, forAll(spared[0]))
	check(t, neighbour.RemoveNamespace(t.Context(), driver.Usage{}))
	wantNothingLeft(t, b)
	wantRowsInEach(t, b, append([]string{"anydelay_topics", "anydelay_groups"}, groupStateTables...), 1)
	paused, err := b.Groups(t.Context(), "topic")
	check(t, err)
	if starts, err := b.LoadStarts(t.Context(), "topic", "group"); !paused["group"] || len(starts) != 1 || err != nil {
		t.Errorf("got pauses %v and starts %v, %v", paused, starts, err)
	}
}

func TestInterruptedPurgeHasCancelledAllAndIsFinishedByTheNext(t *testing.T) {
	t.Parallel()
	b := open(t, tempPath(t), Config{})
	sub := subscribe(t, b, "topic", "group")
	var timers []driver.Record
	for i := range batchSize {
		timers = append(timers, timerVersion(strconv.Itoa(i), newID(time.Now()), ""))
	}
	check(t, b.Put(t.Context(), "topic", timers))
	put(t, b, "topic", time.Now().Add(time.Hour), batchSize)
	claims := fetch(t, sub, 1)

	check(t, b.db.write(t.Context(), func(c *conn) error {
		old, err := b.findTopic(c, "topic")
		check(t, err)
		check(t, b.rekeyTopic(c, "topic"))
		_, err = deletePurgedBatch(c, old.key, batchSize)
		return err
	}))
	wantRowsInEach(t, b, []string{"anydelay_messages"}, batchSize+1)
	if statuses, err := sub.Renew(t.Context(), claims); err != nil || statuses[0] != driver.Withdrawn {
		t.Errorf("the claim is %v: %v", statuses, err)
	}
	wantWaiting(t, b)
	if topics, err := b.Topics(t.Context()); len(topics) != 1 || err != nil {
		t.Errorf("got topics %q, %v", topics, err)
	}

	later := put(t, b, "topic", time.Now(), 1)[0]
	check(t, b.Purge(t.Context(), "unused"))
	settle(t, sub, driver.Outcome{Action: driver.Done}, wantOnly(t, claimNow(t, sub, noLimit), later))
	wantNothingLeft(t, b)
	wantRowsInEach(t, b, []string{"anydelay_topics"}, 1)
}
