package conformance

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"
)

// incident is an event after which NoDuplicates allows repeats. Its fields say which messages it can affect.
type incident struct {
	name string
	span // to is zero while it goes on
	// untilProbed extends the incident until a group's consumers have received a probe again.
	untilProbed bool

	// An incident that cuts connections reaches every call and consumer. Any other
	// reaches only the consumers of one group, or the one in a process, or none.
	cutsConnections bool
	group           *group
	process         *process

	// An incident that stops a broker or a relay also reaches the messages that
	// wait for their due time, in one namespace or, if that is empty, in all.
	stopsRelaying bool
	namespace     string
}

func (i incident) reachesConsumer(con *consumer) bool {
	return i.cutsConnections || i.group == con.group || i.process != nil && i.process == con.process
}

// reachesGroup reports whether one of a group's consumers may have joined or left.
func (i incident) reachesGroup(g *group) bool { return i.cutsConnections || i.group == g }

func (i incident) reachesWaiting(namespace string) bool {
	return i.stopsRelaying && (i.namespace == "" || i.namespace == namespace)
}

// incidentLog holds the incidents of a whole run, since one case's can reach another's messages.
type incidentLog struct {
	hasRelays bool

	mu        sync.Mutex
	incidents []incident
}

// begin records an incident that goes on until end is called.
func (l *incidentLog) begin(i incident) (end func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	index := len(l.incidents)
	i.from = time.Now()
	l.incidents = append(l.incidents, i)
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.incidents[index].to = time.Now()
	}
}

// beginChange records that a consumer is joining or leaving a group, until end is called.
func (l *incidentLog) beginChange(g *group) (end func()) {
	return l.begin(incident{name: "consumer joined or left", untilProbed: true, group: g})
}

// faultNames are what reports call the harness's faults.
var faultNames = map[string]string{
	"Kill": "broker killed", "Stop": "broker stopped", "Cut": "connections cut",
	"Slow": "connections slow", "Silence": "connections silent",
}

// injectOutage starts one of the faults in faultNames, and records it as an incident. Slow is not recorded,
// since slowness alone allows no duplicates.
func (l *incidentLog) injectOutage(name string, fault Fault) (undo func() error, err error) {
	if name == "Slow" {
		return inject(name, fault)
	}
	end := l.begin(incident{
		name: faultNames[name], untilProbed: true, cutsConnections: true,
		stopsRelaying: name == "Kill" || name == "Stop" || l.hasRelays,
	})
	undoFault, err := inject(name, fault)
	if err != nil {
		return nil, err
	}
	return func() error {
		defer end()
		return undoFault()
	}, nil
}

func inject(name string, fault Fault) (undo func() error, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*waitTimeout)
	defer cancel()
	end, err := fault(ctx)
	if err != nil {
		return nil, fmt.Errorf("the harness's %s failed: %w", name, err)
	}
	return func() error {
		ctx, cancel := context.WithTimeout(context.Background(), 3*waitTimeout)
		defer cancel()
		if err := end(ctx); err != nil {
			return fmt.Errorf("the harness could not undo %s: %w", name, err)
		}
		return nil
	}, nil
}

// seenBy returns the incidents so far, each with the time at which it was over for a group.
func (l *incidentLog) seenBy(g *group) []incident {
	l.mu.Lock()
	defer l.mu.Unlock()
	incidents := slices.Clone(l.incidents)
	for n := range incidents {
		i := &incidents[n]
		next := slices.IndexFunc(g.probeSpans, func(probing span) bool { return !probing.from.Before(i.to) })
		switch {
		case i.to.IsZero(), i.untilProbed && next < 0:
			i.to = time.Now()
		case i.untilProbed:
			i.to = g.probeSpans[next].to
		}
	}
	return incidents
}
