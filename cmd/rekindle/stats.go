package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"rekindle/backend"
	"rekindle/internal/config"
	"rekindle/internal/running"
	"rekindle/proxy"
	"rekindle/proxy/stats"
)

func newStatsCommand() *cobra.Command {
	var flags proxyFlags
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "stats",
		Short: "Show what a running proxy saves, its time to first token, and why prompts missed",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			proxies, unfound := flags.find()
			if errors.Is(unfound, errNoProxy) && flags.path == "" && flags.dir == "" {
				// A proxy in a container, or another user's, announces itself where this user cannot look.
				proxies = []running.Proxy{{URL: "http://" + config.Default().Listen}}
			} else if unfound != nil {
				return unfound
			}
			// All proxies of one store have the same figures.
			p := proxies[0]
			client := backend.NewClient(cmp.Or(p.Control, strings.TrimSuffix(p.URL, "/stats")), cmp.Or(flags.apiKey(), p.Token))
			defer client.Close()
			ctx, cancel := context.WithTimeout(cmd.Context(), 10*time.Second)
			defer cancel()
			raw, err := client.Get(ctx, "/stats")
			if refusal, ok := errors.AsType[*backend.StatusError](err); ok && refusal.Status == http.StatusUnauthorized {
				return fmt.Errorf("no figures from %s: it needs one of its keys in --api-key or REKINDLE_API_KEY", backend.Config{URL: p.URL}.Address())
			} else if err != nil && unfound != nil {
				return unfound
			} else if err != nil {
				return fmt.Errorf("no figures from %s: %w; check --url, and that the proxy is running", backend.Config{URL: p.URL}.Address(), err)
			}
			var s proxy.Stats
			if json.Unmarshal(raw, &s) != nil || s.States == nil {
				return cmp.Or(unfound, fmt.Errorf("%s is not a rekindle proxy; check --url", client.Name()))
			}
			if asJSON {
				return printJSON(cmd.OutOrStdout(), json.RawMessage(raw))
			}
			printStats(cmd.OutOrStdout(), s)
			return nil
		},
	}
	flags.addTo(cmd)
	cmd.Flags().BoolVar(&asJSON, "json", false, "print /stats as it is")
	return cmd
}

func printStats(w io.Writer, s proxy.Stats) {
	printGains(w, s)
	printTimes(w, s.Report)
	printMisses(w, s.Report)
	printStoreAndEngines(w, s)
}

func printGains(w io.Writer, s proxy.Stats) {
	if saved := s.Saved; saved.DiskMillis != 0 || saved.MemoryMillis != 0 {
		fmt.Fprintf(w, "Prefill time saved, by estimate: %.1f s from disk, %.1f s from the engine's memory\n", saved.DiskMillis/1000, saved.MemoryMillis/1000)
	}
	if u := s.Reuse; u.PromptTokens > 0 {
		share := func(tokens int64) float64 { return 100 * float64(tokens) / float64(u.PromptTokens) }
		fmt.Fprintf(w, "Prefilled twice: %d of %d prompt tokens (%.2f%%); %.1f%% were cached\n", u.PrefilledTwice, u.PromptTokens, share(u.PrefilledTwice), share(u.CachedTokens))
	}
	if ahead := s.NextTurn; ahead.Prefills > 0 {
		fmt.Fprintf(w, "Prefilled ahead: %d tokens for %d next turns, of which %d were used\n", ahead.Tokens, ahead.Prefills, ahead.UsedTokens)
	}
	fmt.Fprintf(w, "Running: %d\n\n", len(s.Running))
}

func printTimes(w io.Writer, s stats.Report) {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "STATE\tREQUESTS\tTTFT p50 ms\tp95\tp99\tITL p50 ms\tTOKENS/S p50\tFAILED")
	for _, state := range stats.States {
		f := s.States[state]
		fmt.Fprintf(table, "%s\t%d\t%s\t%s\t%s\t%s\t%s\t%d\n", state, f.Count,
			figure(f.TTFT.P50), figure(f.TTFT.P95), figure(f.TTFT.P99), figure(f.ITL.P50), figure(f.TokensPerSecond.P50), f.Failed)
	}
	table.Flush()

	if len(s.ByContext) > 0 {
		fmt.Fprint(w, "\nMedian TTFT in ms (streams timed)\n")
		fmt.Fprintln(table, "MODEL\tCONTEXT\tCOLD\tPREFIX\tWARM\tRESTART\tUNKNOWN\tCOLD/RESTART")
	}
	for _, row := range s.ByContext {
		fmt.Fprintf(table, "%s\t%d", printable(row.Model), row.Context)
		for _, state := range stats.States {
			if f := row.States[state]; f.Timed > 0 {
				fmt.Fprintf(table, "\t%s (%d)", figure(f.TTFT.P50), f.Timed)
			} else {
				fmt.Fprint(table, "\t-")
			}
		}
		fmt.Fprintf(table, "\t%s\n", figure(row.SpeedUp[stats.Restart]))
	}
	table.Flush()
}

func printMisses(w io.Writer, s stats.Report) {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	if len(s.Reuse.ByReason) > 0 {
		fmt.Fprintln(table, "\nWHY PREFILLED TWICE\tTOKENS")
	}
	for _, twice := range s.Reuse.ByReason {
		fmt.Fprintf(table, "%s\t%d\n", printable(twice.Summary), twice.Tokens)
	}
	table.Flush()

	if len(s.Misses) > 0 {
		fmt.Fprintln(table, "\nWHY IT MISSED\tREQUESTS\tTOKENS\tSECONDS\tWHAT WOULD HELP")
	}
	for _, m := range s.Misses {
		fmt.Fprintf(table, "%s\t%d\t%d\t%s\t%s\n", printable(m.Summary), m.Count, m.Tokens, figure(m.Millis/1000), printable(cmp.Or(m.Advice, "-")))
	}
	table.Flush()
}

func printStoreAndEngines(w io.Writer, s proxy.Stats) {
	c := s.Cache
	fmt.Fprintf(w, "\nStore: %s of %s; %s written, %d saves pending, %d dropped, %d errors\n",
		size(c.Bytes), size(c.MaxBytes), size(c.BytesWritten), c.PendingSaves, c.SavesDropped, c.Errors)
	if c.MaxDailyWrites > 0 {
		fmt.Fprintf(w, "Writes in the last day: %s of %s; %d saves passed over, with %d tokens\n",
			size(c.DailyWrites), size(c.MaxDailyWrites), c.SavesPassedOver, c.TokensPassedOver)
	}
	for _, b := range s.Backends {
		state := "up"
		if b.OnDemand {
			state = fmt.Sprintf("%s, on demand for %s", b.State, strings.Join(b.ConfiguredModels, ", "))
		}
		fmt.Fprintf(w, "Backend %s (%s): %s\n", printable(cmp.Or(b.Name, b.URL)), printable(cmp.Or(b.Kind, "kind unknown")), printable(cmp.Or(b.Error, state)))
		if b.NotSaving != "" {
			fmt.Fprintf(w, "  Nothing is saved: %s\n", printable(b.NotSaving))
		}
	}
	if s.Tenant == "" {
		return
	}
	for _, m := range s.Models { // a tenant is shown no backends
		fmt.Fprintf(w, "Model %s: %s\n", printable(m.Name), printable(m.State))
		if m.NotSaving {
			fmt.Fprintln(w, "  Nothing is saved: tell whoever runs this proxy")
		}
	}
}

func figure(v float64) string {
	if v == 0 {
		return "-"
	}
	return fmt.Sprintf("%.1f", v)
}
