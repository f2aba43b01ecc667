//go:build unix

package main

import (
	"crypto/rand"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/anydelay/anydelay/internal/testkit/broker"
)

func uniqueName() string { return "cli-" + strings.ToLower(rand.Text()[:8]) }

// kafkaClient is an ordinary one, which knows nothing of anydelay.
func (sh *shell) kafkaClient(server *broker.Server) *kafka.Client {
	transport := &kafka.Transport{MetadataTTL: 500 * time.Millisecond}
	sh.Cleanup(transport.CloseIdleConnections)
	return &kafka.Client{Addr: kafka.TCP(server.Addr()), Transport: transport, Timeout: testTimeout}
}

func TestForwardSettlesOnlyWhatKafkaHasTaken(t *testing.T) {
	sh := newShell(t)
	server := broker.Shared(t, broker.Kafka)
	client, plain := sh.kafkaClient(server), uniqueName()
	const limit = "max.message.bytes"
	created, err := client.CreateTopics(t.Context(), &kafka.CreateTopicsRequest{Topics: []kafka.TopicConfig{{
		Topic: plain, NumPartitions: 1, ReplicationFactor: -1, ConfigEntries: []kafka.ConfigEntry{{ConfigName: limit, ConfigValue: "1000"}},
	}}})
	sh.check(err)
	sh.check(created.Errors[plain])
	defer func() { _, _ = client.DeleteTopics(t.Context(), &kafka.DeleteTopicsRequest{Topics: []string{plain}}) }()
	reader := kafka.NewReader(kafka.ReaderConfig{Brokers: []string{server.Addr()}, Topic: plain, MaxWait: 200 * time.Millisecond})
	defer reader.Close()
	read := func() kafka.Message {
		record, err := reader.ReadMessage(sh.timeoutContext())
		sh.check(err)
		return record
	}

	sh.write("anydelay.yaml", "brokers:\n  out: kafka://"+server.Addr()+"/"+plain)
	p := sh.command("forward", topic, "--group", group, "--to", "out", "--rate", "100/s", "--handler-timeout", "1m", "--max-crashes", "5").start()
	id := sh.publish(`{"body":"order-42","in":"1s","key":"k","headers":{"a":"b"}}`)[0]
	record := read()
	if got, want := fmt.Sprintf("%s %s %s", record.Key, record.Value, record.Headers), "k order-42 [{a b} {anydelay-id "+id+"}]"; got != want {
		t.Errorf("got the record %s, want %s", got, want)
	}
	if record.Time.Before(sh.dueOf(id)) {
		t.Errorf("written at %s, and due at %s", record.Time, sh.dueOf(id))
	}

	var large string
	for len(large) < 4000 {
		large += rand.Text()
	}
	sh.publish(`{"in":"0s","body":"` + large + `"}`)
	sh.await("a second refusal", p.stderr.has("attempt=2"))
	_, err = client.IncrementalAlterConfigs(t.Context(), &kafka.IncrementalAlterConfigsRequest{Resources: []kafka.IncrementalAlterConfigsRequestResource{{
		ResourceType: kafka.ResourceTypeTopic, ResourceName: plain, Configs: []kafka.IncrementalAlterConfigsRequestConfig{{Name: limit, Value: "100000"}},
	}}})
	sh.check(err)
	if got := read(); string(got.Value) != large {
		t.Errorf("got %q", got.Value)
	}
	p.signal(syscall.SIGTERM).exits(0)
	sh.wantStored(0)
}

func TestForwardAndRelayFailIfKafkaIsUnreachable(t *testing.T) {
	sh := newShell(t)
	url := "kafka://user:" + password + "@" + broker.FreeAddress(t)
	sh.command("forward", topic, "-g", group, "--to", url+"/plain?sasl=plain").exits(1).says("--to", "connection refused").hides(password)
	sh.command("relay", "--broker", url+"?sasl=plain").exits(1).says("connection refused").hides(password)
	sh.wantEmptyFolder()
}

func TestRelayServesConsumersThatRunNone(t *testing.T) {
	sh := newShell(t)
	sh.env["ANYDELAY_BROKER"] = broker.Shared(t, broker.Kafka).URLWith("namespace", "cli-relay", "relay", "off", "levels", "2s", "partitions", "1")
	topic := uniqueName()
	consumer := sh.command("consume", topic, "--group", group, "--count", "2").start()
	sh.ok("publish", topic, "direct", "--in", "0s")
	sh.await("the consumer", consumer.stdout.has("direct"))
	id := sh.ok("publish", topic, "relayed", "--in", "4s").ids()[0]
	time.Sleep(time.Until(sh.dueOf(id).Add(500 * time.Millisecond)))
	consumer.hides("relayed")

	relay := sh.command("relay").start()
	consumer.exits(0).prints("relayed")
	relay.signal(os.Interrupt).exits(0).says("relaying on kafka://")
	sh.ok("group", "delete", topic, group)
}
