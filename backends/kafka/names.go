package kafka

import (
	"crypto/sha256"
	"encoding/hex"
	"hash/crc32"
	"strconv"
	"strings"

	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
	"github.com/anydelay/anydelay/internal/logengine/control"
	"github.com/anydelay/anydelay/internal/logengine/ladder"
)

// markPartitions is how many partitions of a marks topic are used. Marks are stored by it, so it never changes.
const markPartitions = 4

// names makes the names of a namespace's Kafka topics and consumer groups.
type names string

// name joins words with dots, and adds a hash of them. Without it, names that differ only
// in where a word ends, in "." and "_", or on some file systems in case, would collide.
func (n names) name(salt string, words ...string) string {
	words = append([]string{string(n)}, words...)
	hash := sha256.Sum256([]byte(strings.Join(words, "/") + "/" + salt))
	return strings.Join(words, ".") + "-" + hex.EncodeToString(hash[:4])
}

func (n names) level(l ladder.Level) string { return n.name("", "level", l.String()) }
func (n names) ready(topic string) string   { return n.name("", "ready", topic) }
func (n names) marks(tier int) string       { return n.name("", "marks", strconv.Itoa(tier)) }
func (n names) groups() string              { return n.name("", "groups") }
func (n names) damaged() string             { return n.name("", "damaged") }
func (n names) relay() string               { return n.name("", "relay") }
func (n names) beats() string               { return n.name("", "beats") }

func (n names) control(log control.Log) string { return n.name("", log.Name) }

func (n names) dead(g groupRecord) string { return n.name(g.incarnation, "dead", g.topic, g.name) }

func (n names) consumers(g groupRecord) string {
	return n.name(g.incarnation, "group", g.topic, g.name)
}

// levelOf reports which level of this namespace a Kafka topic is, if any.
func (n names) levelOf(name string) (ladder.Level, bool) {
	rest, _ := strings.CutPrefix(name, string(n)+".level.")
	word, _, _ := strings.Cut(rest, "-")
	level, err := ladder.ParseLevel(word)
	return level, err == nil && n.level(level) == name
}

// topicOf reports which topic of this namespace a Kafka topic is the ready topic of, if any.
func (n names) topicOf(name string) (string, bool) {
	rest, _ := strings.CutPrefix(name, string(n)+".ready.")
	topic := rest[:max(0, strings.LastIndexByte(rest, '-'))]
	return topic, n.ready(topic) == name
}

// marksOf returns the partition that holds one tier of a topic's marks.
func (n names) marksOf(topic string, tier int) wire.Partition {
	return wire.Partition{Topic: n.marks(tier), Number: int32(crc32.ChecksumIEEE([]byte(topic)) % markPartitions)}
}
