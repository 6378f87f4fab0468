package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"rekindle/internal/config"
	"rekindle/internal/running"
)

var errNoProxy = errors.New("no proxy is running")

func noProxyOn(dir string) error {
	return fmt.Errorf("%w on %s; start `rekindle run -- COMMAND` or `rekindle serve`, or give this command the same --config or --cache-dir", errNoProxy, dir)
}

// proxyFlags say which proxy a command talks to. Usually none is needed.
type proxyFlags struct{ path, dir, url, key string }

func (f *proxyFlags) addTo(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.path, "config", "", "the proxy's config `FILE`, if that names its cache directory")
	cmd.Flags().StringVar(&f.dir, "cache-dir", "", "the proxy's cache `DIR`, if it is not the default")
	cmd.Flags().StringVar(&f.url, "url", "", "the `URL` of a proxy that runs elsewhere")
	cmd.Flags().StringVar(&f.key, "api-key", "", "a `KEY`, if the proxy has any (default $REKINDLE_API_KEY)")
}

func (f *proxyFlags) apiKey() string {
	return strings.TrimSpace(cmp.Or(f.key, os.Getenv("REKINDLE_API_KEY")))
}

// find returns at least one proxy that serves clients, or an error. One from --url has only its URL.
func (f *proxyFlags) find() ([]running.Proxy, error) {
	if f.url != "" {
		url := f.url
		if !strings.Contains(url, "://") {
			url = "http://" + url
		}
		return []running.Proxy{{URL: url}}, nil
	}
	dirs, err := f.cacheDirs()
	if err != nil {
		return nil, err
	}
	for _, dir := range dirs {
		proxies, err := running.List(dir)
		// The process that keeps the store for runs has no address of its own.
		proxies = slices.DeleteFunc(proxies, func(p running.Proxy) bool { return p.URL == "" })
		if err != nil || len(proxies) > 0 {
			return proxies, err
		}
	}
	return nil, noProxyOn(dirs[0])
}

// cacheDirs are the places to look, in order.
func (f *proxyFlags) cacheDirs() (dirs []string, err error) {
	c := config.Default()
	if f.dir != "" {
		c.Cache.Dir = f.dir
	} else if f.path != "" {
		c, err = loadConfig(f.path)
	} else if here, err := loadConfig(config.OrHere("")); err == nil { // in a project, config.toml is often another program's
		dirs = append(dirs, here.Cache.Dir)
	}
	err = cmp.Or(err, c.ResolvePaths())
	return append(dirs, c.Cache.Dir), err
}
