package conformance

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// result sums up a random run. Deliveries are counted over all groups.
type result struct {
	seed            uint64
	messages, calls int
	injected        int
	survived        map[string]int // by kind of fault
	violations      map[violation]int
	excused         map[string]int // duplicates, by cause

	timers          map[string]int // versions, by what became of them
	snoozes, pauses int
	poisons, deaths int
	// rate is one group's, per ratePeriod, and peak its most calls in ten periods.
	rate, peak int

	listings, listedWrongly, purged int
}

func newResult(seed uint64) result {
	return result{seed: seed, survived: map[string]int{}, violations: map[violation]int{}, excused: map[string]int{}, timers: map[string]int{}}
}

// count adds a message whose Publish returned nil.
func (r *result) count(s *idHistory) {
	r.messages++
	if s.withdrawnBy == purgedLabel {
		r.purged++
	}
	if s.timer != "" {
		r.timers[cmp.Or(s.withdrawnBy, "left alone")]++
	}
}

const resultHeader = "| Backend | Seed | Messages | Handler calls | Faults survived | Lost | Early | Wrongly delivered " +
	"| Duplicated without cause | Duplicated as allowed | By cause " +
	"| Timer versions | Snoozes | Pauses | Poison messages | Deaths by poison | Not contained | Peak of the rate | Over the rate " +
	"| Listings | Listed wrongly | Purged |\n" +
	"|---|--:|--:|--:|---|--:|--:|--:|--:|--:|---|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|--:|\n"

// row is a line of a Markdown table. It names the backend by its package's folder, where go test runs.
func (r *result) row() string {
	folder, _ := os.Getwd() // only a label
	survived, kinds := itemize(r.survived)
	excused, causes := itemize(r.excused)
	versions, fates := itemize(r.timers)
	row := "|"
	for _, cell := range []any{
		filepath.Base(folder), r.seed, r.messages, r.calls, fmt.Sprintf("%d of %d: %s", survived, r.injected, kinds),
		r.violations[lost], r.violations[early], r.violations[unwanted] + r.violations[altered], r.violations[duplicated], excused, causes,
		fmt.Sprintf("%d: %s", versions, fates), r.snoozes, r.pauses, r.poisons, r.deaths, r.violations[uncontained],
		fmt.Sprint(10*r.peak/max(r.rate, 1), "%"), r.violations[tooFast], r.listings, r.listedWrongly, r.purged,
	} {
		row += " " + strings.TrimSuffix(fmt.Sprint(cell), ": ") + " |"
	}
	return row + "\n"
}

// itemize sums counts, and lists them by name.
func itemize(counts map[string]int) (total int, list string) {
	var items []string
	for _, name := range slices.Sorted(maps.Keys(counts)) {
		total += counts[name]
		items = append(items, fmt.Sprint(counts[name], " ", name))
	}
	return total, strings.Join(items, ", ")
}

// appendTo adds the row to the table in a file, which several backends can share.
func (r *result) appendTo(path string) error {
	text := r.row()
	if info, err := os.Stat(path); err != nil || info.Size() == 0 {
		text = resultHeader + text
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o666)
	if err != nil {
		return err
	}
	_, err = file.WriteString(text)
	return errors.Join(err, file.Close())
}
