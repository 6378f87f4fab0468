package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"rekindle/cache"
	"rekindle/internal/config"
	"rekindle/internal/warm"
)

func newWarmCommand(flags *cacheFlags) *cobra.Command {
	var order warm.Order
	cmd := &cobra.Command{
		Use:   "warm FILE...",
		Short: "Have the running proxy compute and store prompts before anyone asks",
		Long: "Have the running proxy compute and store each prompt, and return once it is stored.\n" +
			"FILE is the JSON body of a chat, Responses or Messages request, or plain text, which is taken as a system prompt.",
		Args: func(_ *cobra.Command, files []string) error {
			if len(files) == 0 {
				return errors.New("name a FILE: a request's JSON body, or a system prompt as plain text")
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, files []string) error {
			if cmd.Flags().Changed("pin") {
				if err := cache.CheckPinName(order.Pin); err != nil {
					return err
				}
			}
			c, err := flags.load()
			if err != nil {
				return err
			}
			result, err := warmFiles(cmd, c, order, files)
			if err != nil {
				return err
			}
			if flags.json {
				err = printJSON(cmd.OutOrStdout(), result)
			} else {
				printWarmed(cmd.OutOrStdout(), cmd.ErrOrStderr(), order.Pin, result)
			}
			return cmp.Or(err, warmFailure(result))
		},
	}
	cmd.Flags().StringVar(&order.Pin, "pin", "", "keep these prompts through eviction and max_age, under this `NAME`")
	cmd.Flags().StringVar(&order.Model, "model", "", "the model's `NAME`, in place of each request's own")
	cmd.Flags().StringVar(&order.Tenant, "tenant", "", "the `NAME` of the tenant who will send them, if there are several")
	return cmd
}

// warmFiles has a result for each file, also for one that cannot be read.
func warmFiles(cmd *cobra.Command, c config.Config, order warm.Order, files []string) (result warm.Result, err error) {
	all := make([]warm.Prompt, len(files))
	var sent []int
	for i, file := range files {
		if prompt, err := warm.ReadPrompt(file, int64(c.MaxBody)); err != nil {
			all[i].Error, order.Incomplete = err.Error(), true
		} else {
			order.Prompts, sent = append(order.Prompts, prompt), append(sent, i)
		}
	}
	if len(sent) > 0 {
		err = askRunningProxy(cmd.Context(), c, "cache/warm", order, &result)
	}
	for i, prompt := range result.Prompts[:min(len(result.Prompts), len(sent))] {
		all[sent[i]] = prompt
	}
	for i, file := range files {
		all[i].File = file
	}
	result.Prompts = all
	return result, err
}

func printWarmed(out, errs io.Writer, pin string, result warm.Result) {
	for _, p := range result.Prompts {
		if p.Error != "" {
			fmt.Fprintf(errs, "%s: %s\n", printable(p.File), printable(strings.Join(strings.Fields(p.Error), " ")))
		} else {
			fmt.Fprintf(out, "%s: stored %d tokens.\n", printable(p.File), p.Tokens)
		}
	}
	if result.Pinned {
		fmt.Fprintf(out, "Pinned as %s.\n", printable(pin))
	}
}

func warmFailure(result warm.Result) error {
	if result.PinError != "" {
		return errors.New(result.PinError)
	}
	failed := 0
	for _, p := range result.Prompts {
		if p.Error != "" {
			failed++
		}
	}
	if failed > 0 {
		return fmt.Errorf("%d of %d prompts were not stored", failed, len(result.Prompts))
	}
	return nil
}
