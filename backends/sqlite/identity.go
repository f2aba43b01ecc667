package sqlite

import (
	"context"
	"fmt"
)

// Identity goes by the file system's number for the file. A name stored in the file would be the same in a copy.
func (b *backend) Identity(context.Context) (string, error) {
	device, number, err := b.db.file.number()
	if err != nil {
		return "", b.db.wrapError(err)
	}
	return fmt.Sprintf("sqlite %d %d %s", device, number, b.namespace), nil
}
