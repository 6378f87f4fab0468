package launch

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/backend"
)

// Target is what an agent is pointed at.
type Target struct {
	URL, Key, Model string
	Context         int // in tokens; 0 if it is not known
	// KeepPrompt leaves the agent's system prompt as it is, with the project's text in it.
	KeepPrompt bool
}

// Resolve fills in what wish leaves open, from the proxies at urls. It waits for an engine that is loading, and says so.
func Resolve(ctx context.Context, urls []string, wish Target, say func(string)) (Target, error) {
	slow := time.AfterFunc(2*time.Second, func() { say("waiting for the engine to load; its own output shows how far it is") })
	defer slow.Stop()
	var servers []server
	for _, address := range urls {
		s := server{backend.NewClient(address, wish.Key)}
		defer s.Close()
		servers = append(servers, s)
	}
	chosen, err := choose(ctx, servers, wish.Model)
	for errors.Is(err, errLoading) && ctx.Err() == nil {
		time.Sleep(200 * time.Millisecond)
		chosen, err = choose(ctx, servers, wish.Model)
	}
	if err != nil {
		return wish, cmp.Or(ctx.Err(), err)
	}
	wish.URL, wish.Model = chosen.Base(), chosen.name()
	if wish.Context == 0 {
		wish.Context = chosen.contextSize(ctx)
	}
	return wish, ctx.Err()
}

var errLoading = errors.New("the engine is loading")

type server struct{ *backend.Client }

// offer is one entry of a server's /v1/models.
type offer struct {
	server
	entry gjson.Result
}

func (o offer) name() string { return o.entry.Get("id").Str }

func (o offer) isCalled(name string) bool {
	return o.name() == name || o.name() == name+":latest" || // Ollama's default tag
		slices.ContainsFunc(o.entry.Get("aliases").Array(), func(alias gjson.Result) bool { return alias.Str == name })
}

// choose finds the model that was named, or else the only one. It never guesses among several.
func choose(ctx context.Context, servers []server, model string) (offer, error) {
	var offers []offer
	var names []string
	var failure error
	for _, s := range servers {
		list, err := s.Get(ctx, "/v1/models")
		if refusal, ok := errors.AsType[*backend.StatusError](err); ok && refusal.Status == http.StatusNotFound {
			continue // a server without the list takes any name
		} else if err != nil {
			failure = cmp.Or(failure, s.explain(err))
		}
		for _, entry := range gjson.GetBytes(list, "data").Array() {
			o := offer{s, entry}
			if model != "" && o.isCalled(model) {
				return o, nil
			}
			if o.name() != "" && !slices.Contains(names, o.name()) {
				offers, names = append(offers, o), append(names, o.name())
			}
		}
	}
	if model != "" {
		for _, s := range servers { // a backend may take any name
			if entry, err := s.Get(ctx, "/v1/models/"+url.PathEscape(model)); err == nil && gjson.GetBytes(entry, "id").Str == model {
				return offer{s, gjson.ParseBytes(entry)}, nil
			}
		}
	}
	switch {
	case failure != nil:
		return offer{}, failure
	case len(offers) == 0 && model != "" && len(servers) == 1 && !servers[0].isOllama(ctx):
		return offer{servers[0], gjson.Parse(`{"id":` + string(gjson.AppendJSONString(nil, model)) + `}`)}, nil
	case len(offers) == 0:
		return offer{}, errors.New("the engine lists no model; get one first, as with `ollama pull MODEL`, or name one with --model")
	case model != "":
		return offer{}, fmt.Errorf("the model %q is not served; give --model one of: %s", model, listOf(names))
	case len(offers) > 1:
		return offer{}, fmt.Errorf("several models are served; give --model one of: %s", listOf(names))
	}
	return offers[0], nil
}

func listOf(names []string) string { return strings.Trim(fmt.Sprintf("%q", names), "[]") }

func (s server) explain(err error) error {
	refusal, refused := errors.AsType[*backend.StatusError](err)
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	switch {
	case refused && refusal.Status == http.StatusServiceUnavailable:
		return errLoading
	case refused && refusal.Status == http.StatusUnauthorized:
		return fmt.Errorf("%s needs one of its keys in --api-key or %s", s.Name(), keyVariable)
	case untrusted:
		return fmt.Errorf("%s: %w; give --url with a name that its certificate has", s.Name(), err)
	}
	return fmt.Errorf("%s lists no models: %w; `rekindle stats` shows how its engine is", s.Name(), err)
}

func (s server) isOllama(ctx context.Context) bool {
	loaded, _ := s.Get(ctx, "/api/ps") // other engines lack the route
	return gjson.GetBytes(loaded, "models").IsArray()
}

// contextSize is what one request may fill, which is often less than the model was trained for. It is 0 if the engine
// does not say. Some engines know it only once the model is loaded, which the agent is about to need anyway.
func (o offer) contextSize(ctx context.Context) int {
	if size := listedContext(o.entry); size > 0 {
		return size
	}
	if o.isOllama(ctx) {
		_, _ = o.Post(ctx, "/api/generate", map[string]any{"model": o.name(), "stream": false}) // with no prompt, this only loads
		loaded, _ := o.Get(ctx, "/api/ps")
		for _, model := range gjson.GetBytes(loaded, "models").Array() {
			if model.Get("name").Str == o.name() {
				return int(model.Get("context_length").Int())
			}
		}
		return 0
	}
	// This makes llama.cpp's router load the model, and rekindle start an on-demand engine of any kind.
	props, _ := o.Get(ctx, "/props?model="+url.QueryEscape(o.name()))
	if size := gjson.GetBytes(props, "default_generation_settings.n_ctx").Int(); size > 0 {
		return int(size)
	}
	entry, _ := o.Get(ctx, "/v1/models/"+url.PathEscape(o.name()))
	return listedContext(gjson.ParseBytes(entry))
}

func listedContext(entry gjson.Result) int {
	for _, field := range []string{"meta.n_ctx", "max_model_len", "context_length", "max_context_length", "context_window"} {
		if size := entry.Get(field).Int(); size > 0 {
			return int(size)
		}
	}
	return 0
}
