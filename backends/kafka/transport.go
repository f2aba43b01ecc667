package kafka

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/anydelay/anydelay/backends/kafka/internal/group"
	"github.com/anydelay/anydelay/backends/kafka/internal/wire"
	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/logengine"
	"github.com/anydelay/anydelay/internal/logengine/envelope"
	"github.com/anydelay/anydelay/internal/logengine/ladder"
	"github.com/anydelay/anydelay/internal/logengine/marks"
	"github.com/anydelay/anydelay/internal/shared/concur"
)

func init() {
	driver.Register(scheme, func(ctx context.Context, url string, logger *slog.Logger) (driver.Backend, error) {
		config, err := parseURL(url)
		if err != nil {
			return nil, err
		}
		config.Logger = logger
		return New(ctx, config)
	})
}

// transport is a [logengine.Transport].
type transport struct {
	config       Config
	names        names
	levels       ladder.Levels
	router       *logengine.Router
	logger       *slog.Logger
	cluster      *wire.Cluster
	consumers    *group.Pool
	groupWatcher groupWatcher
	// seniorAfter is relaySeniorAfter, except in tests.
	seniorAfter time.Duration

	namespaceExists   atomic.Bool
	creatingNamespace concur.Semaphore
	checked           sync.Map // the names of the topics whose settings have passed

	mu    sync.Mutex
	relay *relay // from the first Join on
}

// New connects to Kafka, and checks those of the namespace's topics that exist. The
// others are created when first needed. The context bounds this call only. Pass the
// result to delay.New.
func New(ctx context.Context, config Config) (driver.Backend, error) {
	t, err := connect(ctx, config)
	if err != nil {
		return nil, err
	}
	return t.newBackend(), nil
}

func (t *transport) newBackend() *logengine.Backend {
	return logengine.New(t, logengine.Config{Keep: t.config.Keep, Logger: t.logger, ScansLevels: true})
}

func connect(ctx context.Context, config Config) (*transport, error) {
	levels, err := config.complete()
	if err != nil {
		return nil, invalid(err)
	}
	t := &transport{
		config: config, names: names(config.Namespace), levels: levels, logger: config.Logger, creatingNamespace: concur.NewSemaphore(1),
		seniorAfter: relaySeniorAfter,
		router:      logengine.NewRouter(levels, levels),
	}
	if t.cluster, err = connectCluster(ctx, config); err != nil {
		return nil, err
	}
	t.consumers = group.NewPool(t.cluster, group.Polling{Wait: wire.Wait{Bytes: 1, Time: readyMaxWait}, IdleTime: readyIdleWait})
	t.groupWatcher.transport = t
	if err := t.checkExisting(ctx, t.sharedSpecs()); err != nil {
		t.cluster.Close()
		return nil, err
	}
	if config.Acks != AcksAll {
		t.logger.Warn("Publish and Cancel return before all replicas have the record, so a broker's failure can lose it; use acks=all", "acks", config.Acks)
	}
	return t, nil
}

func (t *transport) Publish(ctx context.Context, topic string, records []envelope.Record) ([]logengine.Write, error) {
	if err := t.ensureTopic(ctx, topic); err != nil {
		return nil, err
	}
	return t.sendRecords(ctx, records, wireAcks[t.config.Acks]), nil
}

func (t *transport) Marks(topic string) marks.Log { return &markLog{transport: t, topic: topic} }

func (t *transport) Close() error {
	t.stopRelay()
	t.groupWatcher.close()
	t.cluster.Close()
	return nil
}
