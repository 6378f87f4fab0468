package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/url"
	"text/tabwriter"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"rekindle/cache"
	"rekindle/proxy"
)

type cacheFlags struct {
	path, dir string
	json      bool
}

func newCacheCommand() *cobra.Command {
	var flags cacheFlags
	cmd := &cobra.Command{
		Use:   "cache",
		Short: "Look after the store, whether or not the proxy is running",
		Args:  cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			return errors.New("say what to do: cache ls, verify, purge or compact")
		},
	}
	addConfigFlag(cmd, &flags.path)
	cmd.PersistentFlags().StringVar(&flags.dir, "cache-dir", "", "the cache `DIR`, in place of the config's")
	cmd.PersistentFlags().BoolVar(&flags.json, "json", false, "print JSON")
	purge := cacheCommand(&flags, "purge", "Remove all KV and prefix records, or one tenant's", printResize, nil)
	purge.Flags().String("tenant", "", "remove only the entries and figures of the tenant with this `NAME`")
	cmd.AddCommand(
		cacheCommand(&flags, "ls", "List what is stored, by model and tenant", printHoldings, nil),
		cacheCommand(&flags, "verify", "Check every checksum, and remove what is damaged", printVerdict, damageFound),
		purge,
		cacheCommand(&flags, "compact", "Give the store's free pages back to the file system", printResize, nil),
	)
	return cmd
}

// cacheCommand calls one admin route, prints its result, and fails if judge says so.
func cacheCommand[T any](flags *cacheFlags, name, short string, show func(io.Writer, T), judge func(T) error) *cobra.Command {
	return &cobra.Command{
		Use: name, Short: short, Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if flags.dir == "" {
				flags.path = orConfigHere(flags.path)
			}
			c, err := loadConfig(flags.path)
			if err != nil {
				return err
			}
			c.Backends, c.Cache.Dir = nil, cmp.Or(flags.dir, c.Cache.Dir)
			if flags.path == "" {
				// The store's own limit is not known, and looking at it must not cut it down to the default.
				c.Cache.MaxSize = 1 << 42
			}
			route := "cache/" + name
			if tenant := cmd.Flags().Lookup("tenant"); tenant != nil && tenant.Changed {
				route += "?tenant=" + url.QueryEscape(tenant.Value.String())
			}
			var result T
			if err := admin(cmd.Context(), c, route, &result); err != nil {
				return err
			}
			if flags.json {
				err = printJSON(cmd.OutOrStdout(), result)
			} else {
				show(cmd.OutOrStdout(), result)
			}
			if judge != nil {
				return cmp.Or(err, judge(result))
			}
			return err
		},
	}
}

func size(bytes int64) string { return humanize.IBytes(uint64(max(bytes, 0))) }

func printHoldings(w io.Writer, holdings []cache.Holding) {
	if len(holdings) == 0 {
		fmt.Fprintln(w, "The store is empty.")
		return
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "MODEL\tFINGERPRINT\tTENANT\tBLOCKS\tSNAPSHOTS\tTOKENS\tSIZE\tLAST USED")
	for _, h := range holdings {
		tenant := cmp.Or(printable(h.Tenant), "-")
		if h.Salted {
			tenant += " (salted)"
		}
		fmt.Fprintf(table, "%s\t%.12s\t%s\t%d\t%d\t%d\t%s\t%s\n",
			printable(h.Model), printable(h.Fingerprint), tenant, h.Blocks, h.Snapshots, h.Tokens, size(h.Bytes), humanize.Time(h.LastUsed))
	}
	table.Flush()
}

func printVerdict(w io.Writer, v cache.Verdict) {
	fmt.Fprintf(w, "Checked %d blocks and snapshots (%s): %d damaged.\n", v.Checked, size(v.Bytes), v.Damaged)
}

func damageFound(v cache.Verdict) error {
	if v.Damaged == 0 && v.DamagedFiles == 0 {
		return nil
	}
	return fmt.Errorf("removed %d damaged blocks and rebuilt %d damaged files; the store is sound again, and what was lost will be prefilled once more", v.Damaged, v.DamagedFiles)
}

func printResize(w io.Writer, r proxy.Resize) {
	fmt.Fprintf(w, "The store went from %s to %s.\n", size(r.BytesBefore), size(r.BytesAfter))
}
