package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"rekindle/backend"
	"rekindle/cache"
	"rekindle/internal/config"
	"rekindle/internal/run"
	"rekindle/internal/running"
	"rekindle/proxy"
	"rekindle/proxy/record"
)

// drainTimeout bounds the wait for streams at shutdown, and then again for saves.
const drainTimeout = 10 * time.Minute

var errNoBackend = errors.New("no backend; give --backend URL, or --config FILE with a [[backend]] table")

// sourceFlags say where the config comes from.
type sourceFlags struct {
	path, listen, slotDir, cacheDir, record string
	backends                                []string
	mayLackBackends                         bool
	// forRuns marks the proxy that `run` starts to have the store open. It has no engine and no public address of its own.
	forRuns bool
}

func (f *sourceFlags) addTo(cmd *cobra.Command) {
	addConfigFlag(cmd, &f.path)
	cmd.Flags().StringArrayVar(&f.backends, "backend", nil, "an engine's `URL`, in place of the config's backends; may be repeated")
	cmd.Flags().StringVar(&f.slotDir, "slot-dir", "", "with --backend: llama-server's --slot-save-path `DIR`, if it cannot be read from its command line")
	cmd.Flags().StringVar(&f.cacheDir, "cache-dir", "", "the cache `DIR`, in place of the config's")
}

func (f *sourceFlags) load() (config.Config, error) {
	if f.backends == nil && !f.forRuns {
		f.path = config.OrHere(f.path)
	}
	c, err := loadConfig(f.path)
	if err != nil && (f.path != "" || f.cacheDir == "") { // with no file, only a home folder can be missing
		return c, err
	}
	if f.backends != nil || f.forRuns {
		c.Backends = nil
	}
	for _, url := range f.backends {
		if err := config.CheckURL(url); err != nil {
			return c, fmt.Errorf("--backend %w", err)
		}
		c.Backends = append(c.Backends, backend.Config{URL: url, SlotDir: f.slotDir})
	}
	if len(c.Backends) == 0 && !f.mayLackBackends && !f.forRuns {
		return c, errNoBackend
	}
	c.Listen, c.Cache.Dir = cmp.Or(f.listen, c.Listen), cmp.Or(f.cacheDir, c.Cache.Dir)
	c.Record = cmp.Or(f.record, c.Record)
	return c, cmp.Or(c.Check(engineKinds()), c.ResolvePaths())
}

func newServeCommand() *cobra.Command {
	var flags sourceFlags
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run the proxy",
		Long:  "Run the proxy. SIGTERM finishes streams and pending saves first; SIGHUP reads the config again.",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			level := slog.LevelInfo
			if flags.forRuns { // its log is a file that nobody rotates
				level = slog.LevelWarn
			}
			return serve(cmd.Context(), &flags, slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), &slog.HandlerOptions{Level: level})))
		},
	}
	flags.addTo(cmd)
	cmd.Flags().StringVar(&flags.listen, "listen", "", "the `HOST:PORT` to listen on, in place of the config's")
	cmd.Flags().StringVar(&flags.record, "record", "", "append the traffic's shape, without any text, to this trace `FILE`")
	cmd.Flags().BoolVar(&flags.forRuns, "for-runs", false, "")
	cmd.Flags().Lookup("for-runs").Hidden = true
	return cmd
}

func openStore(c config.Config, log *slog.Logger) (*cache.Store, error) {
	opts := cache.Options{Dir: c.Cache.Dir, MaxSize: int64(c.Cache.MaxSize), MaxAge: c.Cache.MaxAge.Duration, Quotas: c.Quotas(), Eviction: c.Cache.Eviction, Log: log}
	opts.MaxDailyWrites, opts.MinFree = int64(c.Cache.MaxDailyWrites), c.Cache.StoreMinFree()
	if c.Cache.Persist {
		var err error
		if opts.Shared, err = c.Shared.Options(); err != nil {
			return nil, err
		}
	}
	return cache.Open(opts)
}

func proxyOptions(c config.Config, store *cache.Store, log *slog.Logger) proxy.Options {
	return proxy.Options{
		Store: store, Persist: c.Cache.Persist, Prewarm: c.Cache.Prewarm, PrefillNextTurn: c.Cache.PrefillNextTurn,
		Recompute: c.Cache.Recomputes(), Engines: engines(c), Backends: c.Backends,
		ControlToken: rand.Text(), Routes: c.Routes, Stabilise: c.Stabilise, MaxBody: int64(c.MaxBody),
		StartTimeout: c.StartTimeout.Duration, KeepAlive: cmp.Or(c.KeepAlive.Duration, -1), Log: log,
		MaxRequestMemory: int64(c.MaxRequestMemory), CORSOrigins: c.CORSOrigins,
		KeepResponses: int64(c.KeepResponses), ResponsesMaxAge: c.Cache.MaxAge.Duration,
	}
}

