package move

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/concur"
	"github.com/anydelay/anydelay/internal/shared/payload"
	"github.com/anydelay/anydelay/internal/shared/stamps"
)

const (
	maxBatchBytes   = 1 << 20
	batchesInFlight = 4
	restorePause    = 250 * time.Millisecond
)

// Restorer puts listed messages on a topic, with their IDs, and each retry in its own group.
//
// A restore is a publish, made now: it undoes an earlier purge, and replaces a named message or another version of a
// timer. Any other message that is already waiting is left as it is. Logs would deliver such a message twice, so the
// restorer reads the topic first, and keeps the ID of all that waits. It is not safe for concurrent use, or after an error.
type Restorer struct {
	backend driver.Backend
	to      *broker   // where messages go: the backend itself, or the new broker of a pair
	all     []*broker // where other versions of a timer may be
	lister  driver.Lister
	topic   string

	// copies has what waits, by group, with "" for all. The value is the Unix second at which
	// a copy is to start if it was stored here and has not been listed since, and otherwise 0.
	copies   map[string]map[driver.ID]uint32
	versions map[driver.ID]driver.ID // by timer
	groups   map[string]bool         // that exist

	// Skipped counts the messages that were already waiting, and Overdue those that were stored after their time.
	Skipped, Overdue int
	// Created has the groups that a retry needed, and that did not exist.
	Created []string
}

// NewRestorer reads all that waits on the topic.
func NewRestorer(ctx context.Context, backend driver.Backend, topic string) (*Restorer, error) {
	r := &Restorer{backend: backend, topic: topic, copies: map[string]map[driver.ID]uint32{}, versions: map[driver.ID]driver.ID{}}
	var err error
	if p, ok := backend.(*Pair); ok {
		r.to, r.all, r.lister = p.to, []*broker{p.to, p.from}, p
		err = p.syncOnce(ctx, topic)
	} else {
		r.to, err = newBroker("the broker", backend)
		r.all, r.lister = []*broker{r.to}, r.to
	}
	if err == nil {
		r.groups, err = r.to.Groups(ctx, topic)
	}
	if err != nil {
		return nil, err
	}
	for p, err := range r.lister.Waiting(ctx, topic, driver.Query{}) {
		if err != nil {
			return nil, fmt.Errorf("list what waits on %s: %w", topic, err)
		}
		p.Timer = payload.TimerOf(p.Payload)
		r.remember(p, 0)
	}
	return r, nil
}

// remember adds a copy, in place of those of its timer's other version.
func (r *Restorer) remember(p driver.Pending, at uint32) {
	if r.copies[p.Group] == nil {
		r.copies[p.Group] = map[driver.ID]uint32{}
	}
	if r.copies[p.Group][p.ID] = at; p.Timer == (driver.ID{}) {
		return
	}
	if other := r.versions[p.Timer]; other != p.ID {
		for _, ids := range r.copies {
			delete(ids, other)
		}
		r.versions[p.Timer] = p.ID
	}
}

// waits reports whether the message would reach a group twice. One that a group retries has been to all the others.
func (r *Restorer) waits(p driver.Pending) bool {
	for group, ids := range r.copies {
		if _, found := ids[p.ID]; found && (group == p.Group || group == "" || p.Group == "") {
			return true
		}
	}
	return false
}

// restorePlan is the calls for some messages, in their order. No two of one list have the same key and group.
type restorePlan struct {
	replace []driver.ID
	put     []driver.Pending // named messages, which take the place of their copies in one step
	imports []driver.Pending
}

func (r *Restorer) plan(messages []driver.Pending) (plan restorePlan) {
	type place struct {
		id    driver.ID
		group string
	}
	last, replaced := map[place]int{}, map[driver.ID]bool{}
	for i, p := range messages {
		switch {
		case p.Timer != driver.ID{} && r.versions[p.Timer] != p.ID:
			replaced[p.Timer] = true
		case p.ID.Named() && p.Group == "" && p.At.After(time.Now()): // it replaces itself
		case r.waits(p):
			r.Skipped++
			continue
		}
		r.remember(p, uint32(p.At.Unix()))
		last[place{p.ID, p.Group}] = i
	}
	plan.replace = slices.Collect(maps.Keys(replaced))
	for i, p := range messages {
		at, planned := last[place{p.ID, p.Group}]
		if _, stays := r.copies[p.Group][p.ID]; !planned || at != i || !stays {
			continue
		}
		if !p.At.After(time.Now()) {
			r.Overdue++
		}
		if p.ID.Named() && p.Group == "" {
			plan.put = append(plan.put, p)
		} else {
			plan.imports = append(plan.imports, p)
		}
	}
	return plan
}

