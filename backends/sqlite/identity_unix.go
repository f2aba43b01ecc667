//go:build unix

package sqlite

import (
	"errors"
	"syscall"
)

func (f *file) number() (device, number uint64, err error) {
	stat, ok := f.identity.Sys().(*syscall.Stat_t)
	if !ok {
		return 0, 0, errors.New("the system does not tell its inode")
	}
	return uint64(stat.Dev), stat.Ino, nil //nolint:unconvert // Dev is 32 bits on some systems
}
