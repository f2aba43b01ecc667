package broker

import (
	"context"
	"fmt"
)

// DiskUsage returns the bytes that Kafka's or RabbitMQ's data takes on disk, without the holes in its files.
func (s *Server) DiskUsage(ctx context.Context) (bytes int64, err error) {
	err = s.control(func() error {
		// du complains of files that the broker deletes meanwhile, and still gives the sum.
		output, err := s.runner.exec(ctx, "test -d data && { du -sk data 2>/dev/null || true; }")
		if err == nil {
			_, err = fmt.Sscan(output, &bytes)
		}
		if err != nil {
			return fmt.Errorf("disk usage of %s: %w: %s", s.kind, err, output)
		}
		return nil
	})
	return bytes << 10, err
}
