package redis

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"
	"pgregory.net/rapid"

	"github.com/anydelay/anydelay/backends/memory"
	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/stamps"
	"github.com/anydelay/anydelay/internal/testkit/broker"
)

var errRefusedBatch = errors.New("the batch was refused")

func stampNow() driver.Stamp { return stamps.At(time.Now()) }

func itemOf(record driver.Record) driver.Item {
	return driver.Item{Pending: driver.Pending{Record: record, At: record.ID.Due()}, Stamp: stampNow()}
}

// deadItem is a dead letter of the group "g".
func deadItem(record driver.Record) driver.Item {
	item := itemOf(record)
	item.Group, item.Failures, item.FailedAt = "g", 1, time.UnixMilli(time.Now().UnixMilli())
	return item
}

func namedIn(name string, d time.Duration, text string) driver.Record {
	return driver.Record{ID: driver.ID(delay.NamedID(name, time.Now().Add(d))), Payload: []byte(text)}
}

func (r *fixture) apply(c driver.Change) {
	r.t.Helper()
	if c.Stamp == (driver.Stamp{}) {
		c.Stamp = stampNow()
	}
	check(r.t, r.backend().Apply(r.ctx, testTopic, c))
}

func (r *fixture) importItems(items ...driver.Item) {
	r.t.Helper()
	check(r.t, r.backend().Import(r.ctx, testTopic, time.Now().Add(-time.Second), items))
}

// exportFrom makes one pass, and calls meanwhile, unless that is nil, in each take.
func exportFrom(ctx context.Context, t failer, from driver.Mover, meanwhile func()) (items []driver.Item, left int64) {
	t.Helper()
	var mu sync.Mutex
	counts, err := from.Export(ctx, []string{testTopic}, false, func(_ context.Context, batch driver.Batch) error {
		mu.Lock()
		defer mu.Unlock()
		size := 0
		for _, item := range batch.Items {
			size += len(item.Payload)
		}
		if len(batch.Items) > maxBatch || size > 1<<20 {
			return fmt.Errorf("a batch has %d items and %d bytes", len(batch.Items), size)
		}
		if items = append(items, batch.Items...); meanwhile != nil {
			meanwhile()
		}
		return nil
	})
	check(t, err)
	return items, counts[testTopic]
}

func (r *fixture) export(meanwhile func()) (items []driver.Item, left int64) {
	r.t.Helper()
	return exportFrom(r.ctx, r.t, r.backend(), meanwhile)
}

func (r *fixture) wantExport(meanwhile func(), wantItems int, wantLeft int64) []driver.Item {
	r.t.Helper()
	items, left := r.export(meanwhile)
	if len(items) != wantItems || left != wantLeft {
		r.t.Fatalf("%d were exported and %d left, want %d and %d", len(items), left, wantItems, wantLeft)
	}
	return items
}

// wantLastingKeys is wantKeys once those that expire have done so. That must take five to ten minutes.
func (r *fixture) wantLastingKeys(want ...string) {
	r.t.Helper()
	for _, key := range r.raw.Keys(r.ctx, r.namespace+":*").Val() {
		if life := r.raw.PTTL(r.ctx, key).Val(); life > 5*time.Minute-2*testTimeout && life <= 10*time.Minute+time.Second {
			check(r.t, r.raw.Del(r.ctx, key).Err())
		}
	}
	r.wantKeys(want...)
}

// runMoveScripts takes an empty topic through the scripts that list, purge and move, and leaves it so.
func (r *fixture) runMoveScripts() {
	b := r.backend()
	_, err := b.Identity(r.ctx)
	check(r.t, err)
	sub := r.subscribe("g")
	named, timer := namedIn("order", time.Hour, "named"), versionIn("chat", time.Hour, "timer")
	r.apply(driver.Change{Put: []driver.Record{named, timer}})
	r.put(recordIn(0, "fails"))
	r.settle(sub, driver.Outcome{Action: driver.Retry, At: time.Now().Add(time.Hour), Failures: 1, Error: "no"}, r.fetch(sub, 1)...)
	r.put(recordIn(0, "due"))
	r.importItems(deadItem(versionIn("chat", -time.Hour, "dead")))
	if topics, err := b.Topics(r.ctx); !slices.Contains(topics, testTopic) || r.inspect().Groups[0].Consumers != 1 {
		r.t.Fatalf("topics = %q, %v; state = %+v", topics, err, r.inspect())
	}
	r.importItems(r.wantExport(nil, 5, 0)...)
	r.wantWaiting(driver.Query{}, "fails/g/1/no/", "named", "timer")
	r.apply(driver.Change{Cancel: []driver.ID{named.ID}})
	r.wantWaiting(driver.Query{ID: named.ID})
	check(r.t, b.Purge(r.ctx, testTopic))
	r.wantExport(nil, 0, 0)
	check(r.t, b.RemoveNamespace(r.ctx, driver.Usage{Topics: []string{testTopic}}))
	r.wantKeys()
}

