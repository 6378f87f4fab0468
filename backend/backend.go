// Package backend is the seam between the proxy and an inference engine. Each
// subfolder adapts one engine: it moves KV tensors between that engine and the
// store, through the engine's own extension point.
//
// Invariant: a cache failure never fails a request. An adapter reports it to
// the store's counters and lets the request go on as a miss.
package backend

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"time"

	"rekindle/cache"
)

// Adapter is what the proxy needs of one engine. It is safe for concurrent use.
type Adapter interface {
	// Identify says which run of which model answers now. An error means that
	// the engine cannot serve. The first call after a start may be slow; the
	// backend's watcher makes it, and repeats it every second or so.
	Identify(ctx context.Context) (Identity, error)

	// Begin readies the engine for a request, and returns what to send. It never changes req, nor the
	// memory of its Body and Header. It fails only if the engine is down, if ctx ends, or with a Refusal or a SplitList.
	Begin(ctx context.Context, req Request) (Admission, error)

	// Prefill computes and stores a chat up to where the text of its last message begins: that message only
	// stands in for one that is still to come. It works in small batches, and stops after the current one when
	// ctx ends. It does nothing, and loads no model, unless the engine still has the one with this fingerprint.
	Prefill(ctx context.Context, req Request, fingerprint string) (Prefill, error)

	// Recomputers has one for each loaded model that can compute a prompt from its token ids. It must not wait for the engine.
	Recomputers() []Recomputer
	// AwaitSaves returns once the KV of this engine's finished requests is in the store, or never will be.
	// An on-demand engine is stopped only after that.
	AwaitSaves(ctx context.Context) error

	// WhyNotSaving names the cause and, if there is one, the fix. It is "" while
	// KV is saved, or nothing is known yet. It must not wait for the engine.
	WhyNotSaving() string

	// Prewarm loads the likeliest prefixes into a fresh engine. It gives way to requests.
	Prewarm(ctx context.Context) error

	// Forget empties the engine's memory, as an eviction would. The store keeps its copy.
	// A Refusal says that the engine cannot be made to give all of it up, though no request will reuse the rest.
	Forget(ctx context.Context) error

	// Check proves a save and a restore, or names what is missing. It returns what it measured.
	Check(ctx context.Context) ([]string, error)

	// Close stops the adapter's goroutines and waits for them.
	Close()
}

// Admission is a request that an adapter has let through.
type Admission struct {
	ActiveRequest

	Body   []byte      // what is sent
	Header http.Header // what is sent; nil means the request's own

	// Prefilled is how many of the prompt's tokens the adapter had the engine compute just ahead of the
	// request. The engine will count them as cached; the proxy takes them off that count, in the reply too.
	Prefilled int
	// PrefillTook is the engine's time for those tokens. The proxy adds it to the reply's timings.
	PrefillTook time.Duration
	// Restoring is the time that Begin spent on a restore, for the headers that precede a stream.
	Restoring time.Duration
}

// Apply returns req as it is to be sent.
func (a Admission) Apply(req Request) Request {
	req.Body = a.Body
	if a.Header != nil {
		req.Header = a.Header
	}
	return req
}

// Refusal is Begin's error for a request that must not be sent, because it cannot be isolated. The engine
// stays up. The proxy tries another replica, and if there is none gives the client this status and message.
type Refusal struct {
	Status  int
	Message string
}

func (r Refusal) Error() string { return r.Message }

// SplitList is Begin's answer to a list of prompts whose KV it can keep only if each comes as a request of its own.
type SplitList struct {
	AtOnce int // how many the engine can work on
}

func (SplitList) Error() string { return "the prompts of a list are to be sent one by one" }

// FromStoreHeader, with the value 1, sets Request.FromStore. `rekindle replay --url` sends it.
const FromStoreHeader = "Rekindle-From-Store"

// Prefill is the stretch of a prompt that was computed, in tokens from its start.
type Prefill struct{ From, To int }

