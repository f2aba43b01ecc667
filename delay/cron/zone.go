package cron

import (
	"fmt"
	"sync"
	"time"

	"github.com/anydelay/anydelay/delay"
)

const offsetLayout = "-07:00:00"

// zones caches locations by name, since loading one reads a file.
var zones sync.Map

// zoneName returns the name under which a consumer finds the same location. That of time.Local means the consumer's own.
func zoneName(location *time.Location) (string, error) {
	now := time.Now()
	switch location {
	case nil:
		return time.UTC.String(), nil
	case time.Local, time.UTC:
		return location.String(), nil
	}
	// The name of a fixed zone may be empty, or that of a zone with other rules.
	if since, until := now.In(location).ZoneBounds(); since.IsZero() && until.IsZero() {
		return now.In(location).Format(offsetLayout), nil
	}
	if _, err := loadZone(location.String()); err != nil {
		return "", fmt.Errorf("%w: %w", delay.ErrInvalid, err)
	}
	return location.String(), nil
}

func loadZone(name string) (*time.Location, error) {
	if parsed, err := time.Parse(offsetLayout, name); err == nil {
		_, offset := parsed.Zone()
		return time.FixedZone("", offset), nil
	}
	if cached, ok := zones.Load(name); ok {
		return cached.(*time.Location), nil
	}
	location, err := time.LoadLocation(name)
	if err != nil {
		return nil, fmt.Errorf(`the schedule's time zone cannot be loaded; a system without zone files needs import _ "time/tzdata": %w`, err)
	}
	zones.Store(name, location)
	return location, nil
}
