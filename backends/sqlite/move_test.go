package sqlite

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/anydelay/anydelay/backends/memory"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/payload"
)

func TestIdentityIsTheFileAndNamespace(t *testing.T) {
	t.Parallel()
	identity := func(path, namespace string) string {
		b := open(t, path, Config{Namespace: namespace})
		name, err := b.Identity(t.Context())
		check(t, errors.Join(err, b.Close()))
		return name
	}
	path, copies := tempPath(t), t.TempDir()
	own := identity(path, "")
	check(t, os.CopyFS(copies, os.DirFS(filepath.Dir(path))))
	if identity(filepath.Join(copies, filepath.Base(path)), "") == own || identity(path, "other") == own {
		t.Error("a copy of the file, or another namespace, has the same identity")
	}
	link := tempPath(t)
	if err := os.Symlink(path, link); err != nil {
		t.Skip(err)
	}
	if identity(link, "") != own {
		t.Error("the identity depends on the path")
	}
}

func TestOnlyTwoBrokerCallsLeaveStampsAndThoseExpire(t *testing.T) {
	t.Parallel()
	path := tempPath(t)
	b, tables := open(t, path, Config{}), []string{"anydelay_stamps", "anydelay_histories"}
	age := func(by time.Duration) {
		db := outside(t, path)
		execOutside(t, db, "UPDATE anydelay_stamps SET saved_at = saved_at - ?", by.Milliseconds())
		execOutside(t, db, "UPDATE anydelay_histories SET purged_at = purged_at - ?", by.Milliseconds())
	}
	cancel := func(count int) {
		change := driver.Change{Stamp: stampNow()}
		for range count {
			change.Cancel = append(change.Cancel, newID(time.Now()))
		}
		check(t, b.Apply(t.Context(), "unused", change))
	}
	subscribe(t, b, "topic", "group")
	check(t, b.Cancel(t.Context(), "topic", []driver.ID{setTimer(t, b, "topic", time.Now()).Timer}))
	importNow(t, b, forAll(driver.Record{ID: newID(time.Now())}))
	wantRowsInEach(t, b, tables, 0)

	cancel(batchSize)
	cancel(10)
	check(t, b.Purge(t.Context(), "purged"))
	age(stampLifetime - time.Minute)
	check(t, b.heartbeat(t.Context()))
	wantRowsInEach(t, b, tables[:1], batchSize+10)
	wantRowsInEach(t, b, tables[1:], 2)
	wantRowsInEach(t, b, []string{"anydelay_topics"}, 1)

	age(time.Minute + time.Second)
	check(t, b.heartbeat(t.Context()))
	wantRowsInEach(t, b, tables, 0)

	// With no consumer, each call makes room for its own.
	b.consumers.close()
	cancel(10)
	age(stampLifetime + time.Second)
	cancel(10)
	wantRowsInEach(t, b, tables[:1], 10)
}

func TestStampsOutliveAPurgeAndTheLastGroup(t *testing.T) {
	t.Parallel()
	path := tempPath(t)
	b, other := openUnshared(t, path), openUnshared(t, path)
	record, earlier := named(time.Now().Add(time.Hour), "late"), driver.Stamp{Clock: 1}
	check(t, b.CreateGroup(t.Context(), "topic", "group"))
	check(t, b.Apply(t.Context(), "topic", driver.Change{Stamp: stampNow(), Cancel: []driver.ID{record.ID}}))
	check(t, errors.Join(b.Purge(t.Context(), "topic"), b.DeleteGroup(t.Context(), "topic", "group")))
	check(t, other.Apply(t.Context(), "topic", driver.Change{Stamp: earlier, Put: []driver.Record{record}}))
	wantNothingLeft(t, b)
}

func TestVersionThatIsPutAgainOutlivesItsCancel(t *testing.T) {
	t.Parallel()
	b, version := open(t, tempPath(t), Config{}), timerVersion("timer", newID(time.Now().Add(time.Hour)), "")
	check(t, b.Apply(t.Context(), "topic", driver.Change{Stamp: driver.Stamp{Clock: 2, Origin: 1}, Cancel: []driver.ID{version.ID}}))
	check(t, b.Apply(t.Context(), "topic", driver.Change{Stamp: driver.Stamp{Clock: 1, Origin: 1}, Put: []driver.Record{version}}))
	wantWaiting(t, b)
	check(t, b.Apply(t.Context(), "topic", driver.Change{Stamp: driver.Stamp{Clock: 3, Origin: 1}, Put: []driver.Record{version}}))
	wantWaiting(t, b, forAll(version))
}