func TestMoveScriptsKeepToOneClusterSlot(t *testing.T) {
	t.Parallel()
	server := broker.ForTest(t, broker.Redis, broker.WithConfig("cluster-enabled yes", "cluster-port "+freePort(t),
		"user shop on >"+secret+" "+manualRules(t, userPhrase)+" "+manualRules(t, clusterPhrase)))
	if server.InContainer() {
		t.Skip("a node in a container announces an address that the test cannot reach")
	}
	r := &fixture{t: t, ctx: t.Context(), raw: rawClient(t, server), namespace: "shop", prefix: keyPrefix("shop", testTopic)}
	check(t, r.raw.ClusterAddSlotsRange(r.ctx, 0, 16383).Err())
	eventually(t, "the cluster is up", func() bool { return parseInfo(r.raw.ClusterInfo(r.ctx).Val())["cluster_state"] == "ok" })
	r.open("redis+cluster://shop:" + secret + "@" + server.Addr() + "?namespace=shop")
	r.runMoveScripts()
}

func TestIdentity(t *testing.T) {
	t.Parallel()
	identity := func(r *fixture) string {
		name, err := r.backend().Identity(r.ctx)
		check(t, err)
		return name
	}
	r := newFixture(t)
	first := identity(r)
	if other := identity(newFixture(t)); other == first {
		t.Error("two namespaces have one identity")
	}
	r.open(broker.ProxyForTest(t, broker.Shared(t, broker.Redis)).URLWith("namespace", r.namespace))
	if identity(r) != first {
		t.Error("another address gives another identity")
	}
}

func TestPurgeLeavesOnlyGroupsAndSettings(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	b, sub := r.backend(), r.subscribe("g")
	r.put(versionIn("chat", 0, "timer"))
	r.settle(sub, retryWithLetter(versionIn("chat", -time.Hour, "letter")), r.fetch(sub, 1)...)
	claims := r.fetch(sub, 1)
	r.put(recordIn(time.Hour, "waiting"))
	now := time.UnixMilli(time.Now().UnixMilli())
	reservation := driver.Reservation{From: now, Latest: now.Add(time.Hour), Span: time.Minute}
	_, err := b.Reserve(r.ctx, testTopic, "g", reservation)
	check(t, errors.Join(err, b.SetPaused(r.ctx, testTopic, "g", true), b.Purge(r.ctx, testTopic)))

	r.wantStatuses(sub, claims, driver.Withdrawn)
	r.settle(sub, retryWithLetter(versionIn("chat", -time.Hour, "too late")), claims...)
	if start, err := b.Reserve(r.ctx, testTopic, "g", reservation); !start.Equal(now.Add(time.Minute)) || !r.inspect().Groups[0].Paused {
		t.Errorf("the next reservation starts at %v (%v) in %+v", start, err, r.inspect())
	}
	if fields := r.raw.HLen(r.ctx, r.prefix+"group:g:failures").Val(); fields != 2 {
		t.Errorf("failures has %d fields", fields)
	}

	// A try that was given up on arrives after the next has returned.
	r.put(recordIn(time.Hour, "spared"))
	_, err = b.run(r.ctx, purgeScript, testTopic, "", append(scriptArgs(2), b.name, b.purges.Load()))
	check(t, err)
	r.wantWaiting(driver.Query{}, "spared")
	check(t, b.Purge(r.ctx, testTopic))
	r.wantLastingKeys("group:g:failures", "meta", "producers")
}

