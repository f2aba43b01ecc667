package handling

import (
	"context"
	"crypto/rand"
	"sync"
	"sync/atomic"
)

// Process is what the consumers of all clients share, since one message's crash ends them all.
type Process struct {
	// Name is random.
	Name string
	// Consumers has the core's running consumers as its keys.
	Consumers sync.Map
	// Isolating is set while one consumer runs suspects, and no other handler may start.
	Isolating atomic.Bool
}

func newProcess() *Process { return &Process{Name: rand.Text()[:16]} }

var thisProcess = sync.OnceValue(newProcess)

type processKey struct{}

// WithNewProcess returns a context whose Consume calls count as a process of their own. It is for tests in fake time.
func WithNewProcess(ctx context.Context) context.Context {
	return context.WithValue(ctx, processKey{}, newProcess())
}

// ProcessOf returns the process of a Consume call.
func ProcessOf(ctx context.Context) *Process {
	if p, ok := ctx.Value(processKey{}).(*Process); ok {
		return p
	}
	return thisProcess()
}
