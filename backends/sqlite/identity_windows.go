package sqlite

import (
	"os"
	"syscall"
)

// number may open the file: on Windows, closing a handle drops no other handle's locks.
func (f *file) number() (device, number uint64, err error) {
	opened, err := os.Open(f.path)
	if err != nil {
		return 0, 0, err
	}
	defer opened.Close()
	var info syscall.ByHandleFileInformation
	if err := syscall.GetFileInformationByHandle(syscall.Handle(opened.Fd()), &info); err != nil {
		return 0, 0, err
	}
	return uint64(info.VolumeSerialNumber), uint64(info.FileIndexHigh)<<32 | uint64(info.FileIndexLow), nil
}
