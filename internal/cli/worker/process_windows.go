package worker

import (
	"context"
	"os"
	"os/exec"
	"syscall"
	"unsafe"

	"golang.org/x/sys/windows"
)

// detach gives the command a process group of its own, which the console's Ctrl-C does not reach.
func detach(cmd *exec.Cmd) {
	cmd.SysProcAttr = &syscall.SysProcAttr{CreationFlags: syscall.CREATE_NEW_PROCESS_GROUP}
}

// killProcessGroup does nothing: on Windows, the watchdog's release ends the children of an interrupted command.
func killProcessGroup(*os.Process) {}

// watchdog kills the running commands, with their children, when this process ends in any
// way. Each is in a job object, whose processes Windows kills when its last handle closes.
type watchdog struct{}

func (*watchdog) prepare() {}

// watch covers a started command until release is called. If ctx has ended by then, release kills the command's children.
func (*watchdog) watch(ctx context.Context, process *os.Process) (release func(), err error) {
	job, err := windows.CreateJobObject(nil, nil)
	if err != nil {
		return nil, err
	}
	release = func() {
		if ctx.Err() == nil {
			_ = setJobLimits(job, 0) // what a finished command has left running goes on
		}
		_ = windows.CloseHandle(job)
	}
	if err := assignToJob(job, process); err != nil {
		release()
		return nil, err
	}
	return release, nil
}

func assignToJob(job windows.Handle, process *os.Process) error {
	if err := setJobLimits(job, windows.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE|windows.JOB_OBJECT_LIMIT_BREAKAWAY_OK); err != nil {
		return err
	}
	handle, err := windows.OpenProcess(windows.PROCESS_SET_QUOTA|windows.PROCESS_TERMINATE|windows.SYNCHRONIZE, false, uint32(process.Pid))
	if err != nil {
		return err
	}
	defer func() { _ = windows.CloseHandle(handle) }()
	err = windows.AssignProcessToJobObject(job, handle)
	if state, _ := windows.WaitForSingleObject(handle, 0); state == windows.WAIT_OBJECT_0 {
		return nil // it has ended already
	}
	return err
}

func setJobLimits(job windows.Handle, flags uint32) error {
	var limits windows.JOBOBJECT_EXTENDED_LIMIT_INFORMATION
	limits.BasicLimitInformation.LimitFlags = flags
	_, err := windows.SetInformationJobObject(job, windows.JobObjectExtendedLimitInformation, uintptr(unsafe.Pointer(&limits)), uint32(unsafe.Sizeof(limits)))
	return err
}
