package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"time"

	"rekindle/backend"
	"rekindle/cache"
	"rekindle/proxy"
)

// Only one process can have a store open. A running proxy therefore leaves a
// loopback address and a token in the cache directory, and commands ask it.

const controlFile = "control.json"

type controlAddress struct {
	URL   string `json:"url"`
	Token string `json:"token"`
}

type controlListener struct {
	net.Listener
	withdraw func()
}

func listenForControl(dir, token string, log *slog.Logger) (net.Listener, error) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	path := filepath.Join(dir, controlFile)
	address, _ := json.Marshal(controlAddress{"http://" + l.Addr().String(), token}) // plain data
	if err := os.WriteFile(path, address, 0o600); err != nil {
		log.Warn("doctor and cache commands will not find this proxy until the cache directory can be written", "cause", err)
	}
	stop, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		keepFile(path, address, stop)
	}()
	return controlListener{l, sync.OnceFunc(func() { close(stop); <-stopped })}, nil
}

// keepFile writes the file again after a full disk or a deleted directory, and removes it at the end.
func keepFile(path string, content []byte, stop <-chan struct{}) {
	defer os.Remove(path)
	for {
		select {
		case <-stop:
			return
		case <-time.After(2 * time.Second):
		}
		if now, _ := os.ReadFile(path); !bytes.Equal(now, content) {
			_ = os.WriteFile(path, content, 0o600) // tried again in a moment
		}
	}
}

func (l controlListener) Close() error {
	l.withdraw()
	return l.Listener.Close()
}

// admin calls an /admin route of the proxy that has the cache directory or, if none has, of one made for the call.
func admin(ctx context.Context, c config, route string, result any) error {
	log := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelError}))
	var address controlAddress
	store, err := openStore(c, log)
	switch {
	case errors.Is(err, cache.ErrLocked):
		raw, unread := os.ReadFile(filepath.Join(c.Cache.Dir, controlFile))
		if unread != nil || json.Unmarshal(raw, &address) != nil {
			return err
		}
	case err != nil:
		return err
	default:
		defer store.Close()
		var stop func()
		if address, stop, err = serveBriefly(ctx, proxyOptions(c, store, log)); err != nil {
			return err
		}
		defer stop()
	}
	client := backend.NewClient(address.URL, address.Token)
	defer client.Close()
	reply, err := client.Post(ctx, "/admin/"+route, []byte("{}"))
	if refusal, ok := errors.AsType[*backend.StatusError](err); ok {
		return errors.New(refusal.Message)
	} else if err != nil {
		return fmt.Errorf("the proxy that has %s does not answer: %w", c.Cache.Dir, err)
	}
	return json.Unmarshal(reply, result)
}

func serveBriefly(ctx context.Context, opts proxy.Options) (_ controlAddress, stop func(), _ error) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return controlAddress{}, nil, err
	}
	opts.Prewarm, opts.NoAdopt, opts.Keys = false, true, []proxy.Key{{Token: opts.ControlToken, Admin: true}}
	p := proxy.New(opts)
	server, done := &http.Server{Handler: p, ReadHeaderTimeout: drainTimeout}, make(chan error, 1)
	go func() { done <- server.Serve(l) }()
	return controlAddress{"http://" + l.Addr().String(), opts.ControlToken}, func() {
		server.Close()
		<-done
		p.Close(ctx)
	}, nil
}
