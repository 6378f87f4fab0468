package boltfile

import (
	"fmt"
	"math/bits"
	"os"
	"unsafe"

	"golang.org/x/sys/windows"

	"rekindle/internal/portable"
)

// On Windows bbolt makes a file as long as its map, which is over twice the
// limit. So the file is sparse, and its size is the space that it takes.

func openData(path string, flag int, mode os.FileMode) (*os.File, error) {
	file, err := portable.OpenFile(path, flag, mode)
	if err != nil {
		return nil, err
	}
	var returned uint32
	if err := windows.DeviceIoControl(windows.Handle(file.Fd()), windows.FSCTL_SET_SPARSE, nil, 0, nil, 0, &returned, nil); err != nil {
		file.Close()
		return nil, fmt.Errorf("cannot make %s a sparse file: %w; set cache.dir to a folder on an NTFS or ReFS drive", path, err)
	}
	return file, nil
}

func sizeOnDisk(path string) int64 {
	file, err := portable.OpenFile(path, os.O_RDONLY, 0)
	if err != nil {
		return 0
	}
	defer file.Close()
	var info struct { // FILE_STANDARD_INFO
		allocated, length int64
		_                 [8]byte
	}
	if windows.GetFileInformationByHandleEx(windows.Handle(file.Fd()), windows.FileStandardInfo, (*byte)(unsafe.Pointer(&info)), uint32(unsafe.Sizeof(info))) != nil {
		return 0
	}
	return min(info.allocated, info.length)
}

// spanOf is about how far the file's pages reach. Its length says nothing of that here.
func spanOf(path string) int64 { return sizeOnDisk(path) }

// boltMaxSize rounds up as bbolt rounds a map, to a power of two or whole GiB. On Windows
// it compares the limit with the map that a file would need, and would stop at half of some.
func boltMaxSize(limit int64) int {
	const step = 1 << 30
	if limit == 0 || limit > step {
		return int((limit + step - 1) / step * step)
	}
	return 1 << bits.Len64(uint64(limit-1))
}
