package config

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"
)

func configFrom(t *testing.T, text string) (Config, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "config.toml")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return Load(path, []string{"llamacpp", "vllm"})
}

func TestTheShippedConfigSaysTheDefaults(t *testing.T) {
	shipped, err := Load("../../config.toml", []string{"llamacpp", "vllm"})
	defaults, _ := Load("", []string{"llamacpp", "vllm"})
	if defaults.Backends = shipped.Backends; err != nil || len(shipped.Backends) != 1 || !reflect.DeepEqual(shipped, defaults) {
		t.Errorf("got %+v and %v, want %+v", shipped, err, defaults)
	}
}

func TestAConfigAsPeopleSaveItReadsLikeACleanOne(t *testing.T) {
	const clean = "[cache]\nmax_size = \"1.5GiB\"\nmax_age = \"2d\"\nprewarm = false\n[[backend]]\nurl = \"http://127.0.0.1:1\"\nkind = \"llamacpp\"\n"
	want, err := configFrom(t, clean)
	if c := want.Cache; err != nil || c.MaxSize != 3<<29 || c.MaxAge.Duration != 48*time.Hour || c.Prewarm || !c.Persist {
		t.Fatalf("got %+v and %v", want, err)
	}
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	for name, text := range map[string]string{
		"BOM and CRLF": "\uFEFF" + strings.ReplaceAll(clean, "\n", "\r\n\r\n"),
		"UTF-16":       utf16,
		"other case":   strings.NewReplacer("llamacpp", "LlamaCpp", "1.5GiB", "1.5 gib", "url", "URL").Replace(clean),
		"bytes":        strings.Replace(clean, `"1.5GiB"`, "1610612736", 1),
	} {
		if got, err := configFrom(t, text); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v and %v", name, got, err)
		}
	}
}

func TestAMistakeInTheConfigIsRefusedWithItsLine(t *testing.T) {
	const engine = "[[backend]]\nurl = \"http://127.0.0.1:1\"\n"
	const onDemand = "on_demand = true\ncommand = [\"x\"]\n"
	const inGroup = engine + onDemand + "group = \"gpu\"\n"
	for text, want := range map[string]string{
		"\n[cache]\nmax_sise = \"1GiB\"":                                    "line 3: unknown key cache.max_sise",
		"[cache]\n\nmax_size = \"lots\"":                                    `line 3: cache.max_size: "lots" is no size`,
		"[cache]\nmax_size = \"1,5GB\"":                                     "line 2: cache.max_size",
		"[cache]\nmax_size = 20":                                            "line 2: cache.max_size: must be at least",
		"[cache]\nmax_size = -5":                                            "line 2: cache.max_size",
		"[cache]\nmax_size = true":                                          "line 2: cache.max_size",
		"[cache]\npersist = \"yes\"":                                        "line 2: cache.persist: is a TOML string, and must be true or false",
		"[cache]\nmax_daily_writes = 200":                                   "line 2: cache.max_daily_writes: is 200 bytes",
		"[cache]\nmax_daily_writes = \"-1GiB\"":                             "line 2: cache.max_daily_writes",
		"keep_responses = 100":                                              "line 1: keep_responses: must be at least",
		"[[key]]\nadmin = true\ntoken = \"hunter2\"\nquota = 500":           `line 4: key.quota: is 500 bytes, which holds no prompt's KV; write its unit, such as "500MiB"`,
		"[shared]\nmax_size = 500":                                          "line 2: shared.max_size: is 500 bytes",
		"max_request_memory = 2048":                                         "line 1: max_request_memory: must be at least",
		"cors_origins = [\"chat.example.com\"]":                             "line 1: cors_origins",
		"cors_origins = [\"https://example.com/chat\"]":                     "line 1: cors_origins",
		"keep_alive = 15":                                                   "line 1: keep_alive",
		"listen = \"8080\"":                                                 "line 1: listen",
		"listen = \"a":                                                      "line 1",
		"[backend]\nurl = 1":                                                "line ",
		engine + "[[backend]]\nurl = \"localhost:2\"":                       "line 4: backend.url",
		engine + engine:                                                     "line 4: backend.url: names an engine",
		engine + "\n[[backend]]\nkind = \"vllm\"":                           "line 4: backend.url",
		engine + "kind = \"olama\"":                                         `line 3: backend.kind: "olama" is not one of auto`,
		engine + "command = \"llama-server -m x\"":                          "line 3: backend.command: is a TOML string, and must be a list",
		engine + "on_demand = true\nmodels.a = \"a\"":                       "line 3: backend.on_demand: needs a command",
		engine + onDemand:                                                   "line 3: backend.on_demand: needs models",
		engine + onDemand + "models = { a = \"\" }":                         "line 5: backend.models: has an empty name",
		engine + "group = \"gpu\"":                                          "line 3: backend.group: has no use without on_demand",
		engine + "idle_timeout = \"5m\"":                                    "line 3: backend.idle_timeout: has no use without on_demand",
		engine + onDemand + "idle_timeout = 300":                            `line 5: backend.idle_timeout: "300" is no duration`,
		inGroup + "models.a = \"a\"\n" + engine:                             "line 8: backend.url: is an earlier backend's too",
		inGroup + "models.a = \"a\"\n" + inGroup + "models = { a = \"b\" }": `line 12: backend.models: "a" is also a model`,
		inGroup + "models.a = \"a\"\n" + engine + onDemand + "group = \"GPU\"\nmodels.b = \"b\"": "line 11: backend.group",
		"[[key]]\ntoken = \"hunter2\"":                         "line 1: key.tenant",
		"[[key]]\ntenant = \"a\"\ntokn = \"hunter2\"":          "line 3: unknown key key.tokn",
		"[[backend]]\nurl = \"http://localhost:8080/v1\"":      "line 2: backend.url: is rekindle's own address",
		"tls_cert = \"c.pem\"":                                 "line 1: tls_cert",
		"[stabilise]\ndrop_lines = [\" \"]":                    "line 2: stabilise.drop_lines",
		"routes = [\"/v1/classify\", \"v1/no-leading-slash\"]": "line 1: routes",
	} {
		if _, err := configFrom(t, text); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q gave %v, want %q", text, err, want)
		}
	}
}
