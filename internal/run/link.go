package run

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"time"

	"rekindle/backend"
	"rekindle/backend/process"
	"rekindle/internal/running"
)

const (
	// joinPatience is how long requests wait for a host, before they go to the engine without one.
	joinPatience = 10 * time.Second
	hostLog      = "run.log"
	maxHostLog   = 64 << 10
)

// link keeps an engine joined to a host: it finds one or starts one, and does so again if that goes.
type link struct {
	// News has each report. One without a Path means that there is no host, and its NotSaving says why.
	News chan news

	opts   *Options
	engine hello
	save   context.CancelFunc
	bye    context.CancelFunc
	saved  chan struct{}
	closed chan struct{}
}

type news struct {
	report
	host running.Proxy
	// lost means that the host has gone just now, and that another is being looked for.
	lost bool
}

func startLink(opts *Options, engine hello) *link {
	l := &link{News: make(chan news), opts: opts, engine: engine, saved: make(chan struct{}), closed: make(chan struct{})}
	leaving, bye := context.WithCancel(context.Background())
	serving, save := context.WithCancel(leaving)
	l.save, l.bye = save, bye
	go func() {
		defer close(l.closed)
		for pause := time.Second; serving.Err() == nil; {
			conn, host, err := l.connect(serving)
			if err == nil {
				l.talk(serving, leaving, conn, host)
				l.tell(serving, news{lost: true})
			} else {
				l.tell(serving, news{report: report{NotSaving: err.Error()}})
				_ = backend.Sleep(serving, pause) // the loop sees the end
				pause = min(2*pause, time.Minute)
			}
		}
	}()
	return l
}

func (l *link) tell(ctx context.Context, n news) {
	select {
	case l.News <- n:
	case <-ctx.Done():
	}
}

// Save asks for the engine's KV to be saved. One of the channels closes when that is over.
func (l *link) Save() (saved, closed <-chan struct{}) {
	l.save()
	return l.saved, l.closed
}

// Close leaves the host. The channel closes once that has let go, and if this was its last run, has closed the store.
func (l *link) Close() <-chan struct{} {
	l.bye()
	return l.closed
}

func (l *link) talk(serving, leaving context.Context, conn io.ReadWriteCloser, host running.Proxy) {
	defer conn.Close()
	send := func(message any) { _ = json.NewEncoder(conn).Encode(message) } // the reader finds out that the host has gone
	send(l.engine)
	defer context.AfterFunc(serving, func() { send(order{Save: true}) })()
	defer context.AfterFunc(leaving, func() { send(order{Bye: true}) })()
	for in := json.NewDecoder(conn); ; {
		var r report
		switch {
		case in.Decode(&r) != nil:
			return
		case !r.Saved:
			l.tell(serving, news{report: r, host: host})
		case serving.Err() != nil:
			close(l.saved)
		}
	}
}

func findHost(dir string) (running.Proxy, bool) {
	proxies, _ := running.List(dir) // a host that is started there will say what is wrong with the directory
	if at := slices.IndexFunc(proxies, func(p running.Proxy) bool { return p.HasStore }); at >= 0 {
		return proxies[at], true
	}
	return running.Proxy{}, false
}

// connect may race with other runs to start a host. The store's lock lets one win, and the others end by themselves.
func (l *link) connect(ctx context.Context) (io.ReadWriteCloser, running.Proxy, error) {
	ctx, cancel := context.WithTimeout(ctx, joinPatience)
	defer cancel()
	var started *process.Process
	var startedAt time.Time
	cause := fmt.Errorf("the store in %s did not open, or cannot be written; check its disk, or give another --cache-dir", l.opts.CacheDir)
	for pause := 50 * time.Millisecond; ; {
		if host, found := findHost(l.opts.CacheDir); found {
			conn, err := join(ctx, host)
			if err == nil {
				return conn, host, nil
			}
			cause = fmt.Errorf("the proxy that has %s does not take this run (%w); restart it, or give another --cache-dir", l.opts.CacheDir, err)
		} else if started == nil || started.Err() != nil && time.Since(startedAt) > pause {
			if started != nil {
				cause, pause = fmt.Errorf("the store did not open: %w", started.Err()), 2*pause
			}
			var err error
			if started, err = l.startHost(); err != nil {
				return nil, host, fmt.Errorf("%w; give a --cache-dir that can be written", err)
			}
			startedAt = time.Now()
		}
		if backend.Sleep(ctx, 5*time.Millisecond) != nil {
			return nil, running.Proxy{}, cause
		}
	}
}

func (l *link) startHost() (*process.Process, error) {
	if err := os.MkdirAll(l.opts.CacheDir, 0o700); err != nil {
		return nil, err
	}
	log := filepath.Join(l.opts.CacheDir, hostLog)
	if info, err := os.Stat(log); err == nil && info.Size() > maxHostLog {
		_ = os.Truncate(log, 0) // it is tried again at the next start
	}
	return process.Start(process.Spec{Command: l.opts.HostCommand, LogPath: log})
}

func join(ctx context.Context, host running.Proxy) (io.ReadWriteCloser, error) {
	client := backend.NewClient(host.Control, host.Token)
	defer client.Close()
	resp, err := client.Forward(ctx, http.MethodGet, joinPath, http.Header{"Connection": {"Upgrade"}, "Upgrade": {protocol}}, nil)
	if err != nil {
		return nil, err
	}
	conn, upgraded := resp.Body.(io.ReadWriteCloser)
	if !upgraded {
		resp.Body.Close()
		return nil, errors.New(resp.Status)
	}
	return conn, nil
}

// awaitOrphans waits for the engines of killed runs to be saved and gone. The next one needs their memory, and their KV.
func awaitOrphans(ctx context.Context, dir string) {
	if host, found := findHost(dir); found {
		ctx, cancel := context.WithTimeout(ctx, orphanLimit)
		defer cancel()
		client := backend.NewClient(host.Control, host.Token)
		defer client.Close()
		_, _ = client.Get(ctx, quietPath) // a host that has gone has none
	}
}
