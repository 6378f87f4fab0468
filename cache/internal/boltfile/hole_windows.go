package boltfile

import (
	"os"
	"unsafe"

	"golang.org/x/sys/windows"
)

func punchHole(file *os.File, offset, size int64) error {
	zeroed, returned := [2]int64{offset, offset + size}, uint32(0) // FILE_ZERO_DATA_INFORMATION
	return windows.DeviceIoControl(windows.Handle(file.Fd()), windows.FSCTL_SET_ZERO_DATA,
		(*byte)(unsafe.Pointer(&zeroed)), uint32(unsafe.Sizeof(zeroed)), nil, 0, &returned, nil)
}
