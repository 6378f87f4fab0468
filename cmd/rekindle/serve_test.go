package main

import (
	"log/slog"
	"net"
	"strings"
	"testing"

	"rekindle/proxy"
)

type listenerAt struct {
	net.Listener
	ip string
}

func (l listenerAt) Addr() net.Addr { return &net.TCPAddr{IP: net.ParseIP(l.ip), Port: 8080} }

func TestListeningBeyondLoopbackWarnsUnlessThereAreKeys(t *testing.T) {
	for ip, open := range map[string]bool{"0.0.0.0": true, "::": true, "192.0.2.1": true, "127.0.0.1": false, "::1": false} {
		for _, keys := range [][]proxy.Key{nil, {{Tenant: "a", Token: "t"}}} {
			var log strings.Builder
			warnIfOpen([]net.Listener{listenerAt{ip: ip}}, keys, slog.New(slog.NewTextHandler(&log, nil)))
			if warned := strings.Contains(log.String(), "level=WARN"); warned != (open && keys == nil) {
				t.Errorf("on %s with %d keys the log is %q", ip, len(keys), log.String())
			}
		}
	}
}

func TestTheComposeExamplesConfigLoads(t *testing.T) {
	c, err := loadConfig("../../docs/deploy/config/config.toml")
	if err != nil || len(c.Backends) != 2 || len(c.Keys) != 2 {
		t.Errorf("got %+v and %v", c, err)
	}
}
