// Package move has the two halves of a move between brokers: a backend that joins
// two, for programs, and the mover. docs/moving.md has the protocol.
package move

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"regexp"
	"slices"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/shared/brokerurl"
)

// Separator matches what stands between two brokers.
var Separator = regexp.MustCompile(`(?i)\s+from\s+`)

// Split returns the URLs of "NEW from OLD", or else the one URL. It splits only where a known scheme
// follows, since a path or a password may have the word too.
func Split(url string) (urls []string) {
	known, start := driver.Schemes(), 0
	for _, at := range Separator.FindAllStringIndex(url, -1) {
		if slices.Contains(known, brokerurl.Scheme(url[at[1]:])) {
			urls, start = append(urls, url[start:at[0]]), at[1]
		}
	}
	return append(urls, url[start:])
}

// Open is [driver.Open], but also takes "NEW from OLD".
func Open(ctx context.Context, url string, logger *slog.Logger) (driver.Backend, error) {
	urls := Split(url)
	switch {
	case len(urls) == 1:
		return driver.Open(ctx, url, logger)
	case len(urls) > 2:
		return nil, fmt.Errorf(`%w: the URL names %d brokers, and "NEW from OLD" takes two`, driver.ErrInvalid, len(urls))
	}
	to, err := driver.Open(ctx, urls[0], logger)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", newName, err)
	}
	from, err := driver.Open(ctx, urls[1], logger)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("%s: %w", oldName, err), to.Close())
	}
	p, err := NewPair(ctx, to, from, logger)
	if err != nil {
		return nil, errors.Join(err, to.Close(), from.Close())
	}
	return p, nil
}
