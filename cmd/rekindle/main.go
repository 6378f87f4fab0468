// Command rekindle is a caching proxy that keeps an LLM server's KV cache across restarts.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"rekindle/backend/ollama"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	ollama.StandIn(func(args []string) error {
		root := newRootCommand()
		root.SetArgs(args)
		return root.ExecuteContext(ctx)
	})
	err := newRootCommand().ExecuteContext(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "rekindle:", strings.Join(strings.Fields(err.Error()), " "))
		os.Exit(1)
	}
}

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:           "rekindle",
		Short:         "An OpenAI-compatible proxy that keeps an LLM server's KV cache across restarts",
		SilenceErrors: true,
		SilenceUsage:  true,
		Version:       describeVersion(),
	}
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see %s --help", err, cmd.CommandPath())
	})
	root.AddCommand(
		newRunCommand(),
		newServeCommand(),
		newAgentCommand(),
		newStatsCommand(),
		newDoctorCommand(),
		newCacheCommand(),
		newEngineCommand(),
		newReplayCommand(),
		newSweepCommand(),
		newReportCommand(),
	)
	return root
}

func addConfigFlag(cmd *cobra.Command, path *string) {
	cmd.PersistentFlags().StringVar(path, "config", "", "the config `FILE`")
}

func printJSON(w io.Writer, v any) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(v)
}

// printable keeps text from a request or an engine from acting on the terminal, or breaking a table.
func printable(text string) string {
	quoted := fmt.Sprintf("%q", text)
	return strings.NewReplacer(`\"`, `"`, `\\`, `\`).Replace(quoted[1 : len(quoted)-1])
}
