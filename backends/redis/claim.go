package redis

import (
	"context"
	"errors"
	"math/rand/v2"
	"strconv"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/concur"
	"github.com/anydelay/anydelay/internal/shared/limits"
)

const (
	// A claim stays within these, so that it blocks the server for only a few milliseconds.
	claimRecords = 500
	claimBytes   = 4 << 20

	// claimGrace is how long Fetch waits for a claim's reply after its context has ended.
	claimGrace = time.Second

	// maxScoreSkew is how much later than the claim's horizon an entry's own due or retry time may be. Beyond
	// that the entry is misplaced: another program must have written it, or changed its score.
	maxScoreSkew = time.Minute
)

// newToken returns a lease's token, which is also the score of its claims in the claimed set. So it is a
// number that a float holds exactly, and that every version of Redis prints the same way: 15 digits, the
// last not 0.
func newToken() string { return strconv.FormatInt((1e14+rand.Int64N(9e14))|1, 10) }

// claim takes due messages under a new lease. If it may have failed halfway, the lease's token stays in pendingToken.
func (s *subscription) claim(ctx context.Context, limit driver.Limit) ([]*driver.Claim, error) {
	ctx, release := concur.WithGrace(ctx, claimGrace)
	defer release()

	sent := time.Now()
	s.pendingToken = newToken()
	claimed, horizon, err := s.runClaim(ctx, limit)
	for err == nil && claimed.lacksPayloads() {
		var stillHeld bool
		if claimed.payloads, stillHeld, err = s.readPayloads(ctx, claimed.members); err == nil && !stillHeld {
			claimed, horizon, err = s.runClaim(ctx, limit)
		}
	}
	if err != nil {
		return nil, err
	}

	l := &heldLease{token: s.pendingToken, extended: sent}
	claims, misplaced := l.claims(claimed, horizon.Add(maxScoreSkew))
	if err := s.settleMisplaced(ctx, l, misplaced); err != nil {
		return nil, err
	}
	s.pendingToken = ""
	return claims, nil
}

// runClaim runs the claim script with pendingToken, and sets the timer for the next due message or expiring
// lease. It also returns the horizon: the latest due time that the script would have claimed.
func (s *subscription) runClaim(ctx context.Context, limit driver.Limit) (entries, time.Time, error) {
	b := s.backend
	most := b.topics.get(s.topic).batchSize(claimRecords)
	sent := time.Now()
	reply, err := b.run(ctx, claimScript, s.topic, s.group, append(scriptArgs(7), s.pendingToken, b.lease.Microseconds(),
		sent.Add(s.roundTrips.lead().lookahead).UnixMicro(), min(limit.Records, most), min(limit.Bytes, claimBytes), most,
		s.roundTrips.slow()))
	if err != nil {
		return entries{}, time.Time{}, err
	}
	s.roundTrips.add(time.Since(sent))
	s.timer.setWakeLead(s.roundTrips.lead().wake)
	if reply == int64(0) {
		s.pendingToken = "" // there is no lease to end
		return entries{}, time.Time{}, driver.ErrPaused
	}
	fields, _ := reply.([]any)
	if len(fields) != 4 {
		return entries{}, time.Time{}, errBadReply
	}
	if nextDue := numberAt(fields, 0); nextDue >= 0 {
		s.timer.fireBeforeDue(time.UnixMicro(nextDue))
	}
	if untilExpiry := numberAt(fields, 1); untilExpiry >= 0 {
		s.timer.fireWithin(time.Duration(min(untilExpiry, maxPollInterval.Microseconds())) * time.Microsecond)
	}
	claimed, err := parseEntries(fields[3])
	return claimed, time.UnixMicro(numberAt(fields, 2)), err
}

// readPayloads reads the payloads that the claim script left out. They are valid only if the lease still
// holds every ID afterwards, since a cancel or a replacement removes the ID from the lease.
func (s *subscription) readPayloads(ctx context.Context, ids []any) (payloads []any, stillHeld bool, err error) {
	b := s.backend
	if cluster, ok := b.client.(*goredis.ClusterClient); ok && cluster.Options().ReadOnly {
		return nil, false, nil // these reads would go to replicas, which may lag
	}
	prefix := keyPrefix(b.topics.namespace, s.topic)
	read := goredis.NewSliceCmd(ctx, append([]any{"hmget", prefix + "payloads"}, ids...)...)
	count := goredis.NewIntCmd(ctx, "zcount", prefix+"group:"+s.group+":claimed", s.pendingToken, s.pendingToken)
	_, err = await(ctx, b, func() ([]goredis.Cmder, error) {
		// Counting after the read avoids MULTI, which a server at its maxmemory would refuse.
		return b.client.Pipelined(ctx, func(pipe goredis.Pipeliner) error {
			return errors.Join(pipe.Process(ctx, read), pipe.Process(ctx, count))
		})
	})
	if err != nil {
		return nil, false, err
	}
	return read.Val(), count.Val() == int64(len(ids)), nil
}

// claims turns a claim script's entries into claims. For misplaced entries it returns steps instead: one
// that is no message moves to the foreign hash, and one that is not yet due goes back to the queue at its
// own time.
func (l *heldLease) claims(claimed entries, latest time.Time) (claims []*driver.Claim, misplaced []step) {
	slab := make([]struct {
		driver.Claim
		receipt
	}, len(claimed.members))
	claims = make([]*driver.Claim, 0, len(slab))
	for i := range slab {
		record, isID := claimed.record(i)
		failure := claimed.failure(i)
		start := record.ID.Due()
		if failure.at.After(start) {
			start = failure.at
		}
		switch early := start.After(latest); {
		case !isID, early && (len(record.Payload) == 0 || start.Sub(latest) > limits.Delay):
			misplaced = append(misplaced, step{action: "foreign", token: l.token, ids: []byte(claimed.member(i))})
		case early:
			misplaced = append(misplaced, step{action: "queue", token: l.token, ids: []byte(claimed.member(i)), at: start.UnixMicro()})
		default:
			slot := &slab[i]
			slot.lease = l
			slot.Claim = driver.Claim{
				Record: record, NotBefore: failure.at, Failures: failure.failures, Error: failure.reason,
				Checked: l.extended, Receipt: &slot.receipt,
			}
			slot.Note, slot.Redelivered = claimed.note(i)
			claims = append(claims, &slot.Claim)
		}
	}
	l.unsettled = len(claims)
	return claims, misplaced
}

func (s *subscription) settleMisplaced(ctx context.Context, l *heldLease, misplaced []step) error {
	if len(misplaced) == 0 {
		return nil
	}
	foreign := 0
	for _, entry := range misplaced {
		if entry.action == "foreign" {
			foreign++
		}
	}
	if l.unsettled == 0 {
		misplaced = append(misplaced, step{action: "end", token: l.token})
	}
	if err := s.settle(ctx, misplaced); err != nil {
		return err
	}
	if foreign > 0 {
		s.backend.logForeign(s.topic, foreign)
	}
	return nil
}

func (b *backend) logForeign(topic string, count int) {
	b.logger.Warn("set aside entries that are not messages", "topic", topic, "count", count,
		"key", keyPrefix(b.topics.namespace, topic)+"foreign")
}
