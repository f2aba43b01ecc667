package redis

import (
	"context"
	"errors"
	"maps"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/limits"
)

// loadVersion1 runs testdata/v1.txt's commands: a name, a key without its prefix, and quoted arguments.
func (r *fixture) loadVersion1() {
	text, err := os.ReadFile("testdata/v1.txt")
	check(r.t, err)
	for line := range strings.Lines(string(text)) {
		if strings.HasPrefix(line, "#") {
			continue
		}
		fields := strings.SplitN(strings.TrimSpace(line), " ", 3)
		args := []any{fields[0], r.prefix + fields[1]}
		for rest := fields[2]; rest != ""; {
			quoted, err := strconv.QuotedPrefix(rest)
			check(r.t, err)
			arg, err := strconv.Unquote(quoted)
			check(r.t, err)
			args, rest = append(args, arg), strings.TrimSpace(rest[len(quoted):])
		}
		check(r.t, r.raw.Do(r.ctx, args...).Err())
	}
}

func TestVersion1StaysReadable(t *testing.T) {
	r := newFixture(t)
	r.loadVersion1()
	client := delay.New(noCloseBackend{r.Backend})
	defer client.Close()

	var letters []delay.DeadLetter
	for letter, err := range client.DeadLetters(r.ctx, testTopic, "stock") {
		check(t, err)
		letters = append(letters, letter)
	}
	due := time.Date(2025, 1, 2, 3, 4, 5, 0, time.UTC)
	dead := delay.Named("dead", due, []byte("dead"))
	dead.Key, dead.Headers = "customer-7", map[string]string{"trace": "abc"}
	want := []delay.DeadLetter{{Message: dead, Attempts: 3, Error: "out of stock", FailedAt: due.Add(time.Minute)}}
	if diff := cmp.Diff(want, letters); diff != "" {
		t.Errorf("dead letters (-want +got):\n%s", diff)
	}

	for group, want := range map[string]map[string]int{
		"stock": {"waiting": 1, "retrying": 3, "claimed": 1},
		"mail":  {"waiting": 1, "retrying": 1, "claimed": 1, "dead": 1},
	} {
		attempts := map[string]int{}
		ctx, stop := context.WithTimeout(r.ctx, testTimeout)
		check(t, client.Consume(ctx, testTopic, func(_ context.Context, d delay.Delivery) error {
			if attempts[string(d.Body)] = d.Attempt; len(attempts) == len(want) {
				stop()
			}
			return nil
		}, delay.Group(group), delay.Concurrency(1)))
		stop()
		if !maps.Equal(attempts, want) {
			t.Errorf("%s got attempts %v, want %v", group, attempts, want)
		}
	}
	// So the cancelled message is not waiting its turn either.
	r.wantKeys("group:stock:dead", "group:stock:failures", "meta", "payloads")
}

// noCloseBackend leaves closing a backend to its fixture.
type noCloseBackend struct{ driver.Backend }

func (noCloseBackend) Close() error { return nil }

