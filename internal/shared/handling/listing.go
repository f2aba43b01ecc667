package handling

import (
	"context"

	"github.com/anydelay/anydelay/delay/driver"
)

type storedKey struct{}

// WithStored returns a context for a client's Waiting or Lookup. Before it hands over a message, that
// call copies it to stored as the backend has it, with the note that an export must keep.
func WithStored(ctx context.Context, stored *driver.Pending) context.Context {
	return context.WithValue(ctx, storedKey{}, stored)
}

// Stored returns where a listing is to copy each message, or nil.
func Stored(ctx context.Context) *driver.Pending {
	stored, _ := ctx.Value(storedKey{}).(*driver.Pending)
	return stored
}
