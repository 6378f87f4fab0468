package day

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"

	"rekindle/backend"
	"rekindle/bench"
	"rekindle/bench/rig"
)

const (
	// Context is what the agents are told that the model holds, in tokens.
	Context   = 65536
	modelName = "local"
	chatPath  = "/v1/chat/completions"
	turnLimit = 5 * time.Minute
)

// recorder has the agents work behind a rekindle, which starts them as `launch` does and translates their requests to chat.
type recorder struct {
	*script
	proxy          *rig.Rig
	agents, home   string
	nowhere        string // a web proxy that refuses all, so that the agents reach nothing else
	random         *rand.Rand
	conversations  map[string][]object
	document, root string
}

// Record plays the day's users. binary is a rekindle, and agents the folder that has claude, codex and opencode.
func Record(ctx context.Context, binary, agents string, seed uint64) (parts []Part, err error) {
	r := &recorder{script: &script{seed: seed}, agents: agents, random: rand.New(rand.NewPCG(seed, 1<<32)), conversations: map[string][]object{}}
	server, nowhere := httptest.NewServer(r.script), httptest.NewServer(http.NotFoundHandler())
	defer server.Close()
	defer nowhere.Close()
	r.nowhere, r.document = nowhere.URL, r.words(documentLen)
	translated := backend.Config{URL: server.URL, Kind: "openai", Translate: new(true)}
	if r.proxy, err = rig.Start(ctx, rig.Options{Binary: binary, NoPersist: true, Backends: []backend.Config{translated}}); err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, r.proxy.Close()) }()
	if err := r.furnish(); err != nil {
		return nil, err
	}
	for _, planned := range schedule {
		part := Part{After: planned.after}
		for _, e := range planned.errands {
			turn, err := r.turn(ctx, e)
			if err != nil {
				return nil, fmt.Errorf("recording %s after %s: %w", e.who, planned.after, err)
			}
			part.Turns = append(part.Turns, turn)
		}
		parts = append(parts, part)
	}
	return parts, nil
}

func (r *recorder) words(n int) string { return bench.Text(r.random.Uint64(), n)[1:] }

func (r *recorder) project(n int) string { return filepath.Join(r.root, nouns[n]+"s") }

// furnish makes the agents' home and the projects, in the rig's folder.
func (r *recorder) furnish() (err error) {
	if r.root, err = filepath.EvalSymlinks(filepath.Dir(r.proxy.StoreDir)); err != nil {
		return err
	}
	r.home = filepath.Join(r.root, "home")
	for n := range projects {
		err = errors.Join(err, writeProject(r.project(n), r.random))
	}
	return errors.Join(err,
		os.MkdirAll(filepath.Join(r.home, ".codex"), 0o700),
		os.WriteFile(filepath.Join(r.home, ".codex", "config.toml"), []byte(CodexOffline), 0o600))
}

func (r *recorder) turn(ctx context.Context, e errand) (Turn, error) {
	r.mu.Lock()
	r.requests, r.compacts = nil, e.compact
	t := r.newTask(e, r.project(e.project))
	r.mu.Unlock()

	var err error
	isAgent := slices.Contains([]string{claude, codex, opencode}, e.who)
	if isAgent {
		err = r.runAgent(ctx, e, t)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if !isAgent {
		r.converse(e.who)
	}
	unfinished := func(t *task) bool { return t.done <= len(t.files)+min(len(t.subtasks), 1) }
	if err == nil && (len(r.requests) == 0 || isAgent && !e.compact && (unfinished(t) || slices.ContainsFunc(t.subtasks, unfinished))) {
		err = errors.New("the agent did not follow the script; run proxy/wire/setup/test.sh for the versions that do")
	}
	return Turn{e.who, r.requests}, err
}

// converse writes a request of a user who has no agent. The caller holds mu.
func (r *recorder) converse(who string) {
	chat, question, replyTokens := r.conversations[who], r.words(10+r.random.IntN(40)), chatAnswer
	if who == reader { // each question stands alone
		chat, question, replyTokens = nil, r.document+"\n\n"+question, answer
	}
	chat = append(chat, object{"role": "user", "content": question})
	request := object{"messages": chat, "chat_template_kwargs": object{"thoughts": who == chatUser}}
	r.conversations[who] = append(chat, object{"role": "assistant", "content": r.add(request, replyTokens)})
}

func (r *recorder) runAgent(ctx context.Context, e errand, t *task) error {
	args, resume := map[string][]string{claude: {"-p"}, codex: {"exec", "--skip-git-repo-check"}, opencode: {"run"}}[e.who], []string{"--continue"}
	if e.who == codex {
		resume = []string{"resume", "--last"}
	}
	if e.resumed {
		args = append(args, resume...)
	}
	prompt := t.prompt
	if e.compact {
		prompt = "/compact"
	}
	ctx, cancel := context.WithTimeout(ctx, turnLimit)
	defer cancel()
	cmd := exec.CommandContext(ctx, r.proxy.Binary, slices.Concat([]string{"launch", e.who, "--cache-dir", r.proxy.StoreDir, "--"}, args, []string{prompt})...)
	cmd.Dir, cmd.WaitDelay = t.project, 5*time.Second
	cmd.Env = slices.Concat(ClaudeOffline, OpencodeOffline, []string{
		`OPENCODE_CONFIG_CONTENT={"autoupdate":false,"share":"disabled"}`,
		"HOME=" + r.home, "PWD=" + t.project, "PATH=" + r.agents + string(filepath.ListSeparator) + os.Getenv("PATH"),
		"HTTPS_PROXY=" + r.nowhere, "HTTP_PROXY=" + r.nowhere,
	})
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%w\n%s", err, out)
	}
	return nil
}

// These keep the agents from calling home: two environments, and a config.toml.
var (
	ClaudeOffline   = []string{"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1", "DISABLE_TELEMETRY=1", "DISABLE_ERROR_REPORTING=1", "DISABLE_AUTOUPDATER=1"}
	OpencodeOffline = []string{"OPENCODE_DISABLE_MODELS_FETCH=1", "OPENCODE_DISABLE_DEFAULT_PLUGINS=1"}
	CodexOffline    = `check_for_update_on_startup = false
sandbox_mode = "danger-full-access" # its sandbox does not start in every container, and the only commands are our own
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features.plugins = false
features.apps = false
`
)
