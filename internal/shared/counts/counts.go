// Package counts works with counts of messages, which are -1 where a broker cannot tell.
package counts

// Add returns -1 if either count is unknown.
func Add(a, b int64) int64 {
	if a < 0 || b < 0 {
		return -1
	}
	return a + b
}
