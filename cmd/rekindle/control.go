package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/cache"
	"rekindle/internal/config"
	"rekindle/internal/running"
	"rekindle/proxy"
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
func withStore[T any](ctx context.Context, c config.Config, route string, offline func(*cache.Store, *slog.Logger) (T, error)) (T, error) {
	direct := func(store *cache.Store) (T, error) { return offline(store, errorLog()) }
	return withStoreOrOwner(ctx, c, direct, func(owner running.Proxy) (result T, err error) {
		err = callAdmin(ctx, owner, route, struct{}{}, &result)
		return result, err
	})
}

func errorLog() *slog.Logger {
	return slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelError}))
}

// withStoreOrOwner is withStore for a command that makes its own call to the proxy.
func withStoreOrOwner[T any](ctx context.Context, c config.Config, offline func(*cache.Store) (T, error), online func(running.Proxy) (T, error)) (result T, err error) {
	store, err := openStore(c, errorLog())
	if err == nil {
		defer store.Close()
		return offline(store)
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
	return online(owner)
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
	text, err := json.Marshal(body)
	if err != nil {
		return err
	}
	reply, err := streamAdmin(ctx, p, route, bytes.NewReader(text))
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	return json.NewDecoder(reply.Body).Decode(result)
}

// streamAdmin returns a reply of status 200, whose body must be closed.
func streamAdmin(ctx context.Context, p running.Proxy, route string, body io.Reader) (*http.Response, error) {
	client := backend.NewClient(p.Control, p.Token)
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, client.Base()+"/rekindle/admin/"+route, body)
	if err != nil {
		return nil, err
	}
	request.Close = true
	reply, err := client.Do(request)
	if err != nil {
		return nil, fmt.Errorf("the proxy at %s does not answer: %w", cmp.Or(p.URL, p.Control), err)
	}
	if reply.StatusCode == http.StatusOK {
		return reply, nil
	}
	defer reply.Body.Close()
	refusal, _ := io.ReadAll(io.LimitReader(reply.Body, 1<<20)) // what has arrived will do
	return nil, adminError{gjson.GetBytes(refusal, "error.code").Str, cmp.Or(gjson.GetBytes(refusal, "error.message").Str, reply.Status)}
}

// adminError is what the proxy says of a request that has failed.
type adminError struct{ code, message string }

func (e adminError) Error() string { return e.message }

func (e adminError) Is(target error) bool {
	return target == cache.ErrUnverified && e.code == proxy.UnverifiedCode
}
