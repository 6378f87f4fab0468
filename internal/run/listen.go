package run

import (
	"cmp"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"

	"github.com/cespare/xxhash/v2"

	"rekindle/backend"
	"rekindle/internal/portable"
)

// listen takes the addresses that the engine would have had.
func listen(place *backend.Relocation) (listeners []net.Listener, err error) {
	var secure *tls.Config
	if place.CertFile != "" && place.KeyFile != "" {
		certificate, err := tls.LoadX509KeyPair(place.CertFile, place.KeyFile)
		if err != nil {
			return nil, fmt.Errorf("cannot use the engine's certificate and key: %w; give PEM files without a password", err)
		}
		secure = &tls.Config{Certificates: []tls.Certificate{certificate}, MinVersion: tls.VersionTLS12}
	}
	for _, at := range place.Listen {
		if at.Network == "unix" {
			removeDeadSocket(at.Address)
		}
		l, err := net.Listen(at.Network, at.Address)
		if err != nil {
			closeAll(listeners)
			return nil, fmt.Errorf("%w; %s", err, cmp.Or(place.IfTaken, "stop what has that address, or give the engine another --host or --port"))
		}
		if secure != nil {
			l = tls.NewListener(l, secure)
		}
		listeners = append(listeners, l)
	}
	return listeners, nil
}

func closeAll(listeners []net.Listener) {
	for _, l := range listeners {
		l.Close()
	}
}

func removeDeadSocket(path string) {
	if info, err := os.Lstat(path); err != nil || info.Mode()&os.ModeSocket == 0 {
		return
	}
	if conn, err := net.Dial("unix", path); err == nil {
		conn.Close()
	} else if portable.IsRefused(err) {
		_ = os.Remove(path) // listening will say what is wrong
	}
}

// privatePort gives an engine the same port at each start, because the store's notes on it go by its address.
// The range is below the one that systems give out. The engine binds its port only later, so the claim holds the
// next one, to keep other runs away.
func privatePort(name string) (port int, claim io.Closer, err error) {
	const first, pairs = 20000, 6000
	try := func(port int) (net.Listener, error) { return net.Listen("tcp4", "127.0.0.1:"+strconv.Itoa(port)) }
	for i := range uint64(pairs) {
		port = first + 2*int((xxhash.Sum64String(name)+i)%pairs)
		var l net.Listener
		if claim, err = try(port + 1); err != nil {
			continue
		}
		if l, err = try(port); err == nil {
			return port, claim, l.Close()
		}
		claim.Close()
	}
	return 0, nil, fmt.Errorf("found no port for the engine: %w", err)
}
