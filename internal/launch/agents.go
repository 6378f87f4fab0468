package launch

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/tidwall/gjson"
	"github.com/tidwall/pretty"
	"github.com/tidwall/sjson"

	"rekindle/proxy/wire"
)

// noKey is for agents that do not start without a key.
const noKey = "unused"

// replyLimit is the agents' own 32,000 tokens, or less in a small context: they keep that much of it free for the reply.
func replyLimit(context int) int { return min(context/4, 32000) }

func prepareClaude(p *Plan, t Target) error {
	// Without this, an address or a key in the user's settings.json would win over the environment.
	p.set("CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST", 1)
	p.unset("ANTHROPIC_API_KEY", "ANTHROPIC_CUSTOM_HEADERS", "ANTHROPIC_UNIX_SOCKET", "CLAUDE_CODE_OAUTH_TOKEN")
	for _, provider := range []string{"BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS", "GATEWAY"} {
		p.unset("CLAUDE_CODE_USE_" + provider)
	}
	p.set("ANTHROPIC_BASE_URL", t.URL)
	p.set("ANTHROPIC_AUTH_TOKEN", cmp.Or(t.Key, noKey))
	for _, role := range []string{
		"ANTHROPIC", "ANTHROPIC_SMALL_FAST", "CLAUDE_CODE_SUBAGENT",
		"ANTHROPIC_DEFAULT_HAIKU", "ANTHROPIC_DEFAULT_SONNET", "ANTHROPIC_DEFAULT_OPUS", "ANTHROPIC_DEFAULT_FABLE",
	} {
		p.set(role+"_MODEL", t.Model)
	}
	if t.Context > 0 {
		p.set("CLAUDE_CODE_MAX_CONTEXT_TOKENS", t.Context)
		p.suggest("CLAUDE_CODE_MAX_OUTPUT_TOKENS", replyLimit(t.Context))
	}
	for _, wait := range []string{"API", "CLAUDE_STREAM_FIRST_BYTE", "CLAUDE_STREAM_IDLE", "CLAUDE_BYTE_STREAM_IDLE"} {
		p.suggest(wait+"_TIMEOUT_MS", patience.Milliseconds())
	}
	// No local engine judges tool calls for auto mode, so Claude Code must ask the model itself.
	p.suggest("CLAUDE_CODE_AUTO_MODE_SERVER", 0)

	// The billing line differs between sessions, and is the prompt's very first.
	p.suggest("CLAUDE_CODE_ATTRIBUTION_HEADER", 0)
	// Each tool that the model finds by searching changes the prompt's start. All at once need a larger context.
	if t.Context >= 2*leastContext {
		p.suggest("ENABLE_TOOL_SEARCH", false)
	}
	if !t.KeepPrompt {
		p.Args = append(p.Args, "--exclude-dynamic-system-prompt-sections")
		p.set("ANTHROPIC_CUSTOM_HEADERS", wire.MoveProjectTextHeader+": 1")
	}
	return nil
}

func prepareCodex(p *Plan, t Target) error {
	set := func(key string, value any) {
		text, _ := json.Marshal(value) // JSON's strings and numbers are TOML's too
		p.Args = append(p.Args, "-c", key+"="+string(text))
	}
	const provider = "model_providers.rekindle."
	set("model", t.Model)
	set("review_model", t.Model)
	set("model_provider", "rekindle")
	set(provider+"name", "rekindle")
	set(provider+"base_url", t.URL+"/v1")
	set(provider+"wire_api", "responses")
	set(provider+"stream_idle_timeout_ms", patience.Milliseconds())
	if t.Key != "" {
		p.set(keyVariable, t.Key)
		set(provider+"env_key", keyVariable)
	}
	if t.Context > 0 {
		set("model_context_window", t.Context)
	}
	if !t.KeepPrompt {
		set(provider+"http_headers."+wire.MoveProjectTextHeader, "1")
	}
	return nil
}

func prepareOpencode(p *Plan, t Target) error {
	const variable = "OPENCODE_CONFIG_CONTENT"
	type object = map[string]any
	options := object{"baseURL": t.URL + "/v1", "apiKey": noKey, "headerTimeout": patience.Milliseconds(), "chunkTimeout": patience.Milliseconds()}
	if t.Key != "" {
		p.set(keyVariable, t.Key)
		options["apiKey"] = "{env:" + keyVariable + "}"
	}
	if !t.KeepPrompt {
		options["headers"] = object{wire.MoveProjectTextHeader: "1"}
	}
	model := object{}
	if t.Context > 0 {
		model["limit"] = object{"context": t.Context, "output": replyLimit(t.Context)}
	}
	config := pretty.Spec([]byte(cmp.Or(p.get(variable), "{}"))) // opencode allows comments
	if !gjson.ValidBytes(config) || !gjson.ParseBytes(config).IsObject() {
		return errors.New(variable + " is not a JSON object; correct it, or unset it")
	}
	type setting struct {
		key   string
		value any
	}
	settings := []setting{
		{"model", "rekindle/" + t.Model},
		{"small_model", "rekindle/" + t.Model},
		// The user's config may give an agent another model, or leave this provider out. opencode would then use a hosted one.
		{"enabled_providers", []string{"rekindle"}},
		// Messages, unlike chat, are fitted to the model's template.
		{"provider.rekindle", object{"npm": "@ai-sdk/anthropic", "options": options, "models": object{t.Model: model}}},
	}
	// An agent's model comes before the default, and so does that of a continued session whose agent has none.
	for _, builtIn := range []string{"build", "plan", "general", "explore", "compaction", "summary", "title"} {
		settings = append(settings, setting{"agent." + builtIn + ".model", "rekindle/" + t.Model})
	}
	for _, s := range settings {
		var err error
		if config, err = sjson.SetBytes(config, s.key, s.value); err != nil {
			return fmt.Errorf("%s: %w; correct it, or unset it", variable, err)
		}
	}
	p.set(variable, string(config))
	p.note("opencode's other providers are off for this run, so that no prompt goes elsewhere.")
	return nil
}