func TestStampsExpireAndMakeNoTopic(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	_, ids := manyRecords(200, "")
	r.apply(driver.Change{Cancel: ids})
	r.apply(driver.Change{Replace: []driver.ID{timerID("chat")}})
	check(t, r.backend().Purge(r.ctx, testTopic))
	expiries := map[time.Duration]bool{}
	for _, key := range r.raw.Keys(r.ctx, r.prefix+"stamps:*").Val() {
		expiries[r.raw.PExpireTime(r.ctx, key).Val()] = true
	}
	if len(expiries) < stampShards/2 {
		t.Errorf("the stamps expire at only %d times", len(expiries))
	}
	r.wantLastingKeys()
}

func TestStampsOfTheLastTurnStillCount(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	timer := versionIn("chat", time.Hour, "x")
	item := deadItem(timer)
	r.createGroups("g")
	r.apply(driver.Change{Cancel: []driver.ID{timer.Timer}})
	key := r.raw.Keys(r.ctx, r.prefix+"stamps:*").Val()[0]
	check(t, r.raw.Rename(r.ctx, key, key[:len(key)-1]+string(key[len(key)-1]^1)).Err())
	r.apply(driver.Change{Replace: []driver.ID{timer.Timer}})
	r.importItems(item)
	r.wantExport(nil, 0, 0)
}

func TestAVersionCanBePutAgainAfterItsCancel(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	version := []driver.Record{versionIn("chat", time.Hour, "again")}
	earlier := stampNow()
	r.apply(driver.Change{Cancel: []driver.ID{version[0].ID}})
	r.apply(driver.Change{Stamp: earlier, Put: version})
	r.wantWaiting(driver.Query{})
	r.apply(driver.Change{Put: version})
	r.wantWaiting(driver.Query{}, "again")
}

func TestExportOfTheFirstReleasesTopic(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	r.loadVersion1()
	var got []string
	for _, item := range r.wantExport(nil, 8, 0) {
		body := item.Payload[strings.LastIndexAny(string(item.Payload), "\x00\x03")+1:]
		got = append(got, fmt.Sprintf("%s %s %d %t", item.Group, body, item.Failures, !item.FailedAt.IsZero()))
	}
	want := []string{
		"mail abcdead 0 false", "mail claimed 0 false", "mail retrying 0 false", "mail waiting 0 false",
		"stock abcdead 3 true", "stock claimed 0 false", "stock retrying 2 false", "stock waiting 0 false",
	}
	if slices.Sort(got); !slices.Equal(got, want) {
		t.Errorf("exported %q, want %q", got, want)
	}
	r.wantKeys("meta")
}

func TestExportOfABacklogLeavesNothing(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	r.createGroups("a", "b")
	for _, due := range []time.Duration{-time.Hour, -time.Hour, time.Hour, time.Hour} {
		r.put(recordsAt(700, time.Now().Add(due), "x")...)
	}
	for range 3 {
		r.put(recordsAt(2, time.Now().Add(time.Hour), strings.Repeat("x", 400<<10))...)
	}
	copies := map[string]bool{}
	for _, item := range r.wantExport(nil, 3*1400+6, 0) {
		copies[item.Group+string(item.ID[:])] = true
	}
	if len(copies) != 3*1400+6 {
		t.Errorf("%d copies are distinct", len(copies))
	}
	r.wantKeys("meta", "producers")
}

func TestExportSparesALaterVersion(t *testing.T) {
	t.Parallel()
	for name, due := range map[string]time.Duration{"waiting": time.Hour, "due": -time.Hour} {
		named, timer, plain := namedIn("order", due, "first"), versionIn("chat", due, "first"), recordIn(due, "first")
		changed := func(record driver.Record) driver.Record {
			record.Payload = []byte("second")
			return record
		}
		for how, c := range map[string]struct {
			record    driver.Record
			meanwhile func(*fixture)
		}{
			"put":        {named, func(r *fixture) { r.put(changed(named)) }},
			"timer":      {timer, func(r *fixture) { r.put(changed(timer)) }},
			"stamped":    {named, func(r *fixture) { r.apply(driver.Change{Put: []driver.Record{named}}) }},
			"moved back": {plain, func(r *fixture) { r.importItems(itemOf(plain)) }},
			"cancelled and put": {named, func(r *fixture) {
				r.apply(driver.Change{Cancel: []driver.ID{named.ID}})
				r.put(named)
			}},
		} {
			t.Run(name+"/"+how, func(t *testing.T) {
				r := newFixture(t)
				r.createGroups("g")
				r.put(c.record)
				r.wantExport(func() { c.meanwhile(r) }, 1, 1)
				r.wantExport(nil, 1, 0)
			})
		}
	}
}