func TestImportedRetriesAreReadableByTheFirstReleaseUnlessAGroupIsBehind(t *testing.T) {
	t.Parallel()
	b := open(t, tempPath(t), Config{})
	clock := stopClock(b, fixtureTime)
	now, a, other := clock.now(), subscribe(t, b, "topic", "a"), subscribe(t, b, "topic", "b")
	shared := named(now.Add(-time.Hour), "shared")
	importNow(t, b, retryFor("a", shared, now), deadFor("b", shared))
	wantRowsInEach(t, b, []string{"anydelay_messages"}, 1)
	wantRowsInEach(t, b, []string{"anydelay_copies"}, 0)
	settle(t, a, driver.Outcome{Action: driver.Done}, wantOnly(t, claimNow(t, a, noLimit), shared))

	backlog := put(t, b, "topic", now.Add(time.Second), 1)[0]
	clock.advance(time.Minute)
	own := named(clock.now(), "own")
	importNow(t, b, retryFor("a", own, clock.now().Add(time.Hour)))
	wantRowsInEach(t, b, []string{"anydelay_copies"}, 1)
	wantOnly(t, claimNow(t, other, noLimit), backlog)
	wantOnly(t, claimNow(t, a, noLimit), backlog)

	own.Payload = []byte("published again")
	check(t, b.Put(t.Context(), "topic", []driver.Record{own}))
	wantWaiting(t, b)
	wantOnly(t, claimNow(t, a, noLimit), own)
	wantRowsInEach(t, b, []string{"anydelay_copies"}, 0)
}

func TestExportLeavesWhatAnotherProcessStoresMeanwhile(t *testing.T) {
	t.Parallel()
	soon, later := time.Now().Add(-time.Second), time.Now().Add(time.Hour)
	for name, c := range map[string]struct {
		item  driver.Item
		again func(*testing.T, *backend, driver.Item)
	}{
		"published with another body": {forAll(named(later, "old")), func(t *testing.T, b *backend, item driver.Item) {
			check(t, b.Put(t.Context(), "topic", []driver.Record{{ID: item.ID, Payload: []byte("new")}}))
		}},
		"published with a stamp": {forAll(named(later, "same")), func(t *testing.T, b *backend, item driver.Item) {
			check(t, b.Apply(t.Context(), "topic", driver.Change{Stamp: stampNow(), Put: []driver.Record{item.Record}}))
		}},
		"redriven": {deadFor("group", named(soon, "dead")), func(t *testing.T, b *backend, item driver.Item) {
			_, err := b.Redrive(t.Context(), "topic", "group", []driver.ID{item.ID})
			check(t, err)
		}},
		"moved back":               {item: forAll(driver.Record{ID: newID(later), Payload: []byte("same")})},
		"retry that is moved back": {item: retryFor("group", driver.Record{ID: newID(soon)}, later)},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			path := tempPath(t)
			b, other := openUnshared(t, path), openUnshared(t, path)
			check(t, b.CreateGroup(t.Context(), "topic", "group"))
			importNow(t, b, c.item)
			if _, left := exportAll(t, b, "topic", func(driver.Batch) {
				if c.again == nil {
					importNow(t, other, c.item)
				} else {
					c.again(t, other, c.item)
				}
			}); left != 1 {
				t.Errorf("%d are left, want the later copy", left)
			}
			exportAll(t, b, "topic", nil)
			wantNothingLeft(t, b)
		})
	}
}

func TestKilledExportBringsNoRetryForward(t *testing.T) {
	t.Parallel()
	b := open(t, tempPath(t), Config{})
	clock, sub := stopClock(b, fixtureTime), subscribe(t, b, "topic", "group")
	now := clock.now()
	due, distant := retryFor("group", named(now, "due"), now), retryFor("group", named(now, "distant"), now.Add(time.Hour))
	dead := deadFor("group", named(now, "dead"))
	importNow(t, b, due, distant, dead)
	killed := &export{backend: b, topic: "topic", owner: newOwner()}
	_, err := killed.nextBatch(t.Context(), b.db.write, (*exportBatch).addDeliveries, nil)
	check(t, err)

	wantWaiting(t, b, distant)
	if claims := claimNow(t, sub, noLimit); len(claims) != 0 {
		t.Fatalf("a consumer got %d of what was handed over", len(claims))
	}
	clock.advance(exportHorizon)
	wantOnly(t, claimNow(t, sub, noLimit), due.Record)
	items, left := exportAll(t, b, "topic", nil)
	if wantSame(t, "the next export", describeItems([]driver.Item{distant, dead}), describeItems(items)); left != 1 {
		t.Errorf("%d are left, want the consumer's claim", left)
	}
}