// Restore returns once each message is stored, or found to be waiting. A version of a timer has its Timer set, and of
// several the last wins. It tries until ctx ends, which also outlasts the 2 s for which a purged topic takes no import.
func (r *Restorer) Restore(ctx context.Context, messages []driver.Pending) error {
	plan := r.plan(messages)
	for _, p := range plan.imports {
		if err := r.createGroup(ctx, p.Group); err != nil {
			return err
		}
	}
	// Other versions go first. The other order could withdraw both an import and the call that a program makes meanwhile.
	for timers := range slices.Chunk(plan.replace, maxBatch) {
		for _, b := range r.all {
			if err := retry(ctx, func() error {
				return b.Apply(ctx, r.topic, driver.Change{Stamp: stamps.At(time.Now()), Replace: timers})
			}); err != nil {
				return err
			}
		}
	}
	return cmp.Or(inBatches(ctx, plan.put, r.put), inBatches(ctx, plan.imports, r.importNow))
}

func (r *Restorer) createGroup(ctx context.Context, group string) error {
	if _, exists := r.groups[group]; exists || group == "" || slices.Contains(r.Created, group) {
		return nil
	}
	for _, b := range r.all {
		if err := retry(ctx, func() error { return b.CreateGroup(ctx, r.topic, group) }); err != nil {
			return fmt.Errorf("create group %s: %w", group, err)
		}
	}
	r.Created = append(r.Created, group)
	return nil
}

func (r *Restorer) put(ctx context.Context, batch []driver.Pending) error {
	records := make([]driver.Record, len(batch))
	for i, p := range batch {
		records[i] = p.Record
	}
	return r.backend.Put(ctx, r.topic, records)
}

func (r *Restorer) importNow(ctx context.Context, batch []driver.Pending) error {
	now := time.Now()
	stamp, items := stamps.At(now), make([]driver.Item, len(batch))
	for i, p := range batch {
		items[i] = driver.Item{Pending: p, Stamp: stamp}
	}
	return r.to.Import(ctx, r.topic, now, items)
}

// inBatches stores messages in batches that a backend takes, a few at a time.
func inBatches(ctx context.Context, messages []driver.Pending, store func(context.Context, []driver.Pending) error) error {
	var calls errgroup.Group
	calls.SetLimit(batchesInFlight)
	for len(messages) > 0 {
		count, size := 1, len(messages[0].Payload)
		for ; count < min(len(messages), maxBatch) && size+len(messages[count].Payload) <= maxBatchBytes; count++ {
			size += len(messages[count].Payload)
		}
		batch := messages[:count]
		messages = messages[count:]
		calls.Go(func() error { return retry(ctx, func() error { return store(ctx, batch) }) })
	}
	return calls.Wait()
}

// retry repeats a call until it succeeds, fails for good, or ctx ends.
func retry(ctx context.Context, call func() error) error {
	var cause error
	for {
		err := call()
		if err == nil || errors.Is(err, driver.ErrRefused) || errors.Is(err, driver.ErrInvalid) || errors.Is(err, driver.ErrNoGroup) {
			return err
		}
		if cause == nil || ctx.Err() == nil { // an interrupted call does not name the cause
			cause = err
		}
		if !concur.Sleep(ctx, restorePause) {
			return cause
		}
	}
}

// Missing reads the topic again, and counts the restored messages that should still be waiting, but are not.
// Those were withdrawn meanwhile, or by a cancel that the broker still remembers: an import does not say which it drops.
func (r *Restorer) Missing(ctx context.Context) (count int, example driver.ID, err error) {
	for p, err := range r.lister.Waiting(ctx, r.topic, driver.Query{NoPayloads: true}) {
		if err != nil {
			return 0, example, fmt.Errorf("list what waits on %s: %w", r.topic, err)
		}
		if ids := r.copies[p.Group]; ids[p.ID] != 0 {
			ids[p.ID] = 0
		}
	}
	const clockError = time.Second
	ahead := time.Now().Add(clockError).Unix()
	for _, ids := range r.copies {
		for id, at := range ids {
			if int64(at) > ahead {
				count, example = count+1, id
			}
		}
	}
	return count, example, nil
}
