//go:build e2e

package e2e

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/backend/process"
	"rekindle/bench/rig"
)

// asUsersWriteIt has no kind and no slot folder, and may run under other programs.
func asUsersWriteIt(config backend.Config, wrapper ...string) backend.Config {
	at := slices.Index(config.Command, "--slot-save-path")
	return backend.Config{URL: config.URL, Command: append(wrapper, slices.Delete(config.Command, at, at+2)...)}
}

var shellScript = []string{"sh", "-c", `exec "$0" "$@"`}

// ramCacheIsOff reads what the engine's process was given.
func ramCacheIsOff(t *testing.T, r *rig.Rig) bool {
	engine, found := process.Listener(t.Context(), r.Backends[0].URL)
	if !found {
		t.Fatal("no engine listens")
	}
	size, _ := engine.Option("LLAMA_ARG_CACHE_RAM", "--cache-ram")
	return size == "0"
}

func TestACommandWithNoFlagsForRekindleSavesAndIsAdopted(t *testing.T) {
	models := t.TempDir()
	copyModel(t, "dense-a.gguf", filepath.Join(models, "tiny.gguf"))
	router := enginetest.LlamaCpp(t, "dense-a.gguf")
	at := slices.Index(router.Command, "-m")
	router.Command[at], router.Command[at+1] = "--models-dir", models
	for name, config := range map[string]backend.Config{
		"by itself":              asUsersWriteIt(enginetest.LlamaCpp(t, "dense-a.gguf")),
		"older build under nice": asUsersWriteIt(enginetest.OlderLlamaCpp(t, "dense-a.gguf"), "nice"),
		"router in a script":     asUsersWriteIt(router, shellScript...),
	} {
		t.Run(name, func(t *testing.T) {
			r := start(t, rig.Options{Backends: []backend.Config{config}, Env: []string{"LLAMA_CACHE=" + t.TempDir()}})
			prompt := userSays(tinyText(1, 300))
			chatWith(t, r, prompt)
			crash(t, r)
			chatWith(t, r, prompt).is(t, "restart", "disk", 300)
			engine := r.Engines()[0]
			r.KillProxy()
			must(t, r.Launch(t.Context()))
			if chatWith(t, r, userSays(" hi")); !engine.Running() || !ramCacheIsOff(t, r) {
				t.Error("the engine was not adopted, or has its RAM cache")
			}
		})
	}
}

// Build 9222 reads LLAMA_ARG_CACHE_RAM, but not LLAMA_ARG_SLOT_SAVE_PATH.
func TestAnEngineThatCannotSaveKeepsItsRAMCache(t *testing.T) {
	r := start(t, rig.Options{Backends: []backend.Config{asUsersWriteIt(enginetest.OlderLlamaCpp(t, "dense-a.gguf", "-np", "1"), shellScript...)}})
	first := userSays(tinyText(1, 300))
	chatWith(t, r, first)
	chatWith(t, r, userSays(tinyText(2, 300)))
	chatWith(t, r, first).is(t, "prefix", "memory", 300)
}

func TestASettingInConfigINICountsLikeItsFlagOnABuildThatReadsIt(t *testing.T) {
	for name, c := range map[string]struct {
		engine func(testing.TB, string, ...string) backend.Config
		reads  bool
	}{"current": {enginetest.LlamaCpp, true}, "older": {enginetest.OlderLlamaCpp, false}} {
		t.Run(name, func(t *testing.T) {
			home := t.TempDir()
			ini := filepath.Join(home, "llama.cpp", "config.ini")
			must(t, os.Mkdir(filepath.Dir(ini), 0o700))
			must(t, os.WriteFile(ini, []byte("[*]\nyarn-orig-ctx = 4096\n"), 0o600))
			r := start(t, rig.Options{Backends: []backend.Config{c.engine(t, "dense-a.gguf")}, Env: []string{"XDG_CONFIG_HOME=" + home}})
			prompt := userSays(tinyText(1, 300))
			chatWith(t, r, prompt)
			crash(t, r, func() {
				must(t, os.Remove(ini))
				if c.reads {
					r.Backends[0].Command = append(r.Backends[0].Command, "--yarn-orig-ctx", "4096")
				}
			})
			chatWith(t, r, prompt).is(t, "restart", "disk", 300)
		})
	}
}

func TestInfillAndCompletionAreTimedAndClassified(t *testing.T) {
	r := startLlamaCpp(t, "dense-a.gguf", infillFlags...)
	for api, request := range map[string]func(typed string) object{
		"/completions": func(typed string) object { return object{"prompt": tinyText(1, 500) + typed} },
		"/infill": func(typed string) object {
			return object{"input_extra": []object{{"text": tinyText(2, 500)}}, "input_prefix": " aa", "input_suffix": " bb", "prompt": typed}
		},
	} {
		post(t, r.URL, api, request(" cc"))
		keystroke := request(" cc dd")
		keystroke["response_fields"] = []string{"content", "timings/prompt_n"}
		reply := post(t, r.URL, api, keystroke)
		record := statsAs(t, r, "").Get("recent.0")
		computed := record.Get("prompt_tokens").Int() - record.Get("cached_tokens").Int()
		if len(reply.Map()) != 2 || record.Get("state").Str != "prefix" || record.Get("cached_tokens").Int() < 500 || computed != reply.Get("timings/prompt_n").Int() {
			t.Errorf("%s: the reply is %s, and its record %s", api, reply, record)
		}
	}
}
