package group

// This file is what a client can do with a group of which it is no member.

import (
	"context"
	"errors"
	"strings"

	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
)

// moverSuffix ends a mover's client ID. Its subscription says so too, but a broker shows none during a rebalance.
const moverSuffix = ".anydelay-mover"

// CountMembers counts a group's members, other than movers.
func CountMembers(ctx context.Context, coordinator *wire.Coordinator) (count int, err error) {
	ids, err := coordinator.ClientIDs(ctx)
	for _, id := range ids {
		if !strings.HasSuffix(id, moverSuffix) {
			count++
		}
	}
	return count, err
}

// Verify takes back what a truncation of the partition has undone, as the next member to read it would.
// The partition's end must have been asked for after the commit that the progress is from.
func (p *Progress) Verify(ctx context.Context, cluster *wire.Cluster, partition wire.Partition, end int64) error {
	if last, anchored := p.history.last(); p.end() <= end {
		if !anchored {
			return nil
		}
		if err := cluster.Verify(ctx, partition, &last); !errors.Is(err, wire.ErrTruncated) {
			return err
		}
	}
	intact, err := p.history.intact(ctx, cluster, partition)
	if err == nil {
		p.truncate(intact.end())
	}
	return err
}

// SkipToEnd settles all that some partitions hold, for a group with no members. It leaves any other group alone.
func SkipToEnd(ctx context.Context, cluster *wire.Cluster, group string, partitions []wire.Partition) error {
	// The members come first, or one that read past the ends and then left would have its commits undone.
	coordinator := cluster.Coordinator(group)
	if members, err := coordinator.ClientIDs(ctx); err != nil || len(members) > 0 {
		return err
	}
	ends, err := cluster.Offsets(ctx, wire.End, partitions...)
	if err != nil {
		return err
	}
	commits := map[wire.Partition]wire.Commit{}
	for p, end := range ends {
		if end == 0 {
			continue
		}
		anchor, err := cluster.AnchorAt(ctx, p, end-1)
		if err != nil {
			return err
		}
		progress := Progress{Offset: end, history: history{anchor}}
		commits[p], _ = progress.commit()
	}
	if len(commits) == 0 {
		return nil
	}
	if err := coordinator.Commit(ctx, wire.NoMember, commits); !isRebalance(err) { // which says that a member has joined
		return err
	}
	return nil
}
