package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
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

const (
	controlFile  = "control.json"
	rewriteEvery = time.Second
)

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
		case <-time.After(rewriteEvery):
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
		var unread error
		address, unread = readControlAddress(c.Cache.Dir)
		// A proxy that has started on a full disk writes the file once it has made room.
		for deadline := time.Now().Add(2 * rewriteEvery); unread != nil && time.Now().Before(deadline) && ctx.Err() == nil; {
			time.Sleep(50 * time.Millisecond)
			address, unread = readControlAddress(c.Cache.Dir)
		}
		if unread != nil {
			return fmt.Errorf("%w. It has left no address in %s: it is another command, or a proxy whose disk is full. This command also works with the proxy stopped", err, controlFile)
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
	return address.call(ctx, c.Cache.Dir, route, struct{}{}, result)
}

// askRunningProxy is admin for work that needs the proxy's engines.
func askRunningProxy(ctx context.Context, c config, route string, body, result any) error {
	address, err := readControlAddress(c.Cache.Dir)
	if err == nil {
		err = address.call(ctx, c.Cache.Dir, route, body, result)
	}
	if dial, ok := errors.AsType[*net.OpError](err); ok && dial.Op == "dial" || errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("no proxy is running on %s; start `rekindle serve`, and give this command the same --config or --cache-dir", c.Cache.Dir)
	}
	return err
}

func readControlAddress(dir string) (address controlAddress, err error) {
	raw, err := os.ReadFile(filepath.Join(dir, controlFile))
	if err == nil {
		err = json.Unmarshal(raw, &address)
	}
	return address, err
}

func (a controlAddress) call(ctx context.Context, dir, route string, body, result any) error {
	client := backend.NewClient(a.URL, a.Token)
	defer client.Close()
	reply, err := client.Post(ctx, "/admin/"+route, body)
	if refusal, ok := errors.AsType[*backend.StatusError](err); ok {
		return errors.New(refusal.Message)
	} else if err != nil {
		return fmt.Errorf("the proxy that has %s does not answer: %w", dir, err)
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
