package delay

import (
	"encoding/binary"
	"hash/fnv"
	"slices"
	"time"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/fields"
)

const (
	listedTag fields.Tag = 2 * (iota + 1)
	aloneTag
	outlastedTag
	aloneOccurrenceTag
	aloneNextTag
)

// maxListed keeps an entry within the size that a [driver.StartKeeper] takes.
const maxListed = 1000

// attemptKey stands for one attempt at one version of a message. A retry, redrive or replacement has another.
type attemptKey uint64

func keyOf(claim *driver.Claim) attemptKey {
	const checksumEnd = 5 // of a payload
	data := slices.Concat(claim.ID[:], claim.Payload[:min(len(claim.Payload), checksumEnd)])
	data = binary.AppendVarint(binary.AppendVarint(data, startTime(claim).UnixMilli()), int64(claim.Failures))
	hash := fnv.New64a()
	_, _ = hash.Write(data) // documented never to fail
	return attemptKey(max(hash.Sum64(), 1))
}

// startEntry is what a consumer has written down, so that its successor can tell what it died of.
type startEntry struct {
	listed []attemptKey // redelivered claims that are running, or about to
	alone  aloneRun
}

// aloneRun is a suspect's run. Its key is 0 if there is none.
type aloneRun struct {
	key attemptKey
	// outlasted says that it ran for so long that other handlers were let in.
	outlasted bool
	// occurrence and next are a schedule's, so that a successor can give up on that occurrence alone.
	occurrence, next time.Time
}

// encode returns no bytes for an empty entry.
func (e startEntry) encode() []byte {
	if len(e.listed) == 0 && e.alone.key == 0 {
		return nil
	}
	var listed []byte
	for _, key := range slices.Sorted(slices.Values(e.listed)) {
		listed = binary.BigEndian.AppendUint64(listed, uint64(key))
	}
	encoded := fields.Map{listedTag: string(listed)}
	putNumber(encoded, aloneTag, uint64(e.alone.key))
	if e.alone.outlasted {
		putNumber(encoded, outlastedTag, 1)
	}
	putTime(encoded, aloneOccurrenceTag, e.alone.occurrence)
	putTime(encoded, aloneNextTag, e.alone.next)
	return encoded.Append(nil)
}

func decodeStartEntry(encoded []byte) (startEntry, error) {
	found, _, err := fields.Read(encoded)
	e := startEntry{alone: aloneRun{
		key: attemptKey(getNumber(found, aloneTag)), outlasted: getNumber(found, outlastedTag) != 0,
		occurrence: getTime(found, aloneOccurrenceTag), next: getTime(found, aloneNextTag),
	}}
	for listed := []byte(found[listedTag]); len(listed) >= 8; listed = listed[8:] {
		e.listed = append(e.listed, attemptKey(binary.BigEndian.Uint64(listed)))
	}
	return e, err
}

// evidence is what other processes' entries say of one attempt.
type evidence struct {
	consumers []string // whose entries have it
	crashes   int      // how many of them were running it alone
	// outlasted, occurrence and next are those of any such run.
	outlasted        bool
	occurrence, next time.Time
}

// incriminates reports whether two consumers may have died with the claim. The evidence may be nil.
func (ev *evidence) incriminates(claim *driver.Claim) bool {
	return ev != nil && (!claim.MaybeReleased || len(ev.consumers) > 1 || ev.crashes > 0)
}

func (ev *evidence) addRun(run aloneRun) {
	if ev.outlasted = ev.outlasted || run.outlasted; !run.outlasted {
		ev.crashes++
	}
	if !run.next.IsZero() {
		ev.occurrence, ev.next = run.occurrence, run.next
	}
}
