package report

import (
	"fmt"
	"math"
	"slices"
)

// A target bounds a quotient of two medians of one run, or one median alone.
type target struct {
	suite, claim string
	of, to       operand // to is nil for a median alone
	bound        bound
}

// An operand finds a series of rounds in a run, and names it.
type operand func(Run) (name string, rounds []float64)

type bound struct {
	text  string
	holds func(float64) bool
}

func atLeast(limit float64) bound {
	return bound{"≥ " + figure(limit), func(v float64) bool { return v >= limit }}
}

func atMost(limit float64) bound {
	return bound{"≤ " + figure(limit), func(v float64) bool { return v <= limit }}
}

func below(limit float64) bound {
	return bound{"< " + figure(limit), func(v float64) bool { return v < limit }}
}

var unchanged = bound{"0.8 to 1.2", func(v float64) bool { return 0.8 < v && v < 1.2 }}

func named(name string, m Metric) operand {
	return func(r Run) (string, []float64) { return "", r.contender(name).Rounds[m] }
}

func ours(m Metric) operand { return named(Anydelay, m) }

// lower is the operand with the lower median. It has no rounds unless both have.
func lower(a, b operand) operand {
	return func(r Run) (string, []float64) {
		_, first := a(r)
		_, second := b(r)
		if len(first) == 0 || median(first) < median(second) {
			return "", first
		}
		return "", second
	}
}

// best is the peer with the best median, among those that pass every test.
func best(m Metric, tests ...func(*Contender) bool) operand {
	return func(r Run) (name string, rounds []float64) {
		for _, peer := range r.peers() {
			if len(peer.Rounds[m]) == 0 || slices.ContainsFunc(tests, func(passes func(*Contender) bool) bool { return !passes(peer) }) {
				continue
			}
			if rounds == nil || m.beats(median(peer.Rounds[m]), median(rounds)) {
				name, rounds = peer.Name, peer.Rounds[m]
			}
		}
		return name, rounds
	}
}

func neverEarly(c *Contender) bool { return !c.wasEarly() }

func atLeastOnce(c *Contender) bool { return !c.AtMostOnce }

var targets = slices.Concat(
	[]target{
		{"redis", "Publishing from 64 callers ÷ the best peer", ours(Publish), best(Publish), atLeast(2)},
		{"redis", "Draining ÷ tuned asynq", ours(Drain), named(TunedAsynq, Drain), atLeast(10)},
		{"redis", "Draining ÷ the best peer", ours(Drain), best(Drain), atLeast(5)},
		{"redis", "Draining ÷ the best peer that survives a consumer's crash", ours(Drain), best(Drain, atLeastOnce), atLeast(5)},
		{"redis", "p99 lateness at 1,000 msg/s ÷ a Go timer's", ours(P99), ours(Timer), atMost(2)},
		{"redis", "p99 lateness ÷ the best peer that is never early", ours(P99), best(P99, neverEarly), below(1)},
		{"redis", "Early messages (%)", ours(Early), nil, atMost(0)},
		{"redis", "Bytes a waiting message ÷ asynq's", ours(Bytes), named(TunedAsynq, Bytes), atMost(0.75)},

		{"sqlite", "Publishing from 64 callers ÷ River", ours(Publish), best(Publish), atLeast(10)},
		{"sqlite", "Publishing in batches ÷ River", ours(Batch), best(Batch), atLeast(10)},
		{"sqlite", "Draining ÷ River", ours(Drain), best(Drain), atLeast(10)},
	},
	logTargets("rabbitmq", 0.8),
	[]target{
		{"rabbitmq", "Publishing from 64 callers, with a consumer and odd delays ÷ the bare program", ours(PublishWithConsumer), best(PublishWithConsumer), atLeast(2)},
		{"rabbitmq", "Publishing in batches, with a consumer and odd delays ÷ the bare program", ours(BatchWithConsumer), best(BatchWithConsumer), atLeast(5)},
		{"rabbitmq", "p99 lateness at 1,000 msg/s, one round delay ÷ a Go timer's", ours(RoundP99), ours(RoundTimer), atMost(5)},
		{"rabbitmq", "p99 lateness at 1,000 msg/s, random delays ÷ a Go timer's", ours(P99), ours(Timer), atMost(5)},
		{"rabbitmq", "Opening and publishing once ÷ the bare program", ours(Open), best(Open), atMost(10)},
		{"rabbitmq", "A consumer's memory, with 10 times the backlog ÷ without", ours(LargeBacklog), ours(SmallBacklog), below(1.2)},
	},
	logTargets("kafka", 0.4),
	[]target{{"kafka", "p99 lateness at 1,000 msg/s, random delays ÷ a Go timer's", ours(P99), ours(Timer), atMost(5)}},
	scaleTargets("redis"), scaleTargets("sqlite"), scaleTargets("rabbitmq"), scaleTargets("kafka"),
	[]target{
		replaceTarget("redis", 0.7),
		{"redis-replace", "Replacing timers from 64 callers ÷ BullMQ's debounce", ours(Replace), best(Replace), atLeast(2)},
		replaceTarget("sqlite", 0.7), replaceTarget("rabbitmq", 0.45), replaceTarget("kafka", 0.45),
	},
)

func replaceTarget(broker string, share float64) target {
	return target{broker + "-replace", "Replacing timers from 64 callers ÷ plain publishing", ours(Replace), ours(Publish), atLeast(share)}
}

func logTargets(suite string, endToEnd float64) []target {
	return []target{
		{suite, "Publishing from 64 callers, with no consumer ÷ the bare program", ours(Publish), best(Publish), atLeast(0.8)},
		{suite, "Publishing in batches, with no consumer ÷ the bare program", ours(Batch), best(Batch), atLeast(0.8)},
		{suite, "End to end over one level ÷ the bare program", ours(EndToEnd), best(EndToEnd), atLeast(endToEnd)},
		{suite, "A consumer's start with a million cancels pending, made in batches (s)", ours(CancelsStart), nil, atMost(5)},
		{suite, "Its memory for them (MB)", ours(CancelsMemory), nil, below(100)},
	}
}

func scaleTargets(broker string) []target {
	change := func(what string, m Metric) target {
		return target{broker + "-million", what + ", a million waiting ÷ 100,000", named(Many, m), named(Few, m), unchanged}
	}
	return []target{change("Publish rate", Publish), change("p99 lateness", P99), change("Client memory", Memory)}
}

// A verdict is how a run did against a target.
type verdict struct {
	value     float64 // NaN if it was not measured
	low, high float64 // the same quotient, in the rounds where it was lowest and highest
	against   string
	outcome   string
}

func (t target) judge(r Run) verdict {
	_, of := t.of(r)
	v, each := verdict{value: median(of)}, slices.Clone(of)
	if t.to != nil {
		var to []float64
		v.against, to = t.to(r)
		v.value /= median(to)
		each = each[:min(len(of), len(to))]
		for i := range each {
			each[i] /= to[i]
		}
	}
	switch {
	case r.Error != "":
		return verdict{value: math.NaN(), outcome: "**run failed**"}
	case math.IsNaN(v.value):
		return verdict{value: math.NaN(), outcome: "not measured"}
	case t.bound.holds(v.value):
		v.outcome = "met"
	default:
		v.outcome = "**missed**"
	}
	if r.Size != 1 {
		v.outcome += fmt.Sprintf(" at size %g", r.Size)
	}
	v.low, v.high = slices.Min(each), slices.Max(each)
	return v
}
