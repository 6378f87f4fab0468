//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench/rig"
	"rekindle/bench/rig/rigtest"
)

// BenchmarkOwnRoutes plays the same tool loops translated and on an engine's own routes, under a template with Qwen3.5's rules.
func BenchmarkOwnRoutes(b *testing.B) {
	template, err := os.ReadFile("testdata/templates/system-first.jinja")
	must(b, err)
	engines := map[string]func(model string) backend.Config{
		"vllm": func(model string) backend.Config {
			return enginetest.VLLM(b, rigtest.Binary, model, "--enable-auto-tool-choice", "--tool-call-parser", "pythonic")
		},
		"vllm-mlx": func(model string) backend.Config { return enginetest.VLLMMLX(b, rigtest.Binary, model) },
	}
	for name, engine := range engines {
		b.Run(name, func(b *testing.B) {
			p := pluginRig{model: filepath.Join(b.TempDir(), "model")}
			p.install(b, "dense-a")
			must(b, os.WriteFile(filepath.Join(p.model, "chat_template.jinja"), template, 0o600))
			p.Rig = start(b, rig.Options{Backends: []backend.Config{engine(p.model)}})
			for i, translate := range []bool{true, false} {
				p.KillProxy()
				p.Backends[0].Translate = &translate
				must(b, p.Launch(b.Context()))
				for _, l := range newToolLoops(p.model, uint64(i)*10000) {
					delete(l.body, "output_config") // the template would refuse this effort on the engine's own route
					fmt.Printf("%s, %s, translate = %t: %s\n", name, l.path, translate, l.reuseInThirdTurn(b, p))
				}
			}
		})
	}
}

func (l *toolLoop) reuseInThirdTurn(b *testing.B, p pluginRig) string {
	client := backend.NewClient(p.URL, "")
	defer client.Close()
	for turn := range 3 {
		if _, err := client.Post(b.Context(), l.path, l.body); err != nil {
			return fmt.Sprintf("turn %d failed: %.200v", turn+1, err)
		}
		must(b, p.Settle(b.Context()))
		l.step(1)
	}
	recent := settledStats(b, p.Rig).Recent
	return fmt.Sprintf("reused %d of the last turn's %d tokens", recent[0].CachedTokens, recent[1].PromptTokens)
}
