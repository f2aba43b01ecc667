package sqlite

import (
	"strings"
	"testing"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
)

func TestRemoveNamespace(t *testing.T) {
	path := tempPath(t)
	b, neighbour := open(t, path, Config{}), open(t, path, Config{Namespace: "neighbour"})
	for _, each := range []*backend{b, neighbour} {
		useEverything(t, each, "topic")
		check(t, each.Apply(t.Context(), "topic", driver.Change{Stamp: stampNow(), Cancel: []driver.ID{newID(time.Now())}}))
	}
	put(t, b, "other", time.Now().Add(time.Hour), deleteBatchSize+1)

	check(t, b.RemoveNamespace(t.Context(), driver.Usage{}))
	for _, table := range append([]string{"anydelay_topics", "anydelay_groups", "anydelay_messages", "anydelay_deliveries"}, addedTables...) {
		if all := countRows(t, b, table); all == 0 || countRows(t, b, table+inNamespace, "neighbour") != all {
			t.Errorf("%s has %d rows, want just the neighbour's", table, all)
		}
	}
	wantRowsInEach(t, b, []string{"anydelay_stamps", "anydelay_histories", "anydelay_consumers"}, 1)
}

func TestPingNoticesANewerFormat(t *testing.T) {
	path := tempPath(t)
	b := open(t, path, Config{})
	check(t, b.Ping(t.Context()))
	execOutside(t, outside(t, path), "UPDATE anydelay_format SET version = 2")
	wantError(t, b.Ping(t.Context()), driver.ErrRefused, "newer format 2")
}

func TestDescribe(t *testing.T) {
	got, err := open(t, tempPath(t), Config{}).Describe(t.Context())
	check(t, err)
	if !strings.HasPrefix(got.Version, "3.") || got.Durability[0] != (driver.Setting{Name: "journal_mode", Value: "wal"}) {
		t.Errorf("got %+v", got)
	}
}
