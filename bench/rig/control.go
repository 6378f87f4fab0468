package rig

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"rekindle/backend"
)

// Stats is the part of /stats that measurements use.
type Stats struct {
	Cache struct {
		Bytes          int64 `json:"bytes"`
		MaxBytes       int64 `json:"max_bytes"`
		DailyWrites    int64 `json:"daily_writes"`
		MaxDailyWrites int64 `json:"max_daily_writes"`
		BytesWritten   int64 `json:"bytes_written"`
		HandoverBytes  int64 `json:"handover_bytes"`
		PendingSaves   int   `json:"pending_saves"`
		SavesDropped   int   `json:"saves_dropped"`
		Errors         int   `json:"errors"`
	} `json:"cache"`
	Recent []Request `json:"recent"` // newest first
	Raw    []byte    `json:"-"`      // all of it
}

// Request is the proxy's record of one response.
type Request struct {
	ID           string  `json:"id"`
	State        string  `json:"state"`
	Source       string  `json:"source"`
	Backend      string  `json:"backend"`
	PromptTokens int     `json:"prompt_tokens"`
	CachedTokens int     `json:"cached_tokens"`
	TTFT         float64 `json:"ttft_ms"`
	Restore      float64 `json:"restore_ms"`
}

// Find looks a response up by its X-Request-Id.
func (s Stats) Find(id string) (Request, bool) {
	for _, request := range s.Recent {
		if request.ID == id {
			return request, true
		}
	}
	return Request{}, false
}

// ReadStats reads the /stats of any proxy.
func ReadStats(ctx context.Context, proxy *backend.Client) (Stats, error) {
	raw, err := proxy.Get(ctx, "/stats")
	if err != nil {
		return Stats{}, err
	}
	stats := Stats{Raw: raw}
	if err := json.Unmarshal(raw, &stats); err != nil {
		return Stats{}, fmt.Errorf("/stats: %w", err)
	}
	return stats, nil
}

// Stats reads /stats.
func (r *Rig) Stats(ctx context.Context) (Stats, error) { return ReadStats(ctx, r.api) }

// Forget leaves nothing in the engines' memory that a request would reuse. The store keeps its copy.
func (r *Rig) Forget(ctx context.Context) error {
	_, err := r.api.Post(ctx, "/admin/forget", []byte("{}"))
	if refusal, ok := errors.AsType[*backend.StatusError](err); ok && refusal.Status == http.StatusConflict {
		return nil // what an engine cannot give up is out of every request's reach
	}
	return err
}

// Settle waits until no save is pending, after which kill -9 loses nothing.
func (r *Rig) Settle(ctx context.Context) error {
	return r.await(ctx, "saves are still pending", func(ctx context.Context) (bool, error) {
		stats, err := r.Stats(ctx)
		return stats.Cache.PendingSaves == 0, err
	})
}

// WaitReady waits for /readyz. It gives up on an engine that keeps exiting.
func (r *Rig) WaitReady(ctx context.Context) error {
	logged := len(r.Log())
	return r.await(ctx, "the engine is not ready", func(ctx context.Context) (bool, error) {
		r.track()
		if _, err := r.api.Get(ctx, "/readyz"); err == nil {
			r.track()
			return true, nil
		}
		return false, startFailure(r.Log()[logged:])
	})
}

// startFailure finds in the proxy's log an engine that has failed twice: once can be a test's doing.
func startFailure(log string) error {
	var failures []string
	for line := range strings.Lines(log) {
		if _, why, ok := strings.Cut(line, "the process ended"); ok {
			failures = append(failures, why)
		}
	}
	if len(failures) < 2 {
		return nil
	}
	return fmt.Errorf("the engine does not start %s", strings.Trim(failures[len(failures)-1], " \"\n"))
}

func (r *Rig) await(ctx context.Context, complaint string, done func(context.Context) (bool, error)) error {
	ctx, cancel := context.WithTimeoutCause(ctx, r.Timeout, fmt.Errorf("%s after %s", complaint, r.Timeout))
	defer cancel()
	for pause := time.Millisecond; ; pause = min(2*pause, maxPause) {
		if ok, err := done(ctx); ctx.Err() == nil && (ok || err != nil) {
			return err
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-r.proxy.Done():
			return fmt.Errorf("rekindle serve: %w", r.proxy.Err())
		case <-time.After(pause):
		}
	}
}
