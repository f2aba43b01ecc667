package rabbitmq

import (
	"strconv"
	"strings"

	"github.com/anydelay/anydelay/internal/logengine/ladder"
)

// These are the stored names and keys, as docs/formats.md gives them. The tests use them to act on the broker as another program would.
const (
	routeHeader = "CC"
	labelHeader = "x-stream-filter-value"
	oneGroupKey = ":one-group"
)

func levelKey(level ladder.Level) string { return ":" + level.String() }

// names is a namespace.
type names string

func (n names) of(parts ...string) string { return string(n) + ":" + strings.Join(parts, ":") }

func (n names) aside() string                    { return n.of("aside") }
func (n names) bulkLevel(l ladder.Level) string  { return n.of("bulk", l.String()) }
func (n names) dead(topic, group string) string  { return n.of("dead", topic, group) }
func (n names) delayed() string                  { return n.of("delayed") }
func (n names) direct() string                   { return n.of("direct") }
func (n names) format() string                   { return n.of("format") }
func (n names) group(topic, group string) string { return n.of("group", topic, group) }
func (n names) groups() string                   { return n.of("groups") }
func (n names) index(tier int) string            { return n.of("index", strconv.Itoa(tier)) }
func (n names) kept(topic string) string         { return n.of("kept", topic) }
func (n names) level(level ladder.Level) string  { return n.of("level", level.String()) }
func (n names) marks(tier int) string            { return n.of("marks", strconv.Itoa(tier)) }
func (n names) relay() string                    { return n.of("relay") }
func (n names) sink() string                     { return n.of("sink") }
func (n names) unrouted() string                 { return n.of("unrouted") }
