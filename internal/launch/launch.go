// Package launch starts a coding agent against a running proxy.
//
// An agent gets its settings through its environment and its arguments alone, so nothing outlives the run. Those that
// say where prompts go override the user's own. Those that only tune the agent yield to the user's.
package launch

import (
	"cmp"
	"fmt"
	"net"
	"net/url"
	"slices"
	"strings"
	"time"

	"rekindle/backend"
)

const (
	// patience is how long an agent waits for a reply, or for its next token. A first prefill can take many minutes.
	patience = 30 * time.Minute
	// leastContext holds an agent's own prompt, which has 8,000 to 20,000 tokens, and some work.
	leastContext = 32 << 10
	// uselessContext is too small for any agent's prompt and a reply.
	uselessContext = 8 << 10
	// keyVariable takes the key to an agent that would otherwise have it on its command line.
	keyVariable = "REKINDLE_API_KEY"
)

var enlargeContext = fmt.Sprintf("start the engine with %d or more (llama-server's -c, OLLAMA_CONTEXT_LENGTH, vLLM's --max-model-len)", leastContext)

// Agent is a coding agent that can be launched.
type Agent struct {
	Name    string // of its program
	Title   string
	Package string // on npm
	prepare func(*Plan, Target) error
}

var agents = []Agent{
	{"claude", "Claude Code", "@anthropic-ai/claude-code", prepareClaude},
	{"codex", "Codex", "@openai/codex", prepareCodex},
	{"opencode", "opencode", "opencode-ai", prepareOpencode},
}

// Names lists the agents.
func Names() (names []string) {
	for _, a := range agents {
		names = append(names, a.Name)
	}
	return names
}

// Find takes a name in any letter case.
func Find(name string) (Agent, bool) {
	for _, a := range agents {
		if strings.EqualFold(a.Name, name) {
			return a, true
		}
	}
	return Agent{}, false
}

// Plan is how an agent is started.
type Plan struct {
	Args, Env []string
	// Notes are for the user to read first.
	Notes []string
}

// Plan adds what the agent needs to the user's environment and arguments.
func (a Agent) Plan(t Target, env, args []string) (*Plan, error) {
	p := &Plan{Env: slices.Clone(env)}
	using := fmt.Sprintf("%s uses %s at %s", a.Title, t.Model, backend.Config{URL: t.URL}.Address())
	switch {
	case t.Context == 0:
		p.note("%s. The engine does not tell its context size; give --context TOKENS so that the agent compacts in time.", using)
	case t.Context < leastContext:
		p.note("%s, with a context of only %d tokens. Its own prompt may not fit: %s.", using, t.Context, enlargeContext)
	default:
		p.note("%s, with a context of %d tokens.", using, t.Context)
	}
	p.bypassWebProxy(t.URL)
	err := a.prepare(p, t)
	p.Args = append(p.Args, args...)
	return p, err
}

func (p *Plan) note(format string, args ...any) {
	p.Notes = append(p.Notes, fmt.Sprintf(format, args...))
}

// bypassWebProxy keeps prompts for this machine from going to the one that HTTP_PROXY names.
func (p *Plan) bypassWebProxy(address string) {
	u, err := url.Parse(address)
	if err != nil || !isLoopback(u.Hostname()) {
		return
	}
	// Programs read one spelling or the other, so both get the user's list.
	listed := cmp.Or(p.get("no_proxy"), p.get("NO_PROXY"))
	for _, name := range []string{"no_proxy", "NO_PROXY"} {
		if list := cmp.Or(p.get(name), listed); list != "*" {
			p.set(name, strings.TrimPrefix(list+","+u.Hostname(), ","))
		}
	}
}

func isLoopback(host string) bool { return host == "localhost" || net.ParseIP(host).IsLoopback() }

func (p *Plan) get(name string) string {
	for _, entry := range p.Env {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			return value
		}
	}
	return ""
}

func (p *Plan) unset(names ...string) {
	p.Env = slices.DeleteFunc(p.Env, func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return slices.Contains(names, name)
	})
}

func (p *Plan) set(name string, value any) {
	p.unset(name)
	p.Env = append(p.Env, fmt.Sprint(name, "=", value))
}

// suggest sets a variable unless the user has.
func (p *Plan) suggest(name string, value any) {
	if p.get(name) == "" {
		p.set(name, value)
	}
}
