// Package job is the protocol between the harness and its drivers. A driver is
// a program that reads one Job a line from stdin, as JSON, and answers each with
// one Result a line on stdout, until stdin ends.
package job

// Task is a workload. Package workload defines each, and the drivers in other
// languages follow it.
type Task string

// Every driver has the first four tasks, and the Go driver has them all.
const (
	// Version names the release of the system.
	Version Task = "version"
	// Publish stores Count numbered messages as fast as they are taken, with no consumer running.
	Publish Task = "publish"
	// Drain handles the Count messages that Publish stored, which are all due.
	Drain Task = "drain"
	// Lateness offers Count messages, PerSecond, to a running consumer.
	Lateness Task = "lateness"
	// EndToEnd is Publish with a consumer running, timed to the last handler.
	EndToEnd Task = "endToEnd"
	// Open connects and publishes one message, Count times.
	Open Task = "open"
	// Cancel cancels Count IDs.
	Cancel Task = "cancel"
	// SetTimers is Publish, with each message in the place of any that waits under its number. BullMQ's driver has it too.
	SetTimers Task = "setTimers"
	// CountWaiting counts the messages that are not yet due. BullMQ's driver has it too.
	CountWaiting Task = "countWaiting"
	// List reads every waiting message, with its body, and counts them.
	List Task = "list"
	// Inspect reports on the topic, and so counts what waits.
	Inspect Task = "inspect"
	// Move moves the whole namespace. Its URL is "NEW from OLD".
	Move Task = "move"
)

// Settings tune a system, under its own names for them. With none, it runs at its defaults.
type Settings map[string]int

// Job is one task on one queue of one system.
type Job struct {
	Task     Task     `json:"task"`
	System   string   `json:"system"`
	Settings Settings `json:"settings,omitempty"`
	URL      string   `json:"url"`
	Queue    string   `json:"queue"`

	Count     int `json:"count"`
	Callers   int `json:"callers"`
	Batch     int `json:"batch"` // messages a call
	PerSecond int `json:"perSecond"`
	BodySize  int `json:"bodySize"`
	// Delays are spread evenly at random between these.
	MinDelayMs int `json:"minDelayMs"`
	MaxDelayMs int `json:"maxDelayMs"`

	// UntilSettled keeps Drain's clock running until every message is recorded as done. Only the Go driver has it.
	UntilSettled bool `json:"untilSettled,omitempty"`
	// Profile is a file for the Go driver's CPU profile.
	Profile string `json:"profile,omitempty"`
}

// Result holds what a task measures.
type Result struct {
	Error   string `json:"error,omitempty"`
	Version string `json:"version,omitempty"`

	PerSecond float64 `json:"perSecond,omitempty"`
	Waiting   int     `json:"waiting,omitempty"`
	// Millis is the median of Open, the time to the first handler of Drain, or that of Move.
	Millis float64 `json:"millis,omitempty"`
	// LateMs has an entry for each message that came, negative if it was early.
	LateMs []float64 `json:"lateMs,omitempty"`
	// TimerMs is the lateness of Go timers that were set for the same instants.
	TimerMs []float64 `json:"timerMs,omitempty"`

	Lost       int `json:"lost"`
	Early      int `json:"early"`
	Duplicated int `json:"duplicated"`
}
