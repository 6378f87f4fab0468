package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"rekindle/backend/process"
	"rekindle/internal/run"
)

const runnable = "llama-server, ollama serve, vllm serve, mlx_lm.server or vllm-mlx serve"

func newRunCommand() *cobra.Command {
	var configPath, cacheDir, name, runnerOf string
	cmd := &cobra.Command{
		Use:   "run [flags] -- COMMAND...",
		Short: "Run your engine's own command, with its KV kept on disk",
		Long:  "Run " + runnable + " with its KV kept on disk. rekindle listens where the engine would have, so clients change nothing.",
		RunE: func(cmd *cobra.Command, command []string) error {
			if len(command) == 0 {
				return errors.New("no command; give the engine's after --, as in `rekindle run -- llama-server -m MODEL`")
			}
			opts, err := runOptions(configPath, cacheDir)
			if err != nil {
				return err
			}
			opts.Command, opts.Name, opts.RunnerOf, opts.Messages = command, name, runnerOf, cmd.ErrOrStderr()
			ended, err := run.Run(cmd.Context(), opts)
			if errors.Is(err, run.ErrUnknownCommand) {
				return fmt.Errorf("%w; give %s, or put `rekindle serve --backend URL` in front of it", err, runnable)
			} else if err == nil {
				process.ExitLike(ended)
			}
			return err
		},
	}
	cmd.Flags().SetInterspersed(false) // so that the command's own flags are its own, even without --
	addConfigFlag(cmd, &configPath)
	cmd.Flags().StringVar(&cacheDir, "cache-dir", "", "the cache `DIR`, in place of the config's")
	cmd.Flags().StringVar(&name, "name", "", "the engine's `NAME` in the figures (default: its address)")
	cmd.Flags().StringVar(&runnerOf, "runner-of", "", "")
	cmd.Flags().Lookup("runner-of").Hidden = true
	return cmd
}

// runOptions reads no config unless one is named: an engine's folder may well have a config.toml of its own.
func runOptions(configPath, cacheDir string) (opts run.Options, err error) {
	c, err := loadConfig(configPath)
	if err != nil && (configPath != "" || cacheDir == "") {
		return opts, err
	}
	if len(c.Keys) > 0 || c.TLSCert != "" {
		return opts, fmt.Errorf("%s has a [[key]] or tls_cert, which `run` would not enforce; give the engine its own key and certificate, or use `rekindle serve`", configPath)
	}
	c.Cache.Dir = cmp.Or(cacheDir, c.Cache.Dir)
	if err := c.ResolvePaths(); err != nil {
		return opts, err
	}
	self, err := os.Executable()
	if err == nil {
		self, err = filepath.EvalSymlinks(self)
	}
	host := []string{self, "serve", "--for-runs", "--config=" + configPath, "--cache-dir=" + c.Cache.Dir}
	again := []string{self, "run", "--config=" + configPath, "--cache-dir=" + c.Cache.Dir}
	return run.Options{Engines: engines(c), CacheDir: c.Cache.Dir, Persist: c.Cache.Persist, HostCommand: host, RunCommand: again}, err
}
