package ollama

import (
	"cmp"
	"net"
	"strconv"
	"strings"
)

// hostVariable is Ollama's only setting for its address.
const hostVariable = "OLLAMA_HOST"

// listenAddress returns where Ollama listens, given that variable's value. Ollama takes a host, a port, both or a URL.
func listenAddress(value string) string {
	value, defaultPort := strings.TrimSpace(strings.Trim(strings.TrimSpace(value), `"'`)), "11434"
	if scheme, rest, isURL := strings.Cut(value, "://"); isURL {
		value, defaultPort = rest, cmp.Or(map[string]string{"http": "80", "https": "443"}[scheme], defaultPort)
	}
	value, _, _ = strings.Cut(value, "/")
	host, port, err := net.SplitHostPort(value)
	if err != nil {
		host = cmp.Or(strings.Trim(value, "[]"), "127.0.0.1")
	}
	if _, err := strconv.ParseUint(port, 10, 16); err != nil {
		port = defaultPort
	}
	return net.JoinHostPort(host, port)
}
