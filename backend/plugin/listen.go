package plugin

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"

	"rekindle/internal/portable"
)

const (
	socketName    = "plugin.sock"
	maxSocketPath = 100 // sockaddr_un holds 104 bytes on macOS
)

// listenIn opens the socket in a cache directory. The caller holds that
// directory's lock, so a socket already there is a dead proxy's.
func listenIn(dir string) (*socketFile, error) {
	path, err := filepath.Abs(filepath.Join(dir, socketName))
	if err != nil {
		return nil, err
	}
	if err := portable.RemoveIfThere(path); err != nil {
		return nil, err
	}
	address := path
	if len(path) > maxSocketPath {
		// The socket still lands in dir. Only the name that binds it is short.
		private, err := os.MkdirTemp("/tmp", "rekindle-")
		if err != nil {
			return nil, fmt.Errorf("%w; use a cache directory with a shorter path", err)
		}
		defer os.RemoveAll(private)
		if err := os.Symlink(filepath.Dir(path), filepath.Join(private, "d")); err != nil {
			return nil, err
		}
		address = filepath.Join(private, "d", socketName)
	}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: address})
	if err != nil {
		return nil, err
	}
	listener.SetUnlinkOnClose(false)
	if err := os.Chmod(path, 0o600); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return &socketFile{listener, path}, nil
}

// socketFile is a listener that deletes its file when closed.
type socketFile struct {
	net.Listener
	path string
}

func (s *socketFile) Close() error {
	_ = os.Remove(s.path) // it may have gone with its directory
	return s.Listener.Close()
}

func (s *socketFile) exists() bool {
	_, err := os.Lstat(s.path)
	return err == nil
}
