package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/bench/rig"
)

const (
	// savePatience covers the longest that a slot rests before it is saved. On a busy proxy some save is always pending.
	savePatience = 40 * time.Second
	// purgePatience is how long an interrupted replay goes on to remove its KV.
	purgePatience = 2 * time.Minute
)

// live is a running proxy, which others may be using. The replay restarts nothing and empties nothing there. It keeps one prompt at
// a time in the store, and only if that evicts no other KV and can be removed again.
type live struct {
	client *Client
	noWarm string // why nothing may be stored, if so

	prompt     uint64   // the seed of the one being measured
	notStored  string   // why it is not, if so
	saved      bool     // its first save has been waited for
	requests   []string // the ids of those whose KV is still to be removed
	written    int64    // the store's count of bytes, before them
	tokens     int      // that they have stored
	tokenBytes float64  // as last seen
}

// ReplayOn measures cold, prefix and warm on a running proxy. It returns what it has measured even with an error.
func ReplayOn(ctx context.Context, proxyURL, apiKey string, plan Plan, progressTo io.Writer) (_ Replayed, err error) {
	if err := plan.Check(); err != nil {
		return Replayed{}, err
	}
	if slices.Contains(plan.States, Restart) {
		return Replayed{}, errors.New("--states has restart, but a running proxy is never restarted; give --config for that row")
	}
	plan.Persist = []bool{true}
	l := &live{client: NewClient(proxyURL, apiKey)}
	defer l.client.Close()
	defer func() {
		cleaning, cancel := context.WithTimeout(context.WithoutCancel(ctx), purgePatience)
		defer cancel()
		err = errors.Join(err, l.purge(cleaning))
	}()
	l.client.sent = func(id string) { l.requests = append(l.requests, id) }
	r := newReplay(plan, l, l.client)
	r.firstSeed = uint64(rand.Uint32()) // an earlier replay's prompts may still be in the engine's memory
	return r.measureAll(ctx, progressTo)
}

// launch checks that this is a proxy that can be measured, and whether the replay may store anything.
func (l *live) launch(ctx context.Context, _ bool, model *string) error {
	stats, err := l.client.Stats(ctx)
	refusal, answered := errors.AsType[*backend.StatusError](err)
	switch name := l.client.server.Name(); {
	case answered && (refusal.Status == http.StatusUnauthorized || refusal.Status == http.StatusForbidden):
		return fmt.Errorf("%w; give the key with --api-key or $REKINDLE_API_KEY", err)
	case answered || err == nil && !gjson.GetBytes(stats.Raw, "states").Exists():
		return fmt.Errorf("%s is no rekindle proxy, since it has no /stats; start it with `rekindle run -- COMMAND`, or give --trace to play traffic to any server", name)
	case err != nil:
		return fmt.Errorf("no proxy answers at %s: %w", name, err)
	}
	if *model == "" {
		*model = ChooseModel(ctx, l.client, backend.Config{})
	}
	l.client.offDisk = true
	if reply, err := l.client.Chat(ctx, Question(*model, "Hi", 1)); err != nil && !errors.Is(err, ErrNoToken) {
		return fmt.Errorf("a short request for model %q failed: %w; name another with --model", *model, err)
	} else if _, ok := l.find(ctx, reply.ID); !ok {
		return errors.New("the engine there answers its clients itself, so a request cannot be told from other users' in /stats; time it with --trace")
	}
	// No request has this id, so a proxy that would let the replay purge answers 404.
	_, err = l.client.server.Post(ctx, purgePath("none"), []byte("{}"))
	if !isUnknown(err) {
		l.noWarm = "warm needs an admin key, or a proxy on this machine that has no keys, so that the replay can remove its KV afterwards"
	}
	l.client.offDisk, l.written = l.whyNotStore(stats, 0) != "", stats.Cache.BytesWritten
	l.tokens = 3 * paragraphWords // those of the prompts that measure the tokenizer
	return nil
}

func (l *live) find(ctx context.Context, id string) (rig.Request, bool) {
	stats, _ := l.client.Stats(ctx) // after an error it has no request
	return stats.Find(id)
}

// whyNotStore is "" if a prompt of so many tokens can be stored at nobody's cost. The margins allow for a wrong estimate.
func (l *live) whyNotStore(stats rig.Stats, tokens int) string {
	c, need := stats.Cache, int64(1.5*l.tokenBytes*float64(tokens))
	switch {
	case l.noWarm != "":
		return l.noWarm
	case c.Bytes+need > c.MaxBytes*8/10:
		return "warm was left out, since the store is too full to take the prompt without evicting other KV"
	case c.MaxDailyWrites > 0 && c.DailyWrites+need > c.MaxDailyWrites/2:
		return "warm was left out, to spare what is left of cache.max_daily_writes"
	}
	return ""
}

// prepare removes the prompt before, and decides whether this one is stored.
func (l *live) prepare(ctx context.Context, s step) (noWarm string, err error) {
	if s.prompt != l.prompt {
		stats, err := l.client.Stats(ctx)
		if err != nil {
			return "", err
		}
		if written := stats.Cache.BytesWritten - l.written; written > 0 && len(l.requests) > 0 {
			l.tokenBytes = float64(written) / float64(l.tokens)
		}
		if err := l.purge(ctx); err != nil {
			return "", err
		}
		if stats, err = l.client.Stats(ctx); err != nil {
			return "", err
		}
		l.prompt, l.written, l.tokens, l.saved = s.prompt, stats.Cache.BytesWritten, s.context, false
		l.notStored = l.whyNotStore(stats, s.context)
		l.client.offDisk = l.notStored != ""
	}
	if l.client.fromStore = s.state == Warm; s.state == Warm {
		return l.notStored, nil
	}
	return "", nil
}

// settle waits for the first save of a prompt. Its repeats add little, and hardly need to be waited for.
func (l *live) settle(ctx context.Context) error {
	patience := time.Second
	if !l.saved && !l.client.offDisk {
		patience, l.saved = savePatience, true
	}
	for deadline := time.Now().Add(patience); ; {
		stats, err := l.client.Stats(ctx)
		if err != nil || stats.Cache.PendingSaves == 0 || time.Now().After(deadline) {
			return err
		}
		if err := backend.Sleep(ctx, 20*time.Millisecond); err != nil {
			return err
		}
	}
}

func purgePath(id string) string {
	return "/rekindle/admin/cache/purge?conversation=" + url.QueryEscape(id)
}

func isUnknown(err error) bool {
	refusal, ok := errors.AsType[*backend.StatusError](err)
	return ok && refusal.Status == http.StatusNotFound && strings.Contains(refusal.Message, "knows no request")
}

// purge removes the KV of the requests so far. Repeats of one prompt go together, and are then unknown.
func (l *live) purge(ctx context.Context) error {
	for ; len(l.requests) > 0; l.requests = l.requests[1:] {
		id := l.requests[0]
		if _, err := l.client.server.Post(ctx, purgePath(id), []byte("{}")); err != nil && !isUnknown(err) {
			return fmt.Errorf("the replay's KV could not be removed: %w; run `rekindle cache purge --conversation %s`", err, id)
		}
	}
	return nil
}
