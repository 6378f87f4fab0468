package proxy

import (
	"maps"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strings"
)

// This file says how far a request that has no key is trusted. A loopback address alone proves little:
// every web page that is open on this machine has one, and so has whatever a reverse proxy passes on.

// forwardingHeader matches the names of the headers that reverse proxies and tunnels add.
var forwardingHeader = regexp.MustCompile(`(?i)forwarded|(real|client|connecting)-?ip$|^(via$|cdn-loop$|cf-|x-original-|x-envoy-|tailscale-)`)

// fromThisMachine reports whether a program on this machine sent the request for itself.
func fromThisMachine(r *http.Request) bool {
	// nginx adds no header unless it is told to, but then it speaks HTTP/1.0.
	forwarded := !r.ProtoAtLeast(1, 1) || slices.ContainsFunc(slices.Collect(maps.Keys(r.Header)), forwardingHeader.MatchString)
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
		return site == "cross-site" || site == "same-site" || r.Method != http.MethodPost && (underForeignName(r) || site == "" && isSilentBrowser(r))
	}
	scheme, host, _ := strings.Cut(strings.ToLower(origin), "://")
	if origin != "null" && scheme != "http" && scheme != "https" {
		return false
	}
	return !strings.EqualFold(host, r.Host) || underForeignName(r)
}

// isSilentBrowser reports whether a browser sent the request to an address for which it leaves out Sec-Fetch-Site.
// That is any but localhost and the loopback addresses, and includes 0.0.0.0, which leads to this machine too.
func isSilentBrowser(r *http.Request) bool {
	host := hostName(r.Host)
	ip, _ := netip.ParseAddr(host) // a name gives the zero address
	return strings.HasPrefix(r.UserAgent(), "Mozilla/") && host != "localhost" && (!ip.IsLoopback() || ip.Is4In6())
}
