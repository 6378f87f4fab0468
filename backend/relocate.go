package backend

import (
	"fmt"
	"net"
	"net/http"
	"strconv"
)

// Relocation is what `rekindle run` needs to listen in an engine's place, and to move the engine to a private port.
type Relocation struct {
	// Bare means that the command is to run as it is: it serves nothing, as with --help, or rekindle cannot stand in for it.
	Bare bool
	// WhyBare names the cause and the fix in the second case.
	WhyBare string

	Listen            []Listen // where the engine would have listened
	CertFile, KeyFile string   // its TLS, which rekindle takes over
	Keys              []string // its API keys, which it keeps
	Prefix            string   // of the paths of its API
	// Closed, if set, returns the answer to a request for something that only rekindle has switched on, and else nil.
	Closed func(method, path string) *Refusal

	// Direct is set for an engine whose runners are runs of their own. Every request then goes straight to it, if Direct
	// reports true. Direct may change the request, and answers one that it refuses.
	Direct func(http.ResponseWriter, *http.Request) bool
	// IfTaken is the advice for an address that is in use, if the engine has no --host and --port.
	IfTaken string

	// Command starts the engine at the private address, without TLS. With keep, it has what rekindle needs to keep its KV.
	Command func(at Private, keep bool) Moved
}

// Listen is an address for net.Listen.
type Listen struct{ Network, Address string }

// Private is where an engine has been moved to.
type Private struct {
	Port     int    // on 127.0.0.1
	Config   Config // as the proxy will know the engine
	CacheDir string
	// Run is the command of another run on the same store, up to its own flags.
	Run []string
}

// Moved is the command of an engine that has been moved.
type Moved struct {
	Command
	SlotDir string
	// NeedsSaving means that the engine has given up its own cache, and is worse off unless rekindle can save.
	NeedsSaving bool
	// NotSaving names the cause and the fix if the command lacks what rekindle needs.
	NotSaving string
}

// ListenTCP is the address that a host and a port on a command line stand for.
func ListenTCP(host, port string) (Listen, error) {
	if _, err := strconv.ParseUint(port, 10, 16); err != nil {
		return Listen{}, fmt.Errorf("the engine's port is %q; give a number up to 65535", port)
	}
	network := "tcp"
	if net.ParseIP(host).To4() != nil {
		network = "tcp4" // or 0.0.0.0 would open IPv6 too
	}
	return Listen{network, net.JoinHostPort(host, port)}, nil
}
