package logengine

// timers is a client's state for the Timer promise.
type timers struct{ backend *Backend }

func newTimers(b *Backend) *timers { return &timers{backend: b} }

func (t *timers) close() {}
