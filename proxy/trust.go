package proxy

import (
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"strings"
)

// This file says how far a request that has no key is trusted. A loopback address alone proves little:
// every web page that is open on this machine has one, and so has whatever a reverse proxy passes on.

// forwardingHeaders are what reverse proxies and tunnels add.
var forwardingHeaders = []string{
	"Forwarded", "Via", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto", "X-Real-Ip", "X-Client-Ip", "True-Client-Ip", "Cf-Connecting-Ip",
}

// fromThisMachine reports whether a program on this machine sent the request for itself.
func fromThisMachine(r *http.Request) bool {
	// nginx adds no header unless it is told to, but then it speaks HTTP/1.0.
	forwarded := !r.ProtoAtLeast(1, 1) || slices.ContainsFunc(forwardingHeaders, func(name string) bool { return len(r.Header[name]) > 0 })
	return overLoopback(r) && isLoopbackName(hostName(r.Host)) && !forwarded && !fromForeignPage(r)
}

func overLoopback(r *http.Request) bool {
	peer, err := netip.ParseAddrPort(r.RemoteAddr)
	return err == nil && peer.Addr().IsLoopback()
}

func hostName(hostAndPort string) string {
	return strings.TrimSuffix(strings.ToLower((&url.URL{Host: hostAndPort}).Hostname()), ".")
}

func isLoopbackName(host string) bool {
	ip := net.ParseIP(host)
	return host == "localhost" || ip.IsLoopback() || ip.IsUnspecified()
}

// underForeignName reports whether a request came over loopback under a name that anyone could have registered.
// After DNS rebinding, a browser takes rekindle for that name's own site, and lets its pages read every reply.
func underForeignName(r *http.Request) bool {
	host := hostName(r.Host)
	dot := strings.LastIndexByte(host, '.')
	if !overLoopback(r) || dot < 0 || net.ParseIP(host) != nil || slices.Contains([]string{".localhost", ".local", ".internal"}, host[dot:]) {
		return false
	}
	own, _ := os.Hostname() // without one, the name stays foreign
	return !strings.EqualFold(host, own)
}

// fromForeignPage reports whether a browser sent the request for a web page that rekindle did not serve.
// Desktop apps and extensions have origins of other schemes, and the user has installed those.
func fromForeignPage(r *http.Request) bool {
	origin := r.Header.Get("Origin")
	if origin == "" { // a browser names none for a GET that an image or a link makes, or a page under a rebound name
		site := r.Header.Get("Sec-Fetch-Site")
		return site == "cross-site" || site == "same-site" || r.Method != http.MethodPost && underForeignName(r)
	}
	scheme, host, _ := strings.Cut(strings.ToLower(origin), "://")
	if origin != "null" && scheme != "http" && scheme != "https" {
		return false
	}
	return !strings.EqualFold(host, r.Host) || underForeignName(r)
}
