//go:build e2e

package e2e

import (
	"bytes"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench/rig"
)

// callLog stands between the proxy and a real engine, and lists the calls that move slots or tokenize.
type callLog struct {
	config backend.Config
	// apart makes links lead where they would in another container: to a process that is not there.
	apart bool

	mu     sync.Mutex
	calls  []string
	onSave func()
}

func startBehind(t *testing.T, log *callLog) *rig.Rig {
	startBare(t, log.config)
	front := httptest.NewServer(log)
	t.Cleanup(front.Close)
	return start(t, rig.Options{Backends: []backend.Config{{URL: front.URL, SlotDir: log.config.SlotDir}}})
}

func (l *callLog) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	r.Body = io.NopCloser(bytes.NewReader(body))
	action, path := r.URL.Query().Get("action"), filepath.Join(l.config.SlotDir, gjson.GetBytes(body, "filename").Str)
	_, notALink := os.Readlink(path)
	l.mu.Lock()
	switch {
	case r.URL.Path == "/tokenize":
		l.calls = append(l.calls, "tokenize")
	case action != "save" && action != "restore":
	case notALink != nil:
		l.calls = append(l.calls, action+" by file")
	default:
		l.calls = append(l.calls, action+" by link")
		if l.apart && os.Remove(path) == nil {
			_ = os.Symlink("/proc/0/fd/9/slot", path) // the calls that follow show whether it worked
		}
	}
	onSave := l.onSave
	l.mu.Unlock()
	if action == "save" && onSave != nil {
		onSave()
	}
	forwardTo(l.config.URL).ServeHTTP(w, r)
}

// want checks the calls since the last check, once the proxy has settled. Only the first is one that
// the request waits for. The others run side by side after its reply, so give those in the order of their names.
func (l *callLog) want(t *testing.T, r *rig.Rig, want ...string) {
	t.Helper()
	must(t, r.Settle(t.Context()))
	l.mu.Lock()
	defer l.mu.Unlock()
	slices.Sort(l.calls[min(1, len(l.calls)):])
	if want != nil && !slices.Equal(l.calls, want) {
		t.Errorf("the calls were %q, want %q", l.calls, want)
	}
	l.calls = nil
}

func TestSlotsAreHandedOverThroughMemoryWhereTheEngineCanFollowALink(t *testing.T) {
	engines := map[string]func(testing.TB, string, ...string) backend.Config{"current": enginetest.LlamaCpp, "older": enginetest.OlderLlamaCpp}
	for build, engine := range engines {
		for _, way := range []string{"link", "file"} {
			t.Run(build+" build, by "+way, func(t *testing.T) {
				log := &callLog{config: engine(t, "dense-a.gguf", "-np", "1"), apart: way == "file"}
				r := startBehind(t, log)
				log.want(t, r)
				prompt := userSays(tinyText(1, 700))
				cold := chatWith(t, r, prompt)
				log.want(t, r, "tokenize", "save by "+way)
				hit := chatWith(t, r, prompt)

				// Neither a repeat nor a short next turn waits for the tokenizer.
				must(t, r.Forget(t.Context()))
				chatWith(t, r, prompt).is(t, "warm", "disk", cold.PromptTokens-1).says(t, hit)
				log.want(t, r, "restore by "+way)
				must(t, r.Forget(t.Context()))
				chatWith(t, r, prompt.with("assistant", cold.Text).with("user", " ab")).is(t, "warm", "disk", cold.PromptTokens+7)
				log.want(t, r, "restore by "+way, "save by "+way, "tokenize") // the tokens are needed only to save the turn

				wantNoCacheTrouble(t, r)
				if left, _ := os.ReadDir(log.config.SlotDir); len(left) > 0 {
					t.Errorf("left behind: %v", left)
				}
				// On a RAM disk, files are as good as links.
				if doctor := wantOutput(t, "handed over", "doctor", "--config", r.ConfigPath); !strings.Contains(doctor, "is a RAM disk") {
					for _, said := range []string{doctor, r.Log()} {
						if strings.Contains(said, "cannot follow a link") != log.apart {
							t.Errorf("it said:\n%s", said)
						}
					}
				}
			})
		}
	}
}

func TestAProxyKilledDuringASaveLeavesNoKVBehind(t *testing.T) {
	log := &callLog{config: enginetest.LlamaCpp(t, "dense-a.gguf", "-np", "1")}
	r := startBehind(t, log)
	log.mu.Lock()
	log.onSave = sync.OnceFunc(r.Proxy().Kill)
	log.mu.Unlock()
	_, _ = tryChat(t, r, "tiny", userSays(tinyText(1, 300))) // the proxy may have gone before it tells its stats
	until(t, func() bool { return r.Proxy().Err() != nil })

	links, err := filepath.Glob(filepath.Join(log.config.SlotDir, "*"))
	must(t, err)
	for _, link := range links {
		if _, err := os.Stat(link); err == nil {
			t.Errorf("%s still leads to a file", link)
		}
	}
	must(t, r.Launch(t.Context()))
	if left, _ := os.ReadDir(log.config.SlotDir); len(links) == 0 || len(left) > 0 {
		t.Errorf("the kill left %v, and the next start %v", links, left)
	}
}

func TestAPromptThatAnotherTemplateRendersIsSavedAgain(t *testing.T) {
	r := startLlamaCpp(t, "dense-a.gguf", "-np", "1", "--chat-template", "{{ ' aa' }}{% for m in messages %}{{ m.content }}{% endfor %}")
	prompt := userSays(tinyText(1, 300))
	chatWith(t, r, prompt)
	crash(t, r, func() { // as when a template has the date in it
		command := r.Backends[0].Command
		command[len(command)-1] = strings.Replace(command[len(command)-1], "aa", "ab", 1)
	})
	if got := chatWith(t, r, prompt); got.CachedTokens > 2 {
		t.Errorf("the template made no difference: %+v", got)
	}
	hit := chatWith(t, r, prompt)
	crash(t, r)
	chatWith(t, r, prompt).is(t, "restart", "disk", 300).says(t, hit)
}
