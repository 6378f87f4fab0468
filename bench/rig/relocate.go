package rig

import (
	"fmt"
	"net"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"rekindle/backend"
	"rekindle/backend/process"
)

// relocate moves an engine off the port and the slot folder where its user may be running it.
func relocate(b backend.Config, binary, slotDir string) (backend.Config, error) {
	if len(b.Command) == 0 {
		return b, nil
	}
	b.Command = slices.Clone(b.Command)
	if b.Command[0] == "rekindle" {
		b.Command[0] = binary
	}
	moved := setOption(b.Command, "--slot-save-path", slotDir)
	if at := slices.Index(b.Command, b.SlotDir); at > 0 && b.SlotDir != "" { // a wrapper's argument
		b.Command[at], moved = slotDir, true
	}
	if moved {
		b.SlotDir = slotDir
		if err := os.Mkdir(slotDir, 0o700); err != nil {
			return b, err
		}
	}

	u, err := url.Parse(b.URL)
	if err != nil {
		return b, err
	}
	free, err := process.FreePort()
	if err != nil {
		return b, err
	}
	port := strconv.Itoa(free)
	if ip := net.ParseIP(u.Hostname()); u.Hostname() == "localhost" || ip.IsLoopback() || ip.IsUnspecified() {
		if setOption(b.Command, "--port", port) {
			u.Host = net.JoinHostPort(u.Hostname(), port)
			b.URL = u.String()
			return b, nil
		}
	}
	if conn, err := net.DialTimeout("tcp", address(u), time.Second); err == nil {
		conn.Close()
		return b, fmt.Errorf("something already listens on %s, and only an engine of our own may be killed: "+
			"stop it, or give the backend a loopback url and a command with --port, so that a free port can be used", b.URL)
	}
	return b, nil
}

func address(u *url.URL) string {
	if u.Port() == "" {
		return net.JoinHostPort(u.Hostname(), u.Scheme)
	}
	return u.Host
}

// setOption changes a flag's value, as an argument or within a shell line, and reports whether the flag is there.
func setOption(command []string, flag, value string) (found bool) {
	inLine := regexp.MustCompile(`(^|\s)` + flag + `(=|\s+)("[^"]*"|'[^']*'|[^\s;&|)]+)`)
	for i := 1; i < len(command); i++ {
		switch arg := command[i]; {
		case command[i-1] == flag:
			command[i] = value
		case strings.HasPrefix(arg, flag+"="):
			command[i] = flag + "=" + value
		case inLine.MatchString(arg):
			quoted := "'" + strings.NewReplacer("'", `'\''`, "$", "$$").Replace(value) + "'"
			command[i] = inLine.ReplaceAllString(arg, "${1}"+flag+"${2}"+quoted)
		default:
			continue
		}
		found = true
	}
	return found
}
