package group

// This file is the metadata of a commit: varints, each the step from one edge of a span of
// settled offsets to the next. Anchors follow as further steps, from an offset that no
// partition reaches, so that a reader which knows of none takes them for harmless spans.
// A last such span says whether the partition is in use, and which offsets are redelivered.

import (
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
)

const (
	progressKind    = "adp"
	progressVersion = 1

	// maxPackedBytes keeps a commit's metadata within Kafka's default of 4,096 characters.
	maxPackedBytes = 3000

	// anchorsFrom is the edge at which the anchors begin. The next step is their number.
	anchorsFrom = 1 << 62
	// The last span begins redeliveredBelow after useFrom. Its length says whether the partition is in use.
	useFrom                 = 3 << 61
	idleLength, inUseLength = 1, 2
)

// commit returns as much of the progress as a commit can hold. Settled
// offsets are left out only if cut is not 0, and then from cut on.
func (p *Progress) commit() (c wire.Commit, cut int64) {
	anchors, anchorsLength := packAnchors(p.history.sample(p.history.end()))
	var packed []byte
	at := p.Offset
	for _, s := range p.spans {
		if len(packed)+len(anchors) >= maxPackedBytes {
			cut = at
			break
		}
		packed = binary.AppendUvarint(binary.AppendUvarint(packed, uint64(s.from-at)), uint64(s.to-s.from))
		at = s.to
	}
	if len(anchors) > 0 {
		packed = append(binary.AppendUvarint(packed, uint64(anchorsFrom-at)), anchors...)
		at = anchorsFrom + anchorsLength
	}
	packed = p.appendUse(packed, at)
	c.Offset = p.Offset
	if len(packed) > 0 {
		c.Metadata = fmt.Sprintf("%s%d:%s", progressKind, progressVersion, base64.RawURLEncoding.EncodeToString(packed))
	}
	return c, cut
}

// appendUse appends the last span, after the edge at, unless it would say nothing.
func (p *Progress) appendUse(packed []byte, at int64) []byte {
	below, length := p.redeliveredBelow, uint64(idleLength)
	if below <= p.Offset {
		below = 0
	}
	if p.inUse {
		length = inUseLength
	} else if below == 0 {
		return packed
	}
	return binary.AppendUvarint(binary.AppendUvarint(packed, uint64(useFrom+below-at)), length)
}

// packAnchors also returns the sum of its steps. It writes no step of 0, which would join two spans.
func packAnchors(anchors history) (packed []byte, length int64) {
	if len(anchors) == 0 {
		return nil, 0
	}
	packed, length = binary.AppendUvarint(nil, uint64(len(anchors))), int64(len(anchors))
	previous := int64(-1)
	for _, a := range anchors {
		packed = binary.AppendUvarint(binary.AppendUvarint(packed, uint64(a.Offset-previous)), uint64(a.Checksum)+1)
		previous, length = a.Offset, length+a.Offset-previous+int64(a.Checksum)+1
	}
	return packed, length
}

// unpackAnchors is given the edges from anchorsFrom on. It returns nothing if they were cut short.
func unpackAnchors(edges []int64) (anchors history) {
	if len(edges) < 2 || edges[0] != anchorsFrom || edges[1]-edges[0] != int64(len(edges)/2-1) {
		return nil
	}
	offset := int64(-1)
	for i := 2; i < len(edges); i += 2 {
		offset += edges[i] - edges[i-1]
		anchors = append(anchors, wire.Anchor{Offset: offset, Checksum: uint32(edges[i+1] - edges[i] - 1)})
	}
	return anchors
}

// ReadProgress reads a commit. Metadata that another program wrote counts for
// nothing, which can only repeat records. An error wraps [envelope.ErrNewer].
func ReadProgress(c wire.Commit) (Progress, error) {
	bare := Progress{Offset: c.Offset}
	head, text, _ := strings.Cut(c.Metadata, ":")
	digits, ours := strings.CutPrefix(head, progressKind)
	version, _ := strconv.Atoi(digits)
	if ours && version > progressVersion {
		return bare, fmt.Errorf("a committed offset: %w", envelope.ErrNewer)
	}
	packed, err := base64.RawURLEncoding.DecodeString(text)
	if !ours || version < 1 || err != nil {
		return bare, nil
	}

	var edges []int64
	for at := c.Offset; len(packed) > 0; {
		step, n := binary.Uvarint(packed)
		if n <= 0 || step == 0 || step > uint64(math.MaxInt64-at) {
			return bare, nil
		}
		at += int64(step)
		edges, packed = append(edges, at), packed[n:]
	}
	spanEdges, _ := slices.BinarySearch(edges, anchorsFrom)
	if len(edges)%2 != 0 || spanEdges%2 != 0 {
		return bare, nil
	}
	p := bare
	if last := len(edges) - 2; last >= 0 && edges[last] >= useFrom {
		p.redeliveredBelow, p.inUse = edges[last]-useFrom, edges[last+1]-edges[last] == inUseLength
		edges = edges[:last]
	}
	for pair := range slices.Chunk(edges[:spanEdges], 2) {
		p.spans = append(p.spans, span{pair[0], pair[1]})
	}
	p.history = unpackAnchors(edges[spanEdges:])
	return p, nil
}
