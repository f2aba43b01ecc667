package conformance

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/anydelay/anydelay/delay"
)

// violation is a way in which a message can break the contract.
type violation string

const (
	lost        violation = "lost"
	early       violation = "early"
	late        violation = "late"
	duplicated  violation = "duplicated"
	unwanted    violation = "wrongly delivered"
	altered     violation = "altered"
	miscounted  violation = "miscounted"
	tooFast     violation = "over the rate"
	uncontained violation = "not contained"
)

// findings holds the first problem with each ID, by kind of violation.
type findings map[violation]map[delay.ID]string

func (f *findings) add(o violation, id delay.ID, format string, args ...any) {
	if *f == nil {
		*f = findings{}
	}
	if (*f)[o] == nil {
		(*f)[o] = map[delay.ID]string{}
	}
	if (*f)[o][id] == "" {
		(*f)[o][id] = fmt.Sprintf(format, args...)
	}
}

// err names every offending ID, and explains the first few of each kind.
func (f findings) err(where string) error {
	const explained = 10
	if len(f) == 0 {
		return nil
	}
	var text strings.Builder
	fmt.Fprintf(&text, "in %s:", where)
	for _, o := range slices.Sorted(maps.Keys(f)) {
		fmt.Fprintf(&text, "\n%s: %d", o, len(f[o]))
		ids := slices.SortedFunc(maps.Keys(f[o]), func(a, b delay.ID) int { return bytes.Compare(a[:], b[:]) })
		for _, id := range ids[:min(explained, len(ids))] {
			fmt.Fprintf(&text, "\n  %v %s", id, f[o][id])
		}
		if len(ids) > explained {
			fmt.Fprintf(&text, "\n  and %v", ids[explained:])
		}
	}
	return errors.New(text.String())
}

func (c *check) report(where string, f findings) {
	c.Helper()
	if err := f.err(where); err != nil {
		c.Errorf("%v", err)
	}
}
