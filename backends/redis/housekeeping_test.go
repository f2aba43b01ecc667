package redis

import (
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/testkit/broker"
)

func TestRemoveNamespace(t *testing.T) {
	r, neighbour := newFixture(t), newFixture(t)
	neighbour.put(recordIn(time.Hour, "stays"))
	r.loadVersion1()
	r.put(versionIn("chat", 0, "timer"))
	sub := r.subscribe("stock")
	for _, claim := range r.fetch(sub, 4) {
		r.settle(sub, retryWithLetter(recordIn(-time.Hour, "letter")), claim)
	}
	_, err := r.Redrive(r.ctx, testTopic, "stock", letterIDs(r.deadLetters("stock")))
	check(t, err)
	check(t, r.backend().SaveStarts(r.ctx, testTopic, "stock", "c", []byte("x")))
	check(t, r.backend().SetPaused(r.ctx, testTopic, "mail", true))
	for range 2 {
		check(t, r.Backend.(*backend).RemoveNamespace(r.ctx, driver.Usage{Topics: []string{"unused", testTopic}}))
		r.wantKeys()
	}
	neighbour.wantKeys("meta", "payloads", "producers", "scheduled")
}

func TestDescribe(t *testing.T) {
	r := newFixtureOn(t, broker.ForTest(t, broker.Redis, broker.WithConfig("appendfsync always")))
	wantSettings := func(want ...driver.Setting) {
		t.Helper()
		got, err := r.Backend.(*backend).Describe(r.ctx)
		check(t, err)
		if diff := cmp.Diff(want, got.Durability); diff != "" || got.Product != "Redis" || got.Version == "" {
			t.Errorf("got %s %s, with settings (-want +got):\n%s", got.Product, got.Version, diff)
		}
	}
	appendonly, fsync := driver.Setting{Name: "appendonly", Value: "yes"}, driver.Setting{Name: "appendfsync", Value: "always"}
	policy, replicas := driver.Setting{Name: "maxmemory-policy", Value: "noeviction"}, driver.Setting{Name: "replicas", Value: "0"}
	wantSettings(appendonly, fsync, policy, replicas)
	check(t, r.raw.Do(r.ctx, "ACL", "SETUSER", "default", "-config").Err())
	wantSettings(appendonly, policy, replicas)
}
