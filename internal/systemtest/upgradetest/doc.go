// Package upgradetest checks the working tree against each release on every broker: it
// must read, purge and move all that the release stored, and run beside it. `make test-upgrade` runs it.
package upgradetest
