package memory

import "github.com/anydelay/anydelay/delay/driver"

func (b *backend) KeepsTimers() {}

// addVersion lists a record under its timer, if it has one.
func (t *topic) addVersion(record driver.Record) {
	if record.Timer == (driver.ID{}) {
		return
	}
	if t.timers[record.Timer] == nil {
		t.timers[record.Timer] = map[driver.ID]bool{}
	}
	t.timers[record.Timer][record.ID] = true
}

// withdrawVersions leaves nothing of a timer but its dead letters.
func (t *topic) withdrawVersions(timer driver.ID) {
	for version := range t.timers[timer] {
		t.withdraw(version)
	}
	t.forgetGoneVersions(timer)
}

func (t *topic) forgetGoneVersions(timer driver.ID) {
	for version := range t.timers[timer] {
		t.forgetIfGone(driver.Record{ID: version, Timer: timer})
	}
}

// forgetIfGone takes a record off its timer's list, unless the topic still has it.
func (t *topic) forgetIfGone(record driver.Record) {
	versions := t.timers[record.Timer]
	if versions == nil {
		return
	}
	if _, found := t.find(record.ID); !found {
		if delete(versions, record.ID); len(versions) == 0 {
			delete(t.timers, record.Timer)
		}
	}
}
