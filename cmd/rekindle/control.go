package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"time"

	"rekindle/backend"
	"rekindle/cache"
	"rekindle/internal/config"
	"rekindle/internal/running"
)

// Only one process can have a store open. A running proxy therefore announces a
// loopback address and a token in the cache directory, and commands ask it.

type controlListener struct {
	net.Listener
	announcement *running.Announcement
}

// listenForControl announces a proxy, with the address of the listener that it returns as its Control.
func listenForControl(dir string, self running.Proxy, log *slog.Logger) (controlListener, error) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return controlListener{}, err
	}
	self.Control = running.URL(l.Addr(), false)
	return controlListener{l, running.Announce(dir, self, log)}, nil
}

func (l controlListener) Close() error {
	l.announcement.Close()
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
	owner, unfound := storeOwner(c.Cache.Dir)
	// A proxy that has started on a full disk announces itself once it has made room.
	for deadline := time.Now().Add(2 * running.RewriteEvery); unfound != nil && time.Now().Before(deadline) && ctx.Err() == nil; {
		time.Sleep(50 * time.Millisecond)
		owner, unfound = storeOwner(c.Cache.Dir)
	}
	if unfound != nil {
		return result, fmt.Errorf("%w. It has left no address: it is another command, a proxy of an earlier release, or one whose disk is full. This command also works with the proxy stopped", err)
	}
	err = callAdmin(ctx, owner, route, struct{}{}, &result)
	return result, err
}

// askRunningProxy is for work that needs the proxy's engines.
func askRunningProxy(ctx context.Context, c config.Config, route string, body, result any) error {
	owner, err := storeOwner(c.Cache.Dir)
	if err != nil {
		return err
	}
	return callAdmin(ctx, owner, route, body, result)
}

func storeOwner(dir string) (running.Proxy, error) {
	proxies, err := running.List(dir)
	for _, p := range proxies {
		if p.HasStore {
			return p, nil
		}
	}
	return running.Proxy{}, cmp.Or(err, noProxyOn(dir))
}

func callAdmin(ctx context.Context, p running.Proxy, route string, body, result any) error {
	client := backend.NewClient(p.Control, p.Token)
	defer client.Close()
	reply, err := client.Post(ctx, "/rekindle/admin/"+route, body)
	if refusal, ok := errors.AsType[*backend.StatusError](err); ok {
		return errors.New(refusal.Message)
	} else if err != nil {
		return fmt.Errorf("the proxy at %s does not answer: %w", p.URL, err)
	}
	return json.Unmarshal(reply, result)
}
