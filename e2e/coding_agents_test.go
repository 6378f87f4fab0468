//go:build e2e

package e2e

import (
	"bytes"
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/backend/process"
	"rekindle/bench/day"
	"rekindle/bench/rig"
	"rekindle/bench/rig/rigtest"
	"rekindle/cache"
)

var (
	wholePrompts = flag.Bool("whole-prompts", false, "leave the coding agents their own instructions and tools, which take minutes to prefill")
	agentModel   = flag.String("agent-model", "", "a GGUF `file` for the coding agents on llama.cpp, in place of the tiny model, which makes a token of nearly every byte")
)

const (
	note         = "note.txt"
	secret       = "heliotrope"
	loopFinished = "Result seen: true. Thought seen: true."
)

// script is the server that scriptWords starts.
type script struct {
	*httptest.Server
	mu       sync.Mutex
	openings []opening
}

// opening is the first chat of a session, and how many of its tokens the engine had cached.
type opening struct {
	chat           []byte
	tokens, cached int
}

// scriptWords stands between rekindle and an engine. The tiny model can neither call a tool nor end a reply, so
// the words are scripted: first a call that reads a file, and then what it held. The engine still takes every
// prompt, and the token counts are its own.
func scriptWords(t *testing.T, engineURL string) *script {
	s := &script{}
	target, err := url.Parse(engineURL)
	must(t, err)
	relay := httputil.NewSingleHostReverseProxy(target)
	relay.ErrorHandler = func(http.ResponseWriter, *http.Request, error) { panic(http.ErrAbortHandler) }
	s.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		chat, from := gjson.ParseBytes(body), w
		scripted := r.RequestURI == "/v1/chat/completions" && chat.Get("stream").Bool()
		engine := httptest.NewRecorder()
		if scripted {
			body, _ = sjson.SetBytes(body, "max_tokens", 1)
			body, _ = sjson.SetBytes(body, "stream", false)
			from = engine
		}
		r.Body, r.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
		relay.ServeHTTP(from, r)
		if !scripted {
			return
		}
		if engine.Code != http.StatusOK {
			http.Error(w, engine.Body.String(), engine.Code)
			return
		}
		call := callDelta(0, "exec_command", fmt.Sprintf(`{"cmd":%q}`, "cat "+note))
		if chat.Get(`tools.#(function.name=="Read")`).Exists() {
			call = callDelta(0, "Read", fmt.Sprintf(`{"file_path":%q}`, note))
		}
		if chat.Get(`tools.#(function.name=="read")`).Exists() {
			call = callDelta(0, "read", fmt.Sprintf(`{"filePath":%q}`, note))
		}
		usage := gjson.Get(engine.Body.String(), "usage")
		reply := scriptedReply{"tool_calls", []fields{{"reasoning": "I should read it."}, call}}
		if result := chat.Get(`messages.#(role=="tool").content`); result.Exists() {
			thought := chat.Get(`messages.#(role=="assistant").reasoning_content`).Str
			reply = scriptedReply{"stop", []fields{{"content": fmt.Sprintf("Result seen: %t. Thought seen: %t.", strings.Contains(result.Str, secret), thought != "")}}}
		} else if !chat.Get("tools").Exists() {
			reply = scriptedReply{"stop", []fields{{"content": "A title"}}}
		} else {
			s.mu.Lock()
			s.openings = append(s.openings, opening{body, int(usage.Get("prompt_tokens").Int()), int(usage.Get("prompt_tokens_details.cached_tokens").Int())})
			s.mu.Unlock()
		}
		reply.stream(w, usage.Raw)
	}))
	t.Cleanup(s.Close)
	return s
}

// agent runs one turn of a coding agent in a project's folder, and returns its output.
type agent func(project, question string, resumed bool) string

// runAgent launches an agent with a home of its own, and no way out but to rekindle.
func runAgent(t *testing.T, r *rig.Rig, home, project, name string, env, args []string) string {
	nowhere := httptest.NewServer(http.NotFoundHandler())
	defer nowhere.Close()
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, rigtest.Binary, append([]string{"launch", name, "--cache-dir", r.StoreDir, "--"}, args...)...)
	cmd.Dir, cmd.WaitDelay = project, 5*time.Second
	path := filepath.Dir(enginetest.Tool(t, "agents/bin/"+name)) + string(filepath.ListSeparator) + os.Getenv("PATH")
	cmd.Env = append(slices.Clone(env), "HOME="+home, "PWD="+project, "PATH="+path, "HTTPS_PROXY="+nowhere.URL, "HTTP_PROXY="+nowhere.URL)
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", name, err, out)
	}
	return string(out)
}

