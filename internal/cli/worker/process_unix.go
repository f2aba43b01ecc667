//go:build unix

package worker

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync"
	"syscall"
)

// detach gives the command a session of its own, which the terminal's Ctrl-C
// does not reach. A mere process group would hang on reading the terminal.
func detach(cmd *exec.Cmd) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	setParentDeathSignal(cmd.SysProcAttr)
	cmd.Cancel = func() error {
		if err := syscall.Kill(-cmd.Process.Pid, syscall.SIGTERM); err != nil {
			return os.ErrProcessDone
		}
		return nil
	}
}

// killProcessGroup kills the children of an interrupted command.
func killProcessGroup(process *os.Process) { _ = syscall.Kill(-process.Pid, syscall.SIGKILL) }

// watchdogScript keeps a list of process groups, which it reads as "add ID" and "remove ID",
// and kills those that are left when its input ends.
const watchdogScript = `trap '' HUP INT TERM
groups=' '
while read -r action id; do
	case $action in
	add) groups="$groups-$id " ;;
	remove) groups="${groups%% -$id *} ${groups#* -$id }" ;;
	esac
done
for group in $groups; do kill -s KILL -- "$group"; done`

// watchdog kills the running commands, with their children, when this process ends in any
// way. No signal does that for a whole process group, so a shell waits for the end of a pipe
// that only this process holds. A copy of this program would not do, since killing by name would kill it too.
type watchdog struct {
	start sync.Once
	pipe  io.Writer
	err   error
}

// prepare starts the shell, so that no command runs unwatched meanwhile.
func (w *watchdog) prepare() {
	w.start.Do(func() {
		shell := exec.Command("/bin/sh", "-c", watchdogScript)
		shell.Dir, shell.Env, shell.SysProcAttr = "/", []string{}, &syscall.SysProcAttr{Setsid: true}
		if w.pipe, w.err = shell.StdinPipe(); w.err == nil {
			w.err = shell.Start()
		}
	})
}

// watch covers a started command until release is called.
func (w *watchdog) watch(_ context.Context, process *os.Process) (release func(), err error) {
	if w.err != nil {
		return nil, w.err
	}
	id := process.Pid
	if _, err := fmt.Fprintln(w.pipe, "add", id); err != nil {
		return nil, fmt.Errorf("the shell that watches them has ended: %w", err)
	}
	return func() { _, _ = fmt.Fprintln(w.pipe, "remove", id) }, nil
}