// ActiveRequest is a request from when an adapter takes it until its reply ends.
type ActiveRequest interface {
	// Identity is the engine run that took the request.
	Identity() Identity

	// Responding is called when the first token arrives.
	Responding()

	// Finish is called exactly once, whatever happened, just before the reply's
	// last bytes go to the client. It must be quick and never waits for a
	// commit: a save that is still to come is registered with Store.ReserveSave
	// before Finish returns.
	Finish(Outcome) Reuse

	// PromptTokens returns as many of the prompt's leading tokens as are known, which may be none. Comparing
	// them shows what the request's text cannot, such as a date that the chat template printed. It is called
	// after Finish, and must be quick unless the prompt missed. The caller does not change the tokens.
	PromptTokens() []int32
}

// NoCounts is the outcome of a request that ended without the engine's counts.
var NoCounts = Outcome{PromptTokens: -1, CachedTokens: -1, CompletionTokens: -1}

// PlainRequest is an ActiveRequest that the store takes no part in.
type PlainRequest struct{ Engine Identity }

// Identity implements ActiveRequest.
func (r PlainRequest) Identity() Identity { return r.Engine }

// Responding implements ActiveRequest.
func (PlainRequest) Responding() {}

// Finish implements ActiveRequest.
func (PlainRequest) Finish(Outcome) Reuse { return Reuse{} }

// PromptTokens implements ActiveRequest.
func (PlainRequest) PromptTokens() []int32 { return nil }

// Identity tells engine runs and models apart. An empty field is unknown.
type Identity struct {
	Run         string // changes when the engine restarts, and only then
	Fingerprint string // changes when stored KV would no longer fit
}

// Request is an inference request on its way to an engine.
type Request struct {
	ID     string // unique, and safe in a header
	Path   string // "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/completion" or "/infill"; any if Opaque
	Model  string // the engine's name for it
	Body   []byte // edit with sjson; never re-marshal
	Header http.Header

	// KV is shared only between requests whose Tenant and Salt are both equal.
	Tenant, Salt string
	NoStore      bool               // keep this prompt off the disk
	Hashes       []cache.PrefixHash // the prompt's prefix hashes
	// Opening marks a prompt that many conversations are going to start with, so that its state is worth keeping.
	Opening bool
	// Prompts counts those of a text completion's list. It is at most 1 for every other request.
	Prompts int
	// FromStore passes over what the engine's memory has of this very prompt, so that a restore can be timed. No other KV leaves that memory.
	FromStore bool
	// Opaque marks a request that takes the engine's memory but is no prompt that rekindle can read, such as
	// embeddings. It has no Hashes, and its Body need not be JSON: it may be a multipart form.
	Opaque bool
	// SaltRefused marks a request that is sent again because the engine's refusal named cache_salt.
	SaltRefused bool
}

// ErrOnlyAsChat is Begin's answer to a Messages or Responses request that this engine may be given only as chat.
var ErrOnlyAsChat = errors.New("the engine's own route does not keep tenants apart")

// EngineSalt is the salt that keeps a tenant's KV, and each of its own salts, apart in an engine's memory.
// No client can choose it. It is empty for a request that has neither.
func EngineSalt(tenant, salt string) string {
	if tenant == "" && salt == "" {
		return ""
	}
	sum := sha256.Sum256(fmt.Appendf(nil, "%d:%s%s", len(tenant), tenant, salt))
	return hex.EncodeToString(sum[:])
}

// Outcome is how a request ended, in the engine's own counts. A count that the
// engine did not give is -1.
type Outcome struct {
	Complete                                     bool // a whole, successful reply
	PromptTokens, CachedTokens, CompletionTokens int
	Prefill                                      time.Duration // by the engine's own clock; 0 if it does not say
	// Recomputed counts the tokens of Admission.Prefilled that the engine did not reuse after all.
	Recomputed int
}

// Reuse is what the store did for a request, and what the adapter saw of its prefill.
type Reuse struct {
	Restored int           // tokens that came from the store, now or by prewarming
	Took     time.Duration // spent on lookup and restore
	// Held counts those of Restored that the engine had in memory too, but could only be given again with the rest.
	Held int

	// These are zero unless the adapter has them from inside the engine.
	FirstToken time.Time
	Prefill    time.Duration // which ended then

	// Cached, if it is not 0, replaces the engine's count, which for a list of prompts may be that of only one.
	Cached int
	// Snapshots means that the model resumes only where a snapshot of its state stands.
	Snapshots bool
}