func TestExportHoldsWhatIsDue(t *testing.T) {
	t.Parallel()
	for _, groups := range [][]string{nil, {"g"}} {
		r := newFixture(t)
		r.createGroups(groups...)
		r.put(recordIn(0, "due"))
		var sub *subscription
		_, err := r.backend().Export(r.ctx, nil, true, func(context.Context, driver.Batch) error {
			sub = r.subscribe("g").(*subscription)
			if claims, err := sub.claim(r.ctx, roomy); len(claims) > 0 || err != nil {
				t.Errorf("a consumer got %d claims and %v", len(claims), err)
			}
			if items, left := r.export(nil); len(items) > 0 || left != 1 {
				t.Errorf("a second mover got %d items, and leaves %d", len(items), left)
			}
			return errRefusedBatch
		})
		if !errors.Is(err, errRefusedBatch) {
			t.Fatalf("Export: %v", err)
		}
		if claims, err := sub.claim(r.ctx, roomy); len(claims) != 1 || claims[0].Redelivered {
			t.Errorf("after the failure a consumer got %v and %v", claims, err)
		}
	}
}

func TestExportSetsForeignEntriesAside(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	r.createGroups("g")
	check(t, addForeignEntries(r.ctx, r.raw, r.prefix, "g"))
	check(t, r.raw.Do(r.ctx, "ZADD", r.prefix+"scheduled", "-inf", "first of all", "+inf", "last of all").Err())
	check(t, r.raw.ZAdd(r.ctx, r.prefix+"group:g:dead", goredis.Z{Member: "no letter"}).Err())
	r.wantWaiting(driver.Query{})
	r.wantExport(nil, 2, 0) // the damaged payloads
	if count := r.raw.HLen(r.ctx, r.prefix+"foreign").Val(); count != 7 || !strings.Contains(r.log.String(), r.prefix+"foreign") {
		t.Errorf("%d were set aside, and the log has %q", count, &r.log)
	}
}

// After a mover's death, a message can arrive for all groups, and then again for one.
func TestImportForOneGroupKeepsTheOthersPayload(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	a, b := r.subscribe("a"), r.subscribe("b")
	item := itemOf(recordIn(-time.Second, "twice"))
	r.importItems(item)
	item.Group, item.Failures = "a", 1
	r.importItems(item)
	claims := r.fetch(a, 1)
	r.importItems(item)
	r.wantStatuses(a, claims, driver.Held)
	r.settle(a, done, claims...)
	claims = r.fetch(b, 1)
	r.wantPayloads(claims, "twice")
	r.settle(b, done, claims...)
	r.wantKeys("meta")
}

func TestAPlainPutReplacesEveryImportedVersion(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	r.importItems(itemOf(versionIn("chat", time.Hour, "a")), itemOf(versionIn("chat", time.Hour, "b")))
	r.importItems(itemOf(versionIn("chat", time.Hour, "c")))
	r.wantWaiting(driver.Query{ID: timerID("chat")}, "a", "b", "c")
	r.put(versionIn("chat", time.Hour, "d"))
	r.wantWaiting(driver.Query{}, "d")
	r.wantLastingKeys("meta", "payloads", "producers", "scheduled", "timers", "versions")
}

func TestStampedCancelOfManyLettersSparesTheLater(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	r.createGroups("g")
	importLetters := func(text string) {
		items := make([]driver.Item, maxBatch)
		for i := range items {
			items[i] = deadItem(versionIn(fmt.Sprint("chat", i%2), -time.Duration(i)*time.Second, text))
		}
		r.importItems(items...)
	}
	importLetters("earlier")
	stamp := stampNow()
	importLetters("later")
	importLetters("later")
	r.apply(driver.Change{Stamp: stamp, Cancel: []driver.ID{timerID("chat1"), timerID("chat0")}})
	letters := r.deadLetters("g")
	if len(letters) != 2*maxBatch || slices.ContainsFunc(letters, func(l driver.DeadLetter) bool { return string(l.Payload) != "later" }) {
		t.Errorf("%d letters are left, or earlier ones", len(letters))
	}
}