func claudeCode(t *testing.T, r *rig.Rig, home string, flags ...string) agent {
	// The user's own provider must not get the prompts.
	must(t, os.Mkdir(home+"/.claude", 0o700))
	must(t, os.WriteFile(home+"/.claude/settings.json", fmt.Appendf(nil, `{"env":{"ANTHROPIC_BASE_URL":%q}}`, r.URL+"/elsewhere"), 0o600))
	return func(project, question string, resumed bool) string {
		args := []string{"-p", question}
		if resumed {
			args = append(args, "--continue")
		}
		if !*wholePrompts {
			args = append(args, "--tools", "Read", "--system-prompt", tinyTokens(1, 1500))
		}
		return runAgent(t, r, home, project, "claude", day.ClaudeOffline, slices.Concat(flags, args))
	}
}

func codex(t *testing.T, r *rig.Rig, home string, flags ...string) agent {
	config := day.CodexOffline
	own := filepath.Join(home, ".codex")
	must(t, os.Mkdir(own, 0o700))
	if !*wholePrompts {
		must(t, os.WriteFile(own+"/instructions.md", []byte("Be brief."), 0o600))
		config += `model_instructions_file = "instructions.md"
features.multi_agent = false
features.goals = false
skills.include_instructions = false
`
	}
	must(t, os.WriteFile(own+"/config.toml", []byte(config), 0o600))
	return func(project, question string, resumed bool) string {
		args := []string{"exec", "--skip-git-repo-check"}
		if resumed {
			args = append(args, "resume", "--last")
		}
		return runAgent(t, r, home, project, "codex", nil, slices.Concat(flags, args, []string{question}))
	}
}

func opencode(t *testing.T, r *rig.Rig, home string, flags ...string) agent {
	config := fields{"autoupdate": false, "share": "disabled"}
	if !*wholePrompts {
		config["agent"] = fields{"build": fields{"prompt": tinyTokens(1, 500), "permission": fields{"*": "deny", "read": "allow"}}}
	}
	text, err := json.Marshal(config)
	must(t, err)
	env := append([]string{"OPENCODE_CONFIG_CONTENT=" + string(text)}, day.OpencodeOffline...)
	return func(project, question string, _ bool) string {
		return runAgent(t, r, home, project, "opencode", env, slices.Concat(flags, []string{"run", "--title", "A title", question}))
	}
}

// newProject makes a folder with a note, and with instructions of its own for the agents.
func newProject(t *testing.T) string {
	project, err := filepath.EvalSymlinks(t.TempDir())
	must(t, err)
	rules := "Work only in " + project + ".\n"
	for name, text := range map[string]string{note: secret + "\n", "AGENTS.md": rules, "CLAUDE.md": rules} {
		must(t, os.WriteFile(filepath.Join(project, name), []byte(text), 0o600))
	}
	return project
}

// sharedStart has llama.cpp render two chats, and counts the tokens that both begin with.
func sharedStart(t *testing.T, engineURL string, chats ...[]byte) int {
	engine := backend.NewClient(engineURL, "")
	defer engine.Close()
	var tokens [2][]int32
	for i, chat := range chats {
		rendered, err := engine.Post(t.Context(), "/apply-template", chat)
		must(t, err)
		tokenized := postJSON(t, engineURL+"/tokenize", fields{"content": gjson.GetBytes(rendered, "prompt").Str, "add_special": true})
		must(t, json.Unmarshal([]byte(tokenized.Get("tokens").Raw), &tokens[i]))
	}
	return cache.SharedTokens(tokens[0], tokens[1])
}

