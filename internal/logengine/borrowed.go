package logengine

import (
	"sync"
	"time"

	"github.com/anydelay/anydelay/internal/logengine/marks"
)

// borrowFor is how long a Reader is kept after its last use. It is longer than a check may take.
const borrowFor = 15 * time.Minute

// borrowedReaders keeps the Readers of topics that a client checks or relays, but may not consume.
type borrowedReaders struct {
	readers *marks.Readers

	mu     sync.Mutex // guards the rest
	topics map[string]*borrowedReader
	closed bool
}

type borrowedReader struct {
	reader  *marks.Reader
	release func()
	expiry  *time.Timer
}

func newBorrowedReaders(readers *marks.Readers) *borrowedReaders {
	return &borrowedReaders{readers: readers, topics: map[string]*borrowedReader{}}
}

// borrow returns a Reader that works for borrowFor, or after close nil.
func (b *borrowedReaders) borrow(topic string) *marks.Reader {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed {
		return nil
	}
	if r := b.topics[topic]; r != nil && r.expiry.Stop() {
		r.expiry.Reset(borrowFor)
		return r.reader
	}
	r := &borrowedReader{}
	r.reader, r.release = b.readers.Acquire(topic)
	r.expiry = time.AfterFunc(borrowFor, func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		if r.release(); b.topics[topic] == r {
			delete(b.topics, topic)
		}
	})
	b.topics[topic] = r
	return r.reader
}

func (b *borrowedReaders) close() {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, r := range b.topics {
		r.expiry.Stop()
		r.release()
	}
	b.topics, b.closed = nil, true
}