func TestFullServerCanBeMovedFrom(t *testing.T) {
	t.Parallel()
	r := newFixtureOn(t, broker.ForTest(t, broker.Redis))
	sub := r.subscribe("g").(*subscription)
	cancelled := recordIn(time.Hour, "cancelled")
	r.put(cancelled, recordIn(time.Hour, "waiting"), recordIn(0, "due"))
	check(t, r.raw.ConfigSet(r.ctx, "maxmemory", "1").Err())
	_, err := r.backend().Identity(r.ctx)
	check(t, errors.Join(err, sub.heartbeat.beat(r.ctx)))
	wantError(t, r.backend().Import(r.ctx, testTopic, time.Now(), []driver.Item{itemOf(cancelled)}), nil, "OOM")
	r.apply(driver.Change{Cancel: []driver.ID{cancelled.ID}})
	r.wantWaiting(driver.Query{}, "waiting")
	r.wantExport(nil, 2, 0)
	check(t, r.backend().Purge(r.ctx, testTopic))
}

// Stamped changes and imports in any order leave what they leave in the memory backend.
func TestStampsAgreeWithTheMemoryBackend(t *testing.T) {
	t.Parallel()
	server := broker.Shared(t, broker.Redis)
	rapid.Check(t, func(t *rapid.T) {
		r, reference := newFixtureOn(t, server), memory.New()
		r.createGroups("g")
		check(t, reference.(driver.GroupCreator).CreateGroup(r.ctx, testTopic, "g"))
		movers, since := []driver.Mover{r.backend(), reference.(driver.Mover)}, time.Now()

		replaceable := []driver.Record{namedIn("order", time.Hour, ""), versionIn("chat", time.Hour, ""), versionIn("chat", time.Hour, "")}
		retry := itemOf(versionIn("chat", -time.Hour, "retry"))
		retry.Group, retry.At = "g", time.UnixMilli(since.UnixMilli()).Add(time.Hour)
		items := []driver.Item{retry, deadItem(versionIn("chat", -time.Hour, "dead")), itemOf(recordIn(time.Hour, ""))}
		for _, record := range replaceable {
			items = append(items, itemOf(record))
		}
		keys := []driver.ID{replaceable[0].ID, timerID("chat"), replaceable[1].ID, items[1].ID, items[2].ID}

		for step, clock := range rapid.SliceOfNDistinct(rapid.Int64Range(1, 20), 1, 8, rapid.ID).Draw(t, "stamps") {
			stamp := driver.Stamp{Clock: since.UnixNano() + clock/2, Origin: uint32(clock%2) << 31}
			change, item := driver.Change{Stamp: stamp}, rapid.SampledFrom(items).Draw(t, "item")
			kind := rapid.IntRange(0, 4).Draw(t, "kind")
			switch kind {
			case 0:
				change.Put = []driver.Record{rapid.SampledFrom(replaceable).Draw(t, "record")}
				change.Put[0].Payload = fmt.Append(nil, step)
			case 1:
				change.Replace = []driver.ID{rapid.SampledFrom(keys[:2]).Draw(t, "key")}
			case 2:
				change.Cancel = []driver.ID{rapid.SampledFrom(keys).Draw(t, "key")}
			}
			if item.Stamp = stamp; item.Group == "" {
				item.Payload = fmt.Append(nil, step)
			}
			for _, mover := range movers {
				if kind < 3 {
					check(t, mover.Apply(r.ctx, testTopic, change))
				} else {
					check(t, mover.Import(r.ctx, testTopic, since, []driver.Item{item}))
				}
			}
		}
		var held [2][]string
		for i, mover := range movers {
			exported, _ := exportFrom(r.ctx, t, mover, nil)
			for _, item := range exported {
				held[i] = append(held[i], fmt.Sprintf("%x %s %v %t", item.ID, describePending(item.Pending), item.Stamp, item.FailedAt.IsZero()))
			}
			slices.Sort(held[i])
		}
		if !slices.Equal(held[0], held[1]) {
			t.Fatalf("Redis has %q, and memory %q", held[0], held[1])
		}
		r.wantLastingKeys("meta")
	})
}
