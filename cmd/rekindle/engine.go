package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"rekindle/backend/plugin"
	"rekindle/internal/config"
)

func newEngineCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "engine vllm|mlx|vllm-mlx [flags] -- ARGS",
		Short: "Run vLLM, mlx-lm or vllm-mlx with rekindle's plugin",
		Args:  cobra.ArbitraryArgs,
		RunE: func(*cobra.Command, []string) error {
			return errors.New("name an engine, as in `rekindle engine vllm -- MODEL`, `rekindle engine mlx -- --model MODEL` or `rekindle engine vllm-mlx -- MODEL`")
		},
	}
	cmd.AddCommand(launchCommands()...)
	return cmd
}

func newLaunchCommand(name, server string, launcher plugin.Launcher) *cobra.Command {
	var configPath, python string
	cmd := &cobra.Command{
		Use:   name + " [flags] -- ARGS",
		Short: fmt.Sprintf("Become `%s ARGS`, with its KV kept by the proxy", server),
		Args:  cobra.ArbitraryArgs,
		RunE: func(cmd *cobra.Command, args []string) error {
			store, err := pluginStore(configPath)
			if err != nil {
				return err
			}
			env := map[string]string{"REKINDLE_STORE": store}
			if flag := cmd.Flags().Lookup("disk-kv"); flag != nil && flag.Changed {
				env["REKINDLE_DISK_KV"] = flag.Value.String()
			}
			return launcher.Exec(python, args, env)
		},
	}
	cmd.SetFlagErrorFunc(func(_ *cobra.Command, err error) error {
		return fmt.Errorf("%w; put the arguments of `%s` after --", err, server)
	})
	cmd.Flags().StringVar(&configPath, "config", "", "the proxy's config `FILE`, for its cache directory (default: $REKINDLE_STORE, ./config.toml, or the default directory)")
	cmd.Flags().StringVar(&python, "python", "", fmt.Sprintf("the Python `EXE` that has the engine (default: that of %s in rekindle's own Python environment, or else on PATH)", launcher.Script))
	return cmd
}

// pluginStore says where the plugin finds the proxy. A proxy that started this
// process has the last word, because replay's uses a temporary store.
func pluginStore(configPath string) (string, error) {
	store := os.Getenv("REKINDLE_STORE")
	if store != "" && (configPath == "" || os.Getenv("REKINDLE_BACKEND") != "") {
		return store, nil
	}
	c, err := loadConfig(config.OrHere(configPath))
	if err != nil {
		return "", err
	}
	return c.Cache.Dir, nil
}
