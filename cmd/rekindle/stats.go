package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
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
	var since string
	cmd := &cobra.Command{
		Use:   "stats",
		Short: "Show what a running proxy saves, its time to first token, and why prompts missed",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			path := "/stats"
			if cmd.Flags().Changed("since") {
				if _, err := proxy.ParseSince(since); err != nil {
					return fmt.Errorf("--since: %w", err)
				}
				path += "?since=" + url.QueryEscape(since)
			}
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
			raw, err := client.Get(ctx, path)
			if refusal, ok := errors.AsType[*backend.StatusError](err); ok && strings.HasPrefix(refusal.Message, "since: ") {
				return errors.New("--" + printable(refusal.Message)) // only the proxy knows its own date
			} else if ok && refusal.Status == http.StatusUnauthorized {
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
			if s.Restarts == nil && (since != "" || !asJSON) {
				return fmt.Errorf("the proxy at %s is of an earlier release; restart it, or ask for --json without --since", client.Name())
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
	cmd.Flags().StringVar(&since, "since", "", "show only the days of a `period`, such as 7d, or from a date on")
	return cmd
}

func printStats(w io.Writer, s proxy.Stats) {
	if s.Period != nil {
		fmt.Fprintf(w, "From %s to %s\n", printable(s.Since), printable(s.Until))
	}
	printGains(w, s)
	printDays(w, s.Period)
	printTimes(w, s.Report)
	printMisses(w, s.Report)
	printStoreAndEngines(w, s)
}

func printGains(w io.Writer, s proxy.Stats) {
	if saved := s.Saved; saved.DiskMillis != 0 || saved.MemoryMillis != 0 {
		fmt.Fprintf(w, "Prefill time saved, by estimate: %.1f s from disk, %.1f s from the engine's memory\n", saved.DiskMillis/1000, saved.MemoryMillis/1000)
	}
	if saved := s.Saved; saved.UnpricedTokens > 0 {
		fmt.Fprintf(w, "Reused, with no price until a miss of their model is timed: %d tokens, %d of them from disk\n", saved.UnpricedTokens, saved.UnpricedRestoredTokens)
	}
	if u := s.Reuse; u.PromptTokens > 0 {
		fmt.Fprintf(w, "Prefilled twice: %d of %d prompt tokens (%.2f%%); %.1f%% were cached\n", u.PrefilledTwice, u.PromptTokens, percent(u.PrefilledTwice, u), percent(u.CachedTokens, u))
	}
	if ahead := s.NextTurn; ahead.Prefills > 0 && s.Period == nil {
		fmt.Fprintf(w, "Prefilled ahead: %d tokens for %d next turns, of which %d were used\n", ahead.Tokens, ahead.Prefills, ahead.UsedTokens)
	}
	if again := s.Recompute; again.Tokens > 0 && s.Period == nil {
		fmt.Fprintf(w, "Recomputed after a change: %d tokens, of which %d were used\n", again.Tokens, again.UsedTokens)
	}
	if waiting := s.Recompute.String(); waiting != "" && s.Period == nil {
		fmt.Fprintln(w, waiting)
	}
	fmt.Fprintf(w, "Running: %d\n\n", len(s.Running))
}

// rowName is what the tables call one of stats.Rows.
func rowName(row stats.State) string {
	return cmp.Or(map[stats.State]string{stats.Restored: "restart", stats.NotRestored: "not restored"}[row], string(row))
}

// printMedians writes the columns of rowHeadings.
func printMedians(w io.Writer, b stats.Breakdown) {
	for _, row := range stats.Rows {
		if f := b.Row(row); f.Timed > 0 {
			fmt.Fprintf(w, "\t%s (%d)", figure(f.TTFT.P50), f.Timed)
		} else {
			fmt.Fprint(w, "\t-")
		}
	}
}

func rowHeadings() (headings string) {
	for _, row := range stats.Rows {
		headings += "\t" + strings.ToUpper(rowName(row))
	}
	return headings
}

func printDays(w io.Writer, period *stats.Period) {
	if period == nil || len(period.Days) == 0 {
		return
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, "Each day, with its median TTFT in ms (requests timed)")
	fmt.Fprintln(table, "DAY\tSAVED BY DISK s\tHIT %\tTWICE %"+rowHeadings())
	for _, day := range period.Days {
		saved, hits, twice := fmt.Sprintf("%.1f", day.Saved.DiskMillis/1000), "-", "-"
		if day.Saved.DiskMillis == 0 && day.Saved.UnpricedRestoredTokens > 0 {
			saved = "no price"
		}
		if u := day.Reuse; u.PromptTokens > 0 {
			hits, twice = fmt.Sprintf("%.1f", percent(u.CachedTokens, u)), fmt.Sprintf("%.2f", percent(u.PrefilledTwice, u))
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s", printable(day.Date), saved, hits, twice)
		printMedians(table, day.Breakdown)
		fmt.Fprintln(table)
	}
	fmt.Fprintln(table)
	table.Flush()
}

func percent(tokens int64, of stats.Reuse) float64 {
	return 100 * float64(tokens) / float64(of.PromptTokens)
}

func printTimes(w io.Writer, s stats.Report) {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "STATE\tREQUESTS\tTTFT p50 ms\tp95\tp99\tITL p50 ms\tTOKENS/S p50\tFAILED\tTOTAL p50 ms\tTOKENS RESTORED")
	var untimed, cancelled int64
	for _, row := range stats.Rows {
		f := s.Row(row)
		untimed, cancelled = untimed+f.Count-f.Timed-f.Failed-f.Cancelled, cancelled+f.Cancelled
		fmt.Fprintf(table, "%s\t%d\t%s\t%s\t%s\t%s\t%s\t%d\t%s\t%d\n", rowName(row), f.Count, figure(f.TTFT.P50), figure(f.TTFT.P95), figure(f.TTFT.P99),
			figure(f.ITL.P50), figure(f.TokensPerSecond.P50), f.Failed, figure(f.Total.P50), f.RestoredTokens)
	}
	table.Flush()
	if untimed > 0 {
		fmt.Fprintf(w, "Not timed: %d replies showed no first token, and their engine did not say when it came.\n", untimed)
	}
	if cancelled > 0 {
		fmt.Fprintf(w, "Not timed: %d requests were cancelled by their clients.\n", cancelled)
	}
	if f := s.Row(stats.Unknown); f.Count > f.Failed+f.Cancelled {
		fmt.Fprintf(w, "Unknown: the engine gave no count of cached tokens for %d replies, so they are neither hits nor misses.\n", f.Count-f.Failed-f.Cancelled)
	}

	if len(s.ByContext) > 0 {
		fmt.Fprint(w, "\nMedian TTFT in ms (requests timed)\n")
		fmt.Fprintln(table, "MODEL\tCONTEXT"+rowHeadings()+"\tCOLD/RESTART")
	}
	for _, row := range s.ByContext {
		fmt.Fprintf(table, "%s\t%d", printable(row.Model), row.Context)
		printMedians(table, row.Breakdown)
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
	switch { // a tenant is told only its own share of the store
	case s.Tenant == "":
		fmt.Fprintf(w, "\nStore: %s of %s; %s written, %d saves pending, %d dropped, %d errors\n",
			size(c.Bytes), size(c.MaxBytes), size(c.BytesWritten), c.PendingSaves, c.SavesDropped, c.Errors)
	case c.MaxBytes > 0:
		fmt.Fprintf(w, "\nStored for %s: %s of a quota of %s\n", printable(s.Tenant), size(c.Bytes), size(c.MaxBytes))
	default:
		fmt.Fprintf(w, "\nStored for %s: %s, no quota\n", printable(s.Tenant), size(c.Bytes))
	}
	if c.MaxDailyWrites > 0 {
		fmt.Fprintf(w, "Writes in the last day: %s of %s; %d saves passed over, with %d tokens\n",
			size(c.DailyWrites), size(c.MaxDailyWrites), c.SavesPassedOver, c.TokensPassedOver)
	}
	if c.Limited != "" {
		fmt.Fprintf(w, "Not all is saved: %s\n", printable(c.Limited))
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