func TestCodingAgentsFinishALoopOnLlamaCppAndTheirNextProjectReusesAllThatItShares(t *testing.T) {
	agents := map[string]func(*testing.T, *rig.Rig, string, ...string) agent{"Claude Code": claudeCode, "Codex": codex, "opencode": opencode}
	eachTemplate(t, func(t *testing.T, template string) {
		for name, newAgent := range agents {
			// On the project's own templates, one run of each agent is enough: the tool loops have every pair.
			if flag.Lookup("templates").DefValue == *templateFolder && !strings.HasSuffix(template, map[string]string{
				"Claude Code": "system-first.jinja", "Codex": "alternating.jinja", "opencode": "system-first.jinja",
			}[name]) {
				continue
			}
			t.Run(name, func(t *testing.T) {
				// llama.cpp cuts -c down to the model's own context, which Claude Code's whole prompt would not fit.
				config := enginetest.LlamaCpp(t, "dense-a.gguf", "--chat-template-file", template, "-c", "131072", "--override-kv", "llama.context_length=int:131072")
				if *agentModel != "" {
					config.Command[slices.Index(config.Command, "-m")+1] = *agentModel
				}
				words := scriptWords(t, config.URL)
				r, err := rig.New(rig.Options{Binary: rigtest.Binary, Timeout: 5 * time.Minute, Backends: []backend.Config{{URL: words.URL, SlotDir: config.SlotDir}}})
				must(t, err)
				defer r.Close()
				ask := newAgent(t, r, t.TempDir())
				for session, question := range []string{"Read note.txt.", "What does note.txt say?"} {
					engine, err := process.Start(process.Spec{Command: config.Command})
					must(t, err)
					defer engine.Kill()
					must(t, r.Launch(t.Context()))
					if said := ask(newProject(t), question, false); !strings.Contains(said, loopFinished) {
						t.Fatalf("the agent said:\n%s\nthe proxy's log:\n%s", said, r.Log())
					}
					must(t, r.Settle(t.Context()))
					if session == 0 {
						r.Kill()
						engine.Kill()
					}
				}
				words.mu.Lock()
				defer words.mu.Unlock()
				first, second := words.openings[0], words.openings[len(words.openings)-1]
				shared := sharedStart(t, config.URL, first.chat, second.chat)
				t.Logf("after kill -9, the second project reused %d of %d tokens; the two share %d", second.cached, second.tokens, shared)
				const start = "[tools,messages.0]"
				sameStart := gjson.GetBytes(first.chat, start).Raw == gjson.GetBytes(second.chat, start).Raw
				if !sameStart || !bytes.Contains(second.chat, []byte("Work only in")) || second.cached < shared || shared < 500 || bytes.Contains(second.chat, []byte("billing-header")) {
					t.Errorf("the sessions began with\n%s\n%s\nthe proxy's log:\n%s", first.chat, second.chat, r.Log())
				}
			})
		}
	})
}

func TestCodingAgentsCallAToolOnMLXAndTheirNextTurnSurvivesKill9(t *testing.T) {
	template, err := os.ReadFile(enginetest.Model(t, "tools-template.jinja"))
	must(t, err)
	for name, newAgent := range map[string]func(*testing.T, *rig.Rig, string, ...string) agent{"Claude Code": claudeCode, "Codex": codex} {
		t.Run(name, func(t *testing.T) {
			project := newProject(t)
			model := enginetest.Model(t, "dense-a")
			config := enginetest.MLX(t, rigtest.Binary, model, "--chat-template", string(template), "--prefill-step-size", "256")
			r, err := rig.New(rig.Options{Binary: rigtest.Binary, Timeout: 5 * time.Minute, Backends: []backend.Config{
				{URL: scriptWords(t, config.URL).URL, Kind: "mlx", Models: map[string]string{"*": model}},
			}})
			must(t, err)
			defer r.Close()
			launch := func() *process.Process {
				engine, err := process.Start(process.Spec{Command: config.Command, Env: []string{"REKINDLE_STORE=" + r.StoreDir}})
				must(t, err)
				t.Cleanup(engine.Kill)
				must(t, r.Launch(t.Context()))
				return engine
			}
			engine, ask := launch(), newAgent(t, r, t.TempDir())
			if said := ask(project, "Read note.txt.", false); !strings.Contains(said, loopFinished) {
				t.Fatalf("the agent said:\n%s\nthe proxy's log:\n%s", said, r.Log())
			}
			for _, rec := range slices.Backward(settledStats(t, r).Recent) {
				t.Logf("before: %d of %d tokens cached", rec.CachedTokens, rec.PromptTokens)
			}

			engine.Kill()
			r.Kill()
			launch()
			said := ask(project, "Again?", true)
			recent := settledStats(t, r).Recent
			if !strings.Contains(said, loopFinished) || len(recent) == 0 {
				t.Fatalf("after the restart the agent said:\n%s", said)
			}
			rec := recent[0]
			t.Logf("after kill -9: %d of %d tokens cached", rec.CachedTokens, rec.PromptTokens)
			if rec.State != "restart" || rec.Source != "disk" || rec.CachedTokens*100 < rec.PromptTokens*95 {
				t.Errorf("the turn after kill -9 was %+v", rec)
			}
		})
	}
}