// Engine describes one kind of engine. The wiring lists them.
type Engine struct {
	Kind string
	// Detect reports whether a running server is of this kind.
	Detect func(ctx context.Context, env Env) bool
	New    func(env Env) Adapter
	// CountsUnasked engines end every stream with token counts, so rekindle need not ask for usage.
	CountsUnasked bool
	Translation   Translation
	// TakesSlot reports whether a POST that is only forwarded uses the engine's KV memory, so that
	// it must go through Begin as an Opaque request. If it is nil, none does.
	TakesSlot func(path string) bool
	// Launch returns what to run for a backend's command. dir is the cache directory, and persist says
	// whether rekindle is saving. If it is nil, the command runs as it is.
	Launch func(c Config, dir string, persist bool) Command
	// LogsRequests engines print a line for every request, so an open port has to do for a health check, and their models are not listed.
	LogsRequests bool
	// Relocate reads a command line for `rekindle run`. It returns nil if that is not this engine's. It may be nil.
	Relocate func(command []string) (*Relocation, error)
}

// Command starts an engine.
type Command struct {
	Args []string // the program and its arguments
	Env  []string // NAME=value, added to rekindle's own environment
}

// Translation says when the proxy turns Messages and Responses into chat for an engine, and what that chat may hold.
// With the zero value, it does so only if the engine lacks the route.
type Translation struct {
	// Always means that the adapter is never given either API, whatever the config says.
	Always bool
	// ByDefault means that the engine's own conversion is worse than the proxy's, or that it has none.
	ByDefault bool
	// KeepsResponses says that the engine's own route can continue an earlier response, so that the proxy must be able to as well.
	KeepsResponses bool
	// ThinkingBudget names the field of a chat request that limits the reasoning's tokens, if there is one.
	ThinkingBudget string
	// NoNamedTool says that the engine's chat ignores a tool_choice that names a tool.
	NoNamedTool bool
}

// Env is what an adapter works with.
type Env struct {
	Config  Config
	Client  *Client
	Store   cache.KV // never nil; with Persist off, use it for no KV
	Persist bool
	Started bool // the backend has a command, so it is rekindle that starts the engine
	Log     *slog.Logger
	// SeveralTenants reports whether the keys now name more than one tenant. It may be nil.
	SeveralTenants func() bool
}

// DefaultMaxRequests is the default of Config.MaxRequests.
const DefaultMaxRequests = 2048

// Config is one [[backend]] table of the config file.
type Config struct {
	URL     string            `toml:"url"`
	Kind    string            `toml:"kind,omitempty"`
	SlotDir string            `toml:"slot_dir,omitempty"`
	Command []string          `toml:"command,omitempty"`
	APIKey  string            `toml:"api_key,omitempty"`
	Models  map[string]string `toml:"models,omitempty"`
	// AskUsage, if false, stops rekindle from asking streams for token counts.
	AskUsage *bool `toml:"ask_usage,omitempty"`
	// SendSalt, if false, stops rekindle from giving a plain server a cache_salt for each tenant.
	SendSalt *bool `toml:"send_salt,omitempty"`
	// TenantsShareCache lets all tenants use a server that cannot be proved to keep their prompts apart.
	TenantsShareCache bool `toml:"tenants_share_cache,omitempty"`
	// Translate, if set, says whether Messages and Responses become chat even where the engine has their routes.
	Translate *bool `toml:"translate,omitempty"`
	// MaxRequests bounds the requests that run or wait on this backend; 0 means DefaultMaxRequests.
	MaxRequests int `toml:"max_requests,omitempty"`

	// OnDemand starts Command only for a request that names one of Models.
	OnDemand bool `toml:"on_demand,omitempty"`
	// IdleTimeout stops an on-demand engine that has had no request for this long; 0 is never.
	IdleTimeout Duration `toml:"idle_timeout,omitempty"`
	// Group names the on-demand backends of which one runs at a time.
	Group string `toml:"group,omitempty"`

	// Guest is the name of an engine that `rekindle run` has brought. It gets only that run's requests.
	Guest string `toml:"-"`

	suffix string // of its Name; see Distinguish
}
