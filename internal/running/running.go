// Package running lets commands find the proxies that use a cache directory.
//
// Each proxy keeps a folder under running/ there, with its addresses and its token. It holds a lock on that folder,
// which the system gives up when the process ends. So a proxy that was killed is never taken for whichever program has
// its port or its process id now.
package running

import (
	"bytes"
	"crypto/rand"
	"encoding/json"
	"errors"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"rekindle/internal/portable"
)

const (
	folderName = "running"
	fileName   = "address.json"

	// RewriteEvery is how soon an announcement is back after a full disk or a deleted directory.
	RewriteEvery = time.Second
)

// Proxy is what a proxy says of itself.
type Proxy struct {
	// URL is where clients on this machine reach it.
	URL string `json:"url"`
	// Control is a loopback URL without TLS that serves the same routes. Token is an admin's key there.
	Control string `json:"control"`
	Token   string `json:"token"`
	// HasStore means that this process has the store open. Only one can.
	HasStore bool      `json:"has_store"`
	Started  time.Time `json:"started"` // set by Announce
}

// URL gives the address at which this machine reaches a listener, also one that listens on all addresses.
func URL(address net.Addr, secure bool) string {
	host, port, _ := net.SplitHostPort(address.String()) // a listener's address has both
	if net.ParseIP(host).IsUnspecified() {
		host = "127.0.0.1"
	}
	if secure {
		return "https://" + net.JoinHostPort(host, port)
	}
	return "http://" + net.JoinHostPort(host, port)
}

// Announcement keeps a proxy findable until it is closed.
type Announcement struct {
	folder string
	stop   func()

	mu    sync.Mutex
	proxy Proxy
	lock  *os.File
}

// Announce does not fail: a proxy serves even while its directory cannot be written.
func Announce(cacheDir string, p Proxy, log *slog.Logger) *Announcement {
	_, _ = List(cacheDir) // only to clear away what killed proxies have left
	p.Started = time.Now()
	a := &Announcement{folder: filepath.Join(cacheDir, folderName, rand.Text()), proxy: p}
	if err := a.Update(func(*Proxy) {}); err != nil {
		log.Warn("other commands will not find this proxy until the cache directory can be written", "cause", err)
	}
	stop, stopped := make(chan struct{}), make(chan struct{})
	a.stop = sync.OnceFunc(func() { close(stop); <-stopped })
	go func() {
		defer close(stopped)
		for {
			select {
			case <-stop:
				return
			case <-time.After(RewriteEvery):
				_ = a.Update(func(*Proxy) {}) // tried again in a moment
			}
		}
	}()
	return a
}

// Update changes what is announced. If that cannot be written now, it is tried again by itself. Do not call it after Close.
func (a *Announcement) Update(change func(*Proxy)) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	change(&a.proxy)
	content, _ := json.Marshal(a.proxy) // plain data
	path := filepath.Join(a.folder, fileName)
	now, err := os.ReadFile(path)
	if bytes.Equal(now, content) {
		return nil
	}
	if errors.Is(err, fs.ErrNotExist) {
		if err := a.makeFolder(); err != nil {
			return err
		}
	}
	return portable.ReplaceFile(path, content)
}

// makeFolder leaves a missing cache directory for the store to make.
func (a *Announcement) makeFolder() (err error) {
	a.lock.Close() // it may be nil, or that of a folder that was deleted
	for _, dir := range []string{filepath.Dir(a.folder), a.folder} {
		if err := os.Mkdir(dir, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	a.lock, err = portable.LockDir(a.folder)
	return err
}

// Close withdraws the announcement.
func (a *Announcement) Close() {
	a.stop()
	a.mu.Lock()
	defer a.mu.Unlock()
	a.lock.Close()
	os.RemoveAll(a.folder)
}

// List returns the proxies that are running on a cache directory, the oldest first. It clears away what dead ones have left.
func List(cacheDir string) (proxies []Proxy, err error) {
	entries, err := os.ReadDir(filepath.Join(cacheDir, folderName))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for _, entry := range entries {
		folder := filepath.Join(cacheDir, folderName, entry.Name())
		// The file is written after the lock is taken, so a proxy that is just starting is left alone.
		var p Proxy
		if raw, err := os.ReadFile(filepath.Join(folder, fileName)); err != nil || json.Unmarshal(raw, &p) != nil {
			continue
		}
		if lock, err := portable.LockDir(folder); errors.Is(err, portable.ErrLocked) {
			proxies = append(proxies, p)
		} else if err == nil {
			lock.Close()
			os.RemoveAll(folder)
		}
	}
	slices.SortFunc(proxies, func(a, b Proxy) int { return a.Started.Compare(b.Started) })
	return proxies, nil
}
