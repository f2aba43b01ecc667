package stamps

import (
	"slices"
	"sync"
	"testing"
	"time"
)

func TestStampsRiseThoughTheClockDoesNot(t *testing.T) {
	now := time.Now()
	var clocks [4][]int64
	var wg sync.WaitGroup
	for g := range clocks {
		wg.Go(func() {
			for i := range 1000 {
				clocks[g] = append(clocks[g], At(now.Add(-time.Duration(i)*time.Hour)).Clock)
			}
		})
	}
	wg.Wait()
	for _, seen := range clocks {
		if !slices.IsSorted(seen) {
			t.Error("a stamp went back")
		}
	}
	if distinct := len(slices.Compact(slices.Sorted(slices.Values(slices.Concat(clocks[:]...))))); distinct != 4000 {
		t.Errorf("%d distinct stamps of 4000", distinct)
	}
}