func TestFirstGroupGetsNoKeptMessageThatIsBeingExported(t *testing.T) {
	t.Parallel()
	for _, takeErr := range []error{nil, errNotTaken} {
		b := open(t, tempPath(t), Config{})
		kept := put(t, b, "topic", stopClock(b, fixtureTime).now(), 1)[0]
		var sub *subscription
		_, err := b.Export(t.Context(), nil, true, func(context.Context, driver.Batch) error {
			sub = subscribe(t, b, "topic", "group")
			if claims := claimNow(t, sub, noLimit); len(claims) != 0 {
				t.Error("the group got what was handed over")
			}
			return takeErr
		})
		if !errors.Is(err, takeErr) {
			t.Fatalf("got %v, want %v", err, takeErr)
		}
		if takeErr != nil {
			settle(t, sub, driver.Outcome{Action: driver.Done}, wantOnly(t, claimNow(t, sub, noLimit), kept))
		}
		wantNothingLeft(t, b)
	}
}

func TestStoppedExportRemovesWhatWasTaken(t *testing.T) {
	t.Parallel()
	b := open(t, tempPath(t), Config{})
	put(t, b, "topic", time.Now().Add(time.Hour), 1)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	_, err := b.Export(ctx, []string{"topic"}, false, func(context.Context, driver.Batch) error {
		stop()
		return nil
	})
	wantError(t, err, context.Canceled, "")
	wantNothingLeft(t, b)
}

func TestExportBoundsItsBatchesAndSetsDamagedRowsAside(t *testing.T) {
	t.Parallel()
	path := tempPath(t)
	b := open(t, path, Config{Logger: quiet})
	check(t, b.CreateGroup(t.Context(), "topic", "group"))
	check(t, litter(t.Context(), path, "anydelay", "topic", "group"))
	now := stopClock(b, time.Now().Add(time.Second)).now()
	for _, due := range []time.Time{now, now.Add(time.Hour)} {
		put(t, b, "topic", due, batchSize+1)
		for range 3 {
			check(t, b.Put(t.Context(), "topic", []driver.Record{{ID: newID(due.Add(-time.Millisecond)), Payload: make([]byte, 400<<10)}}))
		}
	}
	items, left := exportAll(t, b, "topic", func(batch driver.Batch) {
		size := 0
		for _, item := range batch.Items {
			size += len(item.Payload)
		}
		if len(batch.Items) > batchSize || size > 1<<20 {
			t.Errorf("a batch has %d items and %d bytes", len(batch.Items), size)
		}
	})
	// The litter has three messages whose payloads are damaged or missing.
	if want := 2*(batchSize+4) + 3; len(items) != want || left != 0 {
		t.Errorf("%d were exported and %d are left, want %d and 0", len(items), left, want)
	}
	wantRowsInEach(t, b, []string{"anydelay_damaged"}, 2)
}

// Two groups' copies of one ID can be in two batches.
func TestExportRemovesOnlyTheBatchesThatWereTaken(t *testing.T) {
	t.Parallel()
	b := open(t, tempPath(t), Config{})
	now := stopClock(b, fixtureTime).now()
	a, other := subscribe(t, b, "topic", "a"), subscribe(t, b, "topic", "b")
	version := setTimer(t, b, "topic", now)
	var bothClaimed sync.WaitGroup
	bothClaimed.Add(2)
	_, err := b.Export(t.Context(), nil, true, func(_ context.Context, batch driver.Batch) error {
		bothClaimed.Done()
		if bothClaimed.Wait(); batch.Items[0].Group == "a" {
			return nil
		}
		waitUntil(t, func() bool { return countRows(t, b, "anydelay_deliveries") < 2 })
		return errNotTaken
	})
	wantError(t, err, errNotTaken, "")
	if claims := claimNow(t, a, noLimit); len(claims) != 0 {
		t.Error("the copy that was taken is still there")
	}
	wantRowsInEach(t, b, []string{"anydelay_timers"}, 1)
	wantOnly(t, claimNow(t, other, noLimit), version)
}

func waitUntil(t *testing.T, done func() bool) {
	for began := time.Now(); !done(); time.Sleep(time.Millisecond) {
		if time.Since(began) > testTimeout {
			t.Error("waited in vain")
			return
		}
	}
}

type movable interface {
	driver.Backend
	driver.GroupCreator
	driver.Lister
	driver.Mover
}

