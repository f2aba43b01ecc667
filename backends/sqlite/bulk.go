package sqlite

import "strings"

// bulkSizes are the numbers of rows for which a bulk statement is kept prepared.
var bulkSizes = [...]int{64, 8, 1}

// bulk is a statement on many rows, once for each of bulkSizes. Its first parameter is the same for all rows.
type bulk [len(bulkSizes)]string

func newBulk(head, eachRow, tail string) (b bulk) {
	for i, size := range bulkSizes {
		b[i] = head + eachRow + strings.Repeat(", "+eachRow, size-1) + tail
	}
	return b
}

// each calls run with statements that together cover count rows, whose parameters come from appendRow.
func (b bulk) each(first any, count int, appendRow func(args []any, i int) []any, run func(statement string, args ...any) error) error {
	args, next := make([]any, 0, 1+2*min(count, bulkSizes[0])), 0
	for i, size := range bulkSizes {
		for count-next >= size {
			args = append(args[:0], first)
			for end := next + size; next < end; next++ {
				args = appendRow(args, next)
			}
			if err := run(b[i], args...); err != nil {
				return err
			}
		}
	}
	return nil
}

func (b bulk) exec(c *conn, first any, count int, appendRow func(args []any, i int) []any) error {
	return b.each(first, count, appendRow, c.exec)
}
