package launch

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"path/filepath"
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
	slow := time.AfterFunc(2*time.Second, func() {
		say("waiting for the engine; start it if you have not, or see in its own output how far it has loaded")
	})
	defer slow.Stop()
	var servers []server
	for _, address := range urls {
		s := server{backend.NewClient(address, wish.Key)}
		defer s.Close()
		servers = append(servers, s)
	}
	chosen, err := choose(ctx, servers, wish)
	for errors.Is(err, errLoading) && ctx.Err() == nil {
		time.Sleep(200 * time.Millisecond)
		chosen, err = choose(ctx, servers, wish)
	}
	if err == nil {
		wish, err = chosen.complete(ctx, wish)
	}
	if ctx.Err() != nil {
		return wish, errors.New("interrupted before the agent was started")
	}
	return wish, err
}

func (o offer) complete(ctx context.Context, t Target) (_ Target, err error) {
	t.URL, t.Model = o.Base(), o.name()
	if t.Context > 0 {
		return t, nil
	}
	// A warning would not do: the agent's screen covers it at once, and Ollama may cut a long prompt without an error.
	if t.Context, err = o.contextSize(ctx); t.Context > 0 && t.Context <= uselessContext {
		err = fmt.Errorf("%q has a context of %d tokens, which the agent's own prompt would fill; %s, or give --context %[2]d to go on with it",
			t.Model, t.Context, enlargeContext)
	}
	return t, err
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

// resembles allows for what people type. llama-server names a model by its file's whole path.
func (o offer) resembles(name string) bool {
	file := filepath.Base(o.name())
	return slices.ContainsFunc([]string{o.name(), file}, func(full string) bool {
		return strings.EqualFold(full, name) || strings.EqualFold(full, name+".gguf") || strings.EqualFold(full, name+":latest")
	})
}

// choose finds the model that was named, or else the only one. It never guesses among several.
func choose(ctx context.Context, servers []server, wish Target) (offer, error) {
	model := wish.Model
	var offers []offer
	var names []string
	var failure error
	for _, s := range servers {
		list, err := s.Get(ctx, "/v1/models")
		if refusal, ok := errors.AsType[*backend.StatusError](err); ok && refusal.Status == http.StatusNotFound {
			continue // a server without the list takes any name
		} else if err != nil {
			failure = cmp.Or(failure, s.explain(err, wish.Key != ""))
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
		alike := slices.DeleteFunc(slices.Clone(offers), func(o offer) bool { return !o.resembles(model) })
		if len(alike) == 1 && !errors.Is(failure, errLoading) { // the one that is loading may have the very name
			return alike[0], nil
		}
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

func (s server) explain(err error, hasKey bool) error {
	refusal, refused := errors.AsType[*backend.StatusError](err)
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	switch {
	case refused && refusal.Status == http.StatusServiceUnavailable:
		return errLoading
	case refused && refusal.Status == http.StatusUnauthorized && hasKey:
		return fmt.Errorf("%s refused the key; give one of its own in --api-key or %s", s.Name(), keyVariable)
	case refused && refusal.Status == http.StatusUnauthorized:
		return fmt.Errorf("%s needs one of its keys in --api-key or %s", s.Name(), keyVariable)
	case untrusted:
		return fmt.Errorf("%s: %w; give --url with a name that its certificate has", s.Name(), err)
	case !refused:
		return fmt.Errorf("cannot reach %s: %w; check the address, and that the proxy is running", s.Name(), err)
	}
	return fmt.Errorf("%s lists no models: %w; `rekindle stats` shows how its engine is", s.Name(), err)
}

func (s server) isOllama(ctx context.Context) bool {
	loaded, _ := s.Get(ctx, "/api/ps") // other engines lack the route
	return gjson.GetBytes(loaded, "models").IsArray()
}

// contextSize is what one request may fill, which is often less than the model was trained for. It is 0 if the engine
// does not say. Some engines know it only once the model is loaded, which the agent is about to need anyway.
func (o offer) contextSize(ctx context.Context) (int, error) {
	if size := listedContext(o.entry); size > 0 {
		return size, nil
	}
	if o.isOllama(ctx) {
		// With no prompt, this only loads.
		if _, err := o.Post(ctx, "/api/generate", map[string]any{"model": o.name(), "stream": false}); err != nil {
			return 0, fmt.Errorf("%q cannot be loaded: %s; see the engine's log, or give --model another", o.name(), backend.Unredacted(err))
		}
		loaded, _ := o.Get(ctx, "/api/ps")
		for _, model := range gjson.GetBytes(loaded, "models").Array() {
			if model.Get("name").Str == o.name() {
				return int(model.Get("context_length").Int()), nil
			}
		}
		return 0, nil
	}
	// This makes llama.cpp's router load the model, and rekindle start an on-demand engine of any kind.
	props, _ := o.Get(ctx, "/props?model="+url.QueryEscape(o.name()))
	if size := gjson.GetBytes(props, "default_generation_settings.n_ctx").Int(); size > 0 {
		return int(size), nil
	}
	entry, _ := o.Get(ctx, "/v1/models/"+url.PathEscape(o.name()))
	return listedContext(gjson.ParseBytes(entry)), nil
}

func listedContext(entry gjson.Result) int {
	for _, field := range []string{"meta.n_ctx", "max_model_len", "context_length", "max_context_length", "context_window"} {
		if size := entry.Get(field).Int(); size > 0 {
			return int(size)
		}
	}
	return 0
}
