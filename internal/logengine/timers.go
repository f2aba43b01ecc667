package logengine

// timers is a client's state for the Timer promise.
type timers struct{ backend *Backend }

// KeepsTimers implements [driver.TimerKeeper].
func (*Backend) KeepsTimers() {}

func newTimers(b *Backend) *timers { return &timers{backend: b} }

func (t *timers) close() {}
