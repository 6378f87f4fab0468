package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"rekindle/internal/launch"
	"rekindle/internal/running"
)

// proxyPatience lets `rekindle launch` follow a `rekindle run` that has only just been started.
const proxyPatience = 2 * time.Second

func newAgentCommand() *cobra.Command {
	var flags proxyFlags
	var wish launch.Target
	cmd := &cobra.Command{
		Use:   "launch " + strings.Join(launch.Names(), "|") + " [flags] [-- ARGS]",
		Short: "Run a coding agent against the running proxy",
		Long: "Run a coding agent with the running proxy's address, model and context size, and timeouts that allow for a long prefill.\n" +
			"They hold for this run only: no file of the agent's is changed. ARGS go to the agent.",
		ValidArgs: launch.Names(),
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 {
				return fmt.Errorf("name an agent: rekindle launch %s", strings.Join(launch.Names(), " | "))
			}
			if cmd.Flags().Changed("context") && wish.Context < 1024 {
				return errors.New("--context must be at least 1024; give the engine's context in tokens, such as 65536")
			}
			wish.Key = flags.apiKey()
			return launchAgent(cmd, &flags, wish, args[0], args[1:])
		},
	}
	cmd.SetFlagErrorFunc(func(_ *cobra.Command, err error) error {
		return fmt.Errorf("%w; the agent's own arguments go after --, as in: rekindle launch claude -- --continue", err)
	})
	flags.addTo(cmd)
	cmd.Flags().StringVar(&wish.Model, "model", "", "the model's `NAME`, if several are served")
	cmd.Flags().IntVar(&wish.Context, "context", 0, "the context size in `TOKENS`, in place of what the engine says")
	cmd.Flags().BoolVar(&wish.KeepPrompt, "keep-prompt", false, "leave the project's text in the system prompt, so that each project computes it anew")
	return cmd
}

func launchAgent(cmd *cobra.Command, flags *proxyFlags, wish launch.Target, name string, args []string) error {
	agent, ok := launch.Find(name)
	if !ok {
		return fmt.Errorf("%q is not one of %s; point any other client at the proxy's address", name, strings.Join(launch.Names(), ", "))
	}
	program, err := exec.LookPath(agent.Name)
	if err != nil {
		return fmt.Errorf("%w; install %s with `npm install -g %s`, or add its folder to PATH", err, agent.Title, agent.Package)
	}
	proxies, err := awaitProxies(cmd.Context(), flags)
	if err != nil {
		return err
	}
	var urls []string
	for _, p := range proxies {
		urls = append(urls, p.URL)
	}
	say := func(text string) { fmt.Fprintln(cmd.ErrOrStderr(), "rekindle:", printable(text)) }
	target, err := launch.Resolve(cmd.Context(), urls, wish, say)
	if err != nil {
		return err
	}
	plan, err := agent.Plan(target, os.Environ(), args)
	if err != nil {
		return err
	}
	for _, note := range plan.Notes {
		say(note)
	}
	return launch.Become(program, plan)
}

func awaitProxies(ctx context.Context, flags *proxyFlags) ([]running.Proxy, error) {
	for deadline := time.Now().Add(proxyPatience); ; time.Sleep(50 * time.Millisecond) {
		proxies, err := flags.find()
		if !errors.Is(err, errNoProxy) || time.Now().After(deadline) || ctx.Err() != nil {
			return proxies, err
		}
	}
}
