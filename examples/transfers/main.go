// Transfers carries out standing orders: periodic transfers for many contracts.
// Any number of replicas may run. Start reading at contracts.go.
package main

import (
	"cmp"
	"context"
	"flag"
	"log"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	_ "github.com/anydelay/anydelay/backends/all"
	"github.com/anydelay/anydelay/backends/kafka"
	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/cron"
)

var (
	listen     = flag.String("listen", "127.0.0.1:8080", "`address` to serve HTTP on")
	dbFile     = flag.String("db", "transfers.db", "SQLite `file` for accounts and contracts, which replicas share")
	kafkaHosts = flag.String("kafka", "", "Kafka brokers as `host:port,...`; without them, transfers are booked directly")
	plainTopic = flag.String("topic", "transfers", "the plain Kafka topic that the worker reads")
	sweepSpec  = flag.String("sweep", "*/10 * * * * *", "cron `spec` of when failed transfers are sent again")
)

func main() {
	flag.Parse()
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()

	db, err := openDB(*dbFile)
	if err != nil {
		return err
	}
	defer db.Close()

	client, err := delay.Open(ctx, cmp.Or(os.Getenv("ANYDELAY_BROKER"), "sqlite:anydelay.db"))
	if err != nil {
		return err
	}
	defer client.Close()

	bank := &bank{db: db, timers: client}
	bank.dispatch = func(ctx context.Context, d delay.Delivery) error { return bank.book(ctx, d.Body) }

	tasks, ctx := errgroup.WithContext(ctx)
	if *kafkaHosts != "" {
		forwarder, err := kafka.OpenForwarder(ctx, "kafka://"+*kafkaHosts+"/"+*plainTopic)
		if err != nil {
			return err
		}
		defer forwarder.Close()
		bank.dispatch = forwarder.Handle
		tasks.Go(func() error { return runWorker(ctx, strings.Split(*kafkaHosts, ","), *plainTopic, bank) })
	}
	tasks.Go(func() error { return client.Consume(ctx, dueTopic, cron.Repeat(bank.onDue)) })
	tasks.Go(func() error { return bank.serveSweep(ctx, client, *sweepSpec) })
	tasks.Go(func() error { return serve(ctx, *listen, routes(bank)) })
	return tasks.Wait()
}

// serve answers requests until ctx ends, and then lets the running ones finish.
func serve(ctx context.Context, addr string, handler http.Handler) error {
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return err
	}
	slog.Info("listening", "url", "http://"+listener.Addr().String())
	server := &http.Server{Handler: http.MaxBytesHandler(handler, 1<<20), ReadTimeout: 10 * time.Second}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
		return server.Shutdown(context.Background())
	}
}