func serve(ctx context.Context, flags *sourceFlags, log *slog.Logger) error {
	reload := make(chan os.Signal, 1)
	signal.Notify(reload, syscall.SIGHUP)
	defer signal.Stop(reload)
	signal.Ignore(syscall.SIGPIPE) // a closed log must not end the proxy

	c, err := flags.load()
	if err != nil {
		return err
	}
	keys, err := c.ProxyKeys()
	if err != nil {
		return err
	}
	store, err := openStore(c, log)
	if err != nil {
		return err
	}
	defer store.Close()
	var certificate certificateFiles
	var public []net.Listener
	opts := proxyOptions(c, store, log)
	opts.Keys = keys
	self := running.Proxy{Token: opts.ControlToken, HasStore: true}
	if !flags.forRuns {
		l, err := listen(c, &certificate)
		if err != nil {
			return err
		}
		defer l.Close()
		public, self.URL = []net.Listener{l}, running.URL(l.Addr(), c.TLSCert != "")
	}
	if c.Record != "" {
		recorder, err := record.Open(c.Record, filepath.Join(c.Cache.Dir, "record.salt"), log)
		if err != nil {
			return err
		}
		defer recorder.Close()
		opts.Observers = append(opts.Observers, recorder.Observe)
	}
	control, err := listenForControl(c.Cache.Dir, self, log)
	if err != nil {
		return err
	}
	defer control.Close()

	p := proxy.New(opts)
	host := run.NewHost(p, opts.ControlToken, flags.forRuns)
	server := &http.Server{
		Handler: host, ReadHeaderTimeout: 20 * time.Second, IdleTimeout: 2 * time.Minute,
		ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelWarn),
	}
	stopped := make(chan error, 2)
	for _, l := range append(public, control) {
		go func() { stopped <- server.Serve(l) }()
	}
	for _, l := range public {
		log.Info("listening", "address", l.Addr().String(), "cache", c.Cache.Dir, "room", store.DescribeRoom())
	}
	warnIfOpen(public, keys, log)

	reloader := reloader{flags: flags, inEffect: c, proxy: p, store: store, certificate: &certificate, log: log}
	for serving := true; serving && err == nil; {
		select {
		case err = <-stopped:
		case <-ctx.Done():
			serving = false
		case <-host.Done():
			serving = false
		case <-reload:
			if keys, err := reloader.reload(); err != nil {
				log.Error("the config was not reloaded; the old one stays", "cause", err)
			} else {
				log.Info("reloaded backends and keys")
				warnIfOpen(public, keys, log)
			}
		}
	}
	log.Info("stopping once streams and pending saves have finished")
	drain(server, host, p)
	return err
}

func listen(c config.Config, certificate *certificateFiles) (net.Listener, error) {
	var secure *tls.Config
	if c.TLSCert != "" {
		if err := certificate.load(c); err != nil {
			return nil, err
		}
		secure = &tls.Config{GetCertificate: certificate.get, MinVersion: tls.VersionTLS12}
	}
	l, err := net.Listen("tcp", c.Listen)
	if err != nil {
		return nil, fmt.Errorf("%w; set listen in the config, or give --listen", err)
	}
	if secure != nil {
		return tls.NewListener(l, secure), nil
	}
	return l, nil
}

func warnIfOpen(public []net.Listener, keys []proxy.Key, log *slog.Logger) {
	for _, l := range public {
		if address := l.Addr().(*net.TCPAddr); len(keys) == 0 && !address.IP.IsLoopback() {
			log.Warn("listening beyond loopback with no keys: anyone who can reach this address can use the engines; add a [[key]] to the config", "address", address.String())
		}
	}
}

func drain(server *http.Server, host *run.Host, p *proxy.Proxy) {
	streams, cancel := context.WithTimeout(context.Background(), drainTimeout)
	defer cancel()
	if server.Shutdown(streams) != nil {
		server.Close()
	}
	host.Close()
	saves, cancel := context.WithTimeout(context.Background(), drainTimeout)
	defer cancel()
	p.Close(saves)
}