// The memory backend is the reference for the rules of stamps. IDs for all groups are not yet
// due and those for one group are, so that no clock matters.
func TestStampedCallsAgreeWithTheMemoryBackend(t *testing.T) {
	t.Parallel()
	b, start, runs := open(t, tempPath(t), Config{}), time.Now(), 0
	records := func(due time.Time) []driver.Record {
		all := []driver.Record{named(due, "named"), {ID: newID(due), Payload: []byte("unnamed")}}
		for _, name := range []string{"x", "x", "x", "y"} {
			all = append(all, timerVersion(name, newID(due), ""))
		}
		return all
	}
	future, past := records(start.Add(time.Hour)), records(start.Add(-time.Hour))
	keys := []driver.ID{payload.TimerID("x"), payload.TimerID("y"), future[0].ID, past[0].ID}
	ids := append(slices.Clone(keys), future[1].ID, future[2].ID, past[1].ID, past[2].ID)

	rapid.Check(t, func(t *rapid.T) {
		runs++
		ctx, topic, both, since := t.Context(), fmt.Sprint("topic", runs), []movable{memory.New().(movable), b}, time.Now()
		onBoth := func(call func(movable) error) { check(t, errors.Join(call(both[0]), call(both[1]))) }
		stamp := func(t *rapid.T) driver.Stamp {
			return driver.Stamp{Clock: since.UnixNano() + rapid.Int64Range(0, 5).Draw(t, "clock"), Origin: rapid.Uint32Range(1, 2).Draw(t, "origin")}
		}
		apply := func(t *rapid.T, change driver.Change) {
			change.Stamp = stamp(t)
			onBoth(func(b movable) error { return b.Apply(ctx, topic, change) })
		}
		replacing := rapid.SampledFrom(slices.Delete(slices.Clone(future), 1, 2))
		anItem := rapid.Custom(func(t *rapid.T) (item driver.Item) {
			i := rapid.IntRange(0, len(past)-1).Draw(t, "record")
			switch group := rapid.SampledFrom([]string{"", "a", "b"}).Draw(t, "group"); {
			case group == "":
				item = forAll(future[i])
			case group == "a" == (i%2 == 0):
				item = deadFor(group, past[i])
			default:
				item = retryFor(group, past[i], start.Add(time.Hour))
			}
			item.Stamp = stamp(t)
			return item
		})
		onBoth(func(b movable) error {
			return errors.Join(b.CreateGroup(ctx, topic, "a"), b.CreateGroup(ctx, topic, "b"))
		})
		t.Repeat(map[string]func(*rapid.T){
			"import": func(t *rapid.T) {
				items := rapid.SliceOfN(anItem, 1, 5).Draw(t, "items")
				onBoth(func(b movable) error { return b.Import(ctx, topic, since, items) })
			},
			"put": func(t *rapid.T) { apply(t, driver.Change{Put: []driver.Record{replacing.Draw(t, "record")}}) },
			"replace": func(t *rapid.T) {
				apply(t, driver.Change{Replace: []driver.ID{rapid.SampledFrom(keys).Draw(t, "key")}})
			},
			"cancel": func(t *rapid.T) { apply(t, driver.Change{Cancel: []driver.ID{rapid.SampledFrom(ids).Draw(t, "id")}}) },
			"plain put": func(t *rapid.T) {
				record := replacing.Draw(t, "record")
				onBoth(func(b movable) error { return b.Put(ctx, topic, []driver.Record{record}) })
			},
			"plain cancel": func(t *rapid.T) {
				id := rapid.SampledFrom(ids).Draw(t, "id")
				onBoth(func(b movable) error { return b.Cancel(ctx, topic, []driver.ID{id}) })
			},
			"": func(t *rapid.T) {
				all := waiting(t, both[0], topic, driver.Query{})
				wantSame(t, "what waits", describePending(all), describePending(waiting(t, b, topic, driver.Query{})))
				all = slices.DeleteFunc(all, func(p driver.Pending) bool { return payload.TimerOf(p.Payload) != keys[0] })
				wantSame(t, "a timer's versions", describePending(all), describePending(waiting(t, b, topic, driver.Query{ID: keys[0]})))
			},
		})

		var exported [2][]string
		for i, each := range both {
			items, _ := exportAll(t, each, topic, nil)
			for _, item := range items {
				if item.Timer = payload.TimerOf(item.Payload); !hasStamp(item.Record) {
					item.Stamp = driver.Stamp{}
				}
				exported[i] = append(exported[i], fmt.Sprint(describeItems([]driver.Item{item}), item.Stamp))
			}
			slices.Sort(exported[i])
		}
		wantSame(t, "the export", exported[0], exported[1])
		wantNothingLeft(t, b)
	})
}
