// Command golang is the benchmark driver for the systems that are written in Go.
// Package job describes what it reads and writes.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/pprof"

	"github.com/anydelay/anydelay/bench/internal/job"
	"github.com/anydelay/anydelay/internal/cli/workload"
)

// queue is an open connection to one topic of a system.
type queue interface {
	workload.Queue
	io.Closer
}

type system struct {
	module string // whose version is the system's
	open   func(context.Context, job.Job) (queue, error)
}

var systems = map[string]system{
	"anydelay": {"", openAnydelay},
	"asynq":    {"github.com/hibiken/asynq", openAsynq},
	"river":    {"github.com/riverqueue/river", openRiver},
	"amqp091":  {"github.com/rabbitmq/amqp091-go", openBareRabbit},
	"kafka-go": {"github.com/segmentio/kafka-go", openBareKafka},
}

func main() {
	jobs, results := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	for {
		var j job.Job
		if err := jobs.Decode(&j); errors.Is(err, io.EOF) {
			return
		} else if err != nil {
			log.Fatal(err)
		}
		result, err := run(context.Background(), j)
		if err != nil {
			result = job.Result{Error: err.Error()}
		}
		if err := results.Encode(result); err != nil {
			log.Fatal(err)
		}
	}
}

func run(ctx context.Context, j job.Job) (job.Result, error) {
	s, known := systems[j.System]
	if !known {
		return job.Result{}, fmt.Errorf("unknown system %q", j.System)
	}
	if j.Task == job.Version {
		return job.Result{Version: s.version()}, nil
	}
	runtime.GC() // the previous job's garbage may be another system's
	if j.Profile != "" {
		file, err := os.Create(j.Profile)
		if err != nil {
			return job.Result{}, err
		}
		defer file.Close()
		if err := pprof.StartCPUProfile(file); err != nil {
			return job.Result{}, err
		}
		defer pprof.StopCPUProfile()
	}
	if j.Task == job.Move {
		return moveNamespace(ctx, j.URL)
	}
	q, err := s.open(ctx, j)
	if err != nil {
		return job.Result{}, err
	}
	result, err := s.measure(ctx, q, j)
	return result, errors.Join(err, q.Close())
}

func (s system) version() string {
	if build, ok := debug.ReadBuildInfo(); ok {
		for _, module := range build.Deps {
			if module.Path == s.module {
				return module.Version
			}
		}
	}
	return ""
}
