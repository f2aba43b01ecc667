package logengine

import (
	"cmp"
	"context"
	"iter"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/shared/tally"
)

// redriveTimeout bounds the wait for one page's writes, during which others may be unable to reach the letters.
const redriveTimeout = time.Minute

// pruning says whether browse deletes the letters that were cancelled or replaced, which no other call would.
type pruning int

const (
	noPruning pruning = iota
	tryToPrune
	mustPrune
)

// browse passes on the letters that stand.
func (b *Backend) browse(ctx context.Context, topic, name string, g Group, selection Selection, prune pruning, visit PageVisitor) error {
	withdrawals, began := b.ownWithdrawals(topic), time.Now()
	return g.Browse(ctx, selection, func(ctx context.Context, page []Letter, remove func([]Letter) error) (bool, error) {
		records := make([]*envelope.Record, len(page))
		for i := range page {
			records[i] = &page[i].Record
			records[i].FindTimer()
		}
		withdrawn, err := withdrawals.ofLetters(ctx, records, began)
		if err != nil {
			return false, err
		}
		var standing, gone []Letter
		for i, l := range page {
			if withdrawn[i] {
				gone = append(gone, l)
			} else {
				standing = append(standing, l)
			}
		}
		if prune != noPruning && len(gone) > 0 {
			if err := remove(gone); err != nil && prune == mustPrune {
				return false, err
			} else if err != nil && ctx.Err() == nil {
				b.config.Logger.Warn("cancelled dead letters are passed over, but could not be deleted", "topic", topic, "group", name, "error", err)
				prune = noPruning
			}
		}
		return visit(ctx, standing, remove)
	})
}

func (b *Backend) countDeadLetters(ctx context.Context, topic string, counts []driver.GroupStats) error {
	groups, err := b.transport.Groups(ctx, topic)
	for i := range counts {
		if counted := &counts[i]; err == nil && groups[counted.Name] != nil {
			counted.Dead, err = b.countLetters(ctx, topic, counted.Name, groups[counted.Name], noPruning)
		}
	}
	return err
}

func (b *Backend) countLetters(ctx context.Context, topic, name string, g Group, prune pruning) (count int64, err error) {
	err = b.browse(ctx, topic, name, g, Selection{}, prune, func(_ context.Context, page []Letter, _ func([]Letter) error) (bool, error) {
		count += int64(len(page))
		return true, nil
	})
	return count, err
}

// DeadLetters implements [driver.Backend].
func (b *Backend) DeadLetters(ctx context.Context, topic, name string) iter.Seq2[driver.DeadLetter, error] {
	letters := func(yield func(driver.DeadLetter, error) bool) {
		more := true
		g, err := findGroup(ctx, b.transport, topic, name)
		if err == nil {
			err = b.browse(ctx, topic, name, g, Selection{Contents: true}, tryToPrune, func(_ context.Context, page []Letter, _ func([]Letter) error) (bool, error) {
				for i := 0; more && i < len(page); i++ {
					more = yield(page[i].DeadLetter(), nil)
				}
				return more, nil
			})
		}
		if more && err != nil {
			yield(driver.DeadLetter{}, err)
		}
	}
	if b.config.HoldsLetters {
		return readAhead(letters) // or a loop's body that redrives a letter would wait for its own listing
	}
	return letters
}

// Redrive implements [driver.Backend].
func (b *Backend) Redrive(ctx context.Context, topic, name string, ids []driver.ID) (int, error) {
	return b.takeLetters(ctx, topic, name, ids, true)
}

// Discard implements [driver.Backend].
func (b *Backend) Discard(ctx context.Context, topic, name string, ids []driver.ID) (int, error) {
	return b.takeLetters(ctx, topic, name, ids, false)
}

// takeLetters deletes the letters with those IDs, and with redrive first sends them to their group.
func (b *Backend) takeLetters(ctx context.Context, topic, name string, ids []driver.ID, redrive bool) (taken int, err error) {
	g, err := findGroup(ctx, b.transport, topic, name)
	if err != nil {
		return 0, err
	}
	began, found := envelope.NewStamp(), make(map[driver.ID]bool, len(ids))
	for _, id := range ids {
		found[id] = false
	}
	err = b.browse(ctx, topic, name, g, Selection{found, redrive}, tryToPrune, func(ctx context.Context, page []Letter, remove func([]Letter) error) (_ bool, err error) {
		var letters, duplicates []Letter
		for _, l := range page {
			if again, wanted := found[l.ID]; again {
				duplicates = append(duplicates, l)
			} else if wanted {
				found[l.ID], letters = true, append(letters, l)
			}
		}
		if redrive && len(letters) > 0 {
			letters, err = sendAgain(ctx, g, letters, began)
		}
		if failure := remove(append(duplicates, letters...)); failure != nil {
			return false, cmp.Or(err, failure)
		}
		taken += len(letters)
		tally.Add(ctx, len(letters))
		return taken < len(ids), err
	})
	return taken, err
}

// sendAgain returns the letters whose new records the broker has stored, with an error too.
func sendAgain(ctx context.Context, g Group, letters []Letter, began envelope.Stamp) (stored []Letter, err error) {
	ctx, cancel := context.WithTimeout(ctx, redriveTimeout)
	defer cancel()
	records := make([]envelope.Record, len(letters))
	for i, l := range letters {
		records[i] = l.Redrive(began)
	}
	writes, err := g.Send(ctx, records)
	for i, w := range writes {
		failure := Await(ctx, w)
		if err = cmp.Or(err, failure); failure == nil {
			stored = append(stored, letters[i])
		}
	}
	return stored, err
}
