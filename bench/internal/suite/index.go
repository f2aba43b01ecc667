package suite

import (
	"errors"
	"slices"

	"github.com/anydelay/anydelay/bench/internal/report"
	"github.com/anydelay/anydelay/internal/logengine"
)

// An indexSide is a publisher to RabbitMQ that writes the index or does not, in a namespace of its own.
type indexSide struct {
	batch, single report.Metric
	ns            *namespace
}

// indexCost compares publishing with and without the index that makes messages listable.
func indexCost(s *session, start starter) error {
	srv, err := start(s)
	if err != nil {
		return err
	}
	with := &indexSide{batch: report.Batch, single: report.Publish}
	without := &indexSide{batch: report.UnindexedBatch, single: report.UnindexedPublish}
	sides := []*indexSide{with, without}
	for _, side := range sides {
		if side.ns, err = s.newNamespace(srv); err != nil {
			return err
		}
	}
	if err := without.ns.disableIndex(); err != nil {
		return err
	}
	for _, side := range sides {
		if _, err := side.ns.startConsumer(measuredTopic); err != nil {
			return err
		}
	}
	for round := -1; round < s.Rounds; round++ { // the first warms the broker up
		f := figures{}
		for _, side := range sides {
			if _, f[side.batch], err = side.ns.publishTimed(s.sized(200_000), inBatches); err != nil {
				return err
			}
		}
		for _, side := range sides {
			if _, f[side.single], err = side.ns.publishTimed(s.sized(30_000), oneAtATime); err != nil {
				return err
			}
		}
		if round >= 0 {
			s.recordRound(f)
		}
		slices.Reverse(sides)
	}
	// The two must really differ.
	_, withErr := with.ns.listAll((s.Rounds + 1) * (s.sized(200_000) + s.sized(30_000)))
	_, withoutErr := without.ns.listAll(0)
	return errors.Join(withErr, withoutErr)
}

func (ns *namespace) disableIndex() error {
	if engine, ok := ns.backend.(*logengine.Backend); ok {
		if transport, ok := engine.Housekeeper.(interface{ DisableIndex() }); ok {
			transport.DisableIndex()
			return nil
		}
	}
	return errors.New("this backend has no index to turn off")
}
