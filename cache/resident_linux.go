package cache

import (
	"os"
	"syscall"
	"unsafe"
)

// isResident reports whether the start of mapped is in the page cache. In doubt it says so.
func isResident(mapped []byte) bool {
	var state byte
	page := uintptr(unsafe.Pointer(unsafe.SliceData(mapped))) &^ uintptr(os.Getpagesize()-1)
	_, _, errno := syscall.Syscall(syscall.SYS_MINCORE, page, 1, uintptr(unsafe.Pointer(&state)))
	return errno != 0 || state&1 != 0
}
