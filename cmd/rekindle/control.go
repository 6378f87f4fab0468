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
	"os"
	"path/filepath"
	"sync"
	"time"

	"rekindle/backend"
	"rekindle/cache"
	"rekindle/internal/config"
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

// withStore does a command's work: by offline if the store is free, and else by an /admin route of the proxy that has it.
func withStore[T any](ctx context.Context, c config.Config, route string, offline func(*cache.Store, *slog.Logger) (T, error)) (result T, err error) {
	log := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelError}))
	store, err := openStore(c, log)
	if err == nil {
		defer store.Close()
		return offline(store, log)
	}
	if !errors.Is(err, cache.ErrLocked) {
		return result, err
	}
	address, unread := readControlAddress(c.Cache.Dir)
	// A proxy that has started on a full disk writes the file once it has made room.
	for deadline := time.Now().Add(2 * rewriteEvery); unread != nil && time.Now().Before(deadline) && ctx.Err() == nil; {
		time.Sleep(50 * time.Millisecond)
		address, unread = readControlAddress(c.Cache.Dir)
	}
	if unread != nil {
		return result, fmt.Errorf("%w. It has left no address in %s: it is another command, or a proxy whose disk is full. This command also works with the proxy stopped", err, controlFile)
	}
	err = address.call(ctx, c.Cache.Dir, route, struct{}{}, &result)
	return result, err
}

// askRunningProxy is for work that needs the proxy's engines.
func askRunningProxy(ctx context.Context, c config.Config, route string, body, result any) error {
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
