package main

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/anydelay/anydelay/delay"
)

// statsObject is what a script reads from "stats --json" on a broker that can count.
type statsObject struct {
	Scheduled, Ladder *int64
	Kept              int64
	Groups            []struct {
		Name                string
		Due, Dead, Retrying int64
	}
}

func TestUnknownCountsAreShownSo(t *testing.T) {
	stats := delay.Stats{Scheduled: -1, Ladder: -1, Kept: -1, Groups: []delay.GroupStats{{Name: "a", Due: -1}, {Name: "b", Dead: -1, Retrying: -1}}}
	const wantJSON = `{"scheduled":null,"ladder":null,"kept":null,"groups":[{"name":"a","due":null,"dead":0,"retrying":0},{"name":"b","due":0,"dead":null,"retrying":null}]}`
	if got, err := json.Marshal(statsJSONOf(stats)); err != nil || string(got) != wantJSON {
		t.Errorf("the JSON is %s, %v", got, err)
	}
	const wantWords = "scheduled unknown ladder unknown kept unknown GROUP DUE DEAD RETRYING a unknown 0 0 b 0 unknown unknown"
	if got := string(statsTable(stats)); strings.Join(strings.Fields(got), " ") != wantWords {
		t.Errorf("the table is\n%s", got)
	}
	if got := inspectHint(stats); !strings.Contains(got, "cannot count retries") {
		t.Errorf("the hint is %q", got)
	}
}