func TestNewerVersionIsRefusedAndLeftAlone(t *testing.T) {
	r := newFixture(t)
	r.loadVersion1()
	sub := r.subscribe("stock")
	claims := r.fetch(sub, 1)
	check(t, r.raw.HSet(r.ctx, r.prefix+"meta", "format", 2).Err())
	dump := func() map[string]string {
		dumps := map[string]string{}
		for _, key := range r.raw.Keys(r.ctx, r.namespace+":*").Val() {
			dumps[key] = r.raw.Dump(r.ctx, key).Val()
		}
		return dumps
	}
	before := dump()

	ids := []driver.ID{claims[0].ID}
	errOf := func(_ any, err error) error { return err }
	var listErr error
	for _, listErr = range r.DeadLetters(r.ctx, testTopic, "stock") {
		break
	}
	for call, err := range map[string]error{
		"Put":         r.Put(r.ctx, testTopic, []driver.Record{recordIn(0, "x")}),
		"Cancel":      r.Cancel(r.ctx, testTopic, ids),
		"Subscribe":   errOf(r.Subscribe(r.ctx, testTopic, "new")),
		"Stats":       errOf(r.Stats(r.ctx, testTopic)),
		"DeadLetters": listErr,
		"Redrive":     errOf(r.Redrive(r.ctx, testTopic, "stock", ids)),
		"Discard":     errOf(r.Discard(r.ctx, testTopic, "stock", ids)),
		"DeleteGroup": r.DeleteGroup(r.ctx, testTopic, "mail"),
		"CreateGroup": r.backend().CreateGroup(r.ctx, testTopic, "new"),
		"SetPaused":   r.backend().SetPaused(r.ctx, testTopic, "stock", true),
		"Reserve":     errOf(r.backend().Reserve(r.ctx, testTopic, "stock", driver.Reservation{})),
		"SaveStarts":  r.backend().SaveStarts(r.ctx, testTopic, "stock", "c", []byte("x")),
		"LoadStarts":  errOf(r.backend().LoadStarts(r.ctx, testTopic, "stock")),
		"Inspect":     errOf(r.backend().Inspect(r.ctx, testTopic)),
		"Purge":       r.backend().Purge(r.ctx, testTopic),
		"Apply":       r.backend().Apply(r.ctx, testTopic, driver.Change{Stamp: stampNow(), Cancel: ids}),
		"Import":      r.backend().Import(r.ctx, testTopic, time.Now(), []driver.Item{itemOf(recordIn(0, "x"))}),
		"Export":      errOf(r.backend().Export(r.ctx, nil, true, nil)),
		"Fetch":       errOf(sub.Fetch(r.ctx, roomy)),
		"Renew":       errOf(sub.Renew(r.ctx, claims)),
		"Settle":      sub.Settle(r.ctx, []driver.Outcome{{Claim: claims[0]}}),
	} {
		if !errors.Is(err, driver.ErrRefused) || !strings.Contains(err.Error(), "format 2") {
			t.Errorf("%s: %v", call, err)
		}
	}
	if !maps.Equal(before, dump()) {
		t.Error("the stored data has changed")
	}
}

func FuzzFailureInfo(f *testing.F) {
	for _, seed := range []string{"", "3 1735787045000000 out of stock", "1 0 ", "-1 5 x", "1 99999999999999999999 x", "1 2"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if info := parseFailureInfo(text); info.failures < 0 || info != (failureInfo{}) && parseFailureInfo(info.String()) != info {
			t.Errorf("%q reads as %+v", text, info)
		}
		info := failureInfo{len(text), time.UnixMilli(1735787045000), text}
		if got := parseFailureInfo(info.String()); got != info {
			t.Errorf("wrote %+v, read %+v", info, got)
		}
	})
}

func FuzzGroupList(f *testing.F) {
	for _, seed := range []string{"", "a:0", "a.b:17 c:18:deleted", "a:1  b:2", "a:1\n", "{x}:1", "a:1:gone"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, list string) {
		names, ok := parseGroupList(list)
		// The scripts count entries by their spaces, and must find as many keys.
		if ok && len(names) != len(strings.Fields(list)) {
			t.Errorf("%q has the groups %q", list, names)
		}
		for _, name := range names {
			check(t, limits.CheckName("group", name))
		}
	})
}

func FuzzWake(f *testing.F) {
	for _, seed := range []string{"", "0", "1735787045000000 stock", "-5 g", "1e400"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, message string) {
		if due, group := parseWakeUp(message); due.UnixMicro() < 0 || !strings.HasSuffix(message, group) {
			t.Errorf("%q reads as %v for %q", message, due, group)
		}
	})
}

// FuzzURL never connects. It leaves out the parameters that name files.
func FuzzURL(f *testing.F) {
	for _, seed := range []string{"host", "host:1/2?lease=5s", "a,b/x?y", "[::1]?addr=b:1&master_name=m", "h?db=%zz", "/?#@"} {
		f.Add(uint8(len(seed)), seed)
	}
	f.Fuzz(func(t *testing.T, kind uint8, rest string) {
		if strings.Contains(rest, secret) || strings.Contains(rest, "tls_") {
			t.Skip()
		}
		scheme := []string{"redis", "rediss", "redis+cluster", "redis+sentinel"}[kind%4]
		if _, err := parseURL(scheme + "://user:" + secret + "@" + rest); err != nil && strings.Contains(err.Error(), secret) {
			t.Errorf("%q shows the password", err)
		}
	})
}
