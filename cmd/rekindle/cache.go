package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/url"
	"strings"
	"text/tabwriter"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"rekindle/cache"
	"rekindle/internal/config"
	"rekindle/proxy/admin"
)

type cacheFlags struct {
	path, dir string
	json      bool
}

// load gives a config without backends, so that no command starts an engine.
func (f *cacheFlags) load() (config.Config, error) {
	if f.dir == "" {
		f.path = config.OrHere(f.path)
	}
	c, err := loadConfig(f.path)
	c.Backends, c.Cache.Dir = nil, cmp.Or(f.dir, c.Cache.Dir)
	if f.path == "" {
		// The store's own limits are not known, and looking at it must not cut it down to the defaults.
		c.Cache.MaxSize, c.Cache.MinFree = 1<<42, new(config.ByteSize)
	}
	return c, err
}

func newCacheCommand() *cobra.Command {
	var flags cacheFlags
	cmd := &cobra.Command{
		Use:   "cache",
		Short: "Look after the store, whether or not the proxy is running",
		Args:  cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			return errors.New("say what to do: cache ls, verify, purge, warm, unpin, export, import or compact")
		},
	}
	addConfigFlag(cmd, &flags.path)
	cmd.PersistentFlags().StringVar(&flags.dir, "cache-dir", "", "the cache `DIR`, in place of the config's")
	cmd.PersistentFlags().BoolVar(&flags.json, "json", false, "print JSON")
	purge := cacheCommand(&flags, "purge", "Remove all KV and prefix records, or one tenant's, model's or conversation's", (*admin.Admin).Purge, printPurged, nil)
	purge.Flags().StringArray("tenant", nil, "remove only the entries and figures of the tenant with this `NAME`")
	purge.Flags().StringArray("model", nil, "remove only the KV of the model with this `NAME`, or whose fingerprint begins so")
	purge.Flags().StringArray("conversation", nil, "remove what only one conversation uses; `ID` is the X-Request-Id of any of its requests")
	unpin := cacheCommand(&flags, "unpin NAME", "Let a pinned prompt be evicted again", unpinNamed, printUnpinned, nil)
	unpin.Args = func(_ *cobra.Command, args []string) error {
		if len(args) != 1 {
			return errors.New("name one pin: cache unpin NAME; `rekindle cache ls` lists them")
		}
		return nil
	}
	cmd.AddCommand(
		cacheCommand(&flags, "ls", "List what is stored, by model and tenant, and the pins", plain((*admin.Admin).List), printHoldings, nil),
		cacheCommand(&flags, "verify", "Check every checksum, and remove what is damaged", plain((*admin.Admin).Verify), printVerdict, damageFound),
		purge,
		newWarmCommand(&flags),
		unpin,
		newExportCommand(&flags),
		newImportCommand(&flags),
		cacheCommand(&flags, "compact", "Give the store's free pages back to the file system", plain((*admin.Admin).Compact), printResize, nil),
	)
	return cmd
}

// operation is what an admin route does, given that route's query.
type operation[T any] = func(*admin.Admin, context.Context, map[string][]string) (T, error)

func plain[T any](do func(*admin.Admin, context.Context) (T, error)) operation[T] {
	return func(a *admin.Admin, ctx context.Context, _ map[string][]string) (T, error) { return do(a, ctx) }
}

var unpinNamed operation[admin.Unpinned] = func(a *admin.Admin, ctx context.Context, query map[string][]string) (admin.Unpinned, error) {
	return a.Unpin(ctx, query["name"][0])
}

// cacheCommand does one operation, prints its result, and fails if judge says so.
func cacheCommand[T any](flags *cacheFlags, use, short string, do operation[T], show func(io.Writer, T), judge func(T) error) *cobra.Command {
	return &cobra.Command{
		Use: use, Short: short, Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, args []string) error {
			c, err := flags.load()
			if err != nil {
				return err
			}
			if err := requireStore(c); err != nil {
				return err
			}
			query := adminQuery(cmd, args)
			route := strings.TrimSuffix("cache/"+cmd.Name()+"?"+query.Encode(), "?")
			result, err := withStore(cmd.Context(), c, route, func(store *cache.Store, _ *slog.Logger) (T, error) {
				return do(admin.Offline(store), cmd.Context(), query)
			})
			if err != nil {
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

func adminQuery(cmd *cobra.Command, args []string) url.Values {
	query := url.Values{}
	for _, name := range []string{"tenant", "model", "conversation", "pin"} {
		if flag := cmd.Flags().Lookup(name); flag != nil && flag.Changed {
			query[name] = flag.Value.(pflag.SliceValue).GetSlice()
		}
	}
	if len(args) > 0 {
		query["name"] = args
	}
	return query
}

// requireStore keeps a command that only looks after a store from making one.
func requireStore(c config.Config) error {
	err := cache.CheckDir(c.Cache.Dir)
	if err != nil {
		return fmt.Errorf("%w; check --cache-dir, or cache.dir in the config. `rekindle serve` makes a new store", err)
	}
	return nil
}

func size(bytes int64) string { return humanize.IBytes(uint64(max(bytes, 0))) }

func printHoldings(w io.Writer, holdings []admin.Listing) {
	if len(holdings) == 0 {
		fmt.Fprintln(w, "The store is empty.")
		return
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "MODEL\tFINGERPRINT\tTENANT\tBLOCKS\tSNAPSHOTS\tTOKENS\tSIZE\tLAST USED")
	var pins []cache.PinHolding
	for _, h := range holdings {
		pins = append(pins, h.Pins...)
		fmt.Fprintf(table, "%s\t%.12s\t%s\t%d\t%d\t%d\t%s\t%s\n",
			printable(h.Model), printable(h.Fingerprint), tenantName(h.Tenant, h.Salted), h.Blocks, h.Snapshots, h.Tokens, size(h.Bytes), humanize.Time(h.LastUsed))
	}
	table.Flush()
	said := map[string]bool{}
	for _, h := range holdings {
		if h.Change != "" && !said[h.Fingerprint] {
			said[h.Fingerprint] = true
			fmt.Fprintf(w, "%.12s no longer fits: %s\n", printable(h.Fingerprint), printable(h.Change))
		}
	}
	if len(pins) > 0 {
		printPins(w, pins)
	}
}

func tenantName(tenant string, salted bool) string {
	name := cmp.Or(printable(tenant), "-")
	if salted {
		name += " (salted)"
	}
	return name
}

var pinAdvice = map[cache.PinState]string{
	cache.PinStale:     "its model has changed, or no backend has it; unless it is being recomputed, warm and pin it again, or unpin it",
	cache.PinOverLimit: "it no longer fits max_size, the disk or its tenant's quota, and may be evicted",
	cache.PinPartial:   "a part of it was lost; warm it again",
}

func printPins(w io.Writer, pins []cache.PinHolding) {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\nPIN\tMODEL\tTENANT\tTOKENS\tSIZE\tPINNED\tSTATE")
	for _, p := range pins {
		state := string(p.State)
		if advice := pinAdvice[p.State]; advice != "" {
			state += ": " + advice
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%d\t%s\t%s\t%s\n",
			printable(p.Name), printable(p.Model), tenantName(p.Tenant, p.Salted), p.Tokens, size(p.Bytes), humanize.Time(p.Created), state)
	}
	table.Flush()
}

func printUnpinned(w io.Writer, u admin.Unpinned) {
	fmt.Fprintf(w, "Unpinned %s. Its KV stays until it is evicted.\n", printable(u.Name))
}

func printPurged(w io.Writer, p admin.Purged) {
	if m := p.Models; len(m) > 0 {
		fmt.Fprintf(w, "Removed the KV of %s.\n", printable(strings.Join(m, ", ")))
	}
	if c := p.Conversation; c != nil {
		fmt.Fprintf(w, "Removed %d blocks and snapshots of the conversation.\n", c.Blocks)
		if c.KeptTokens > 0 {
			fmt.Fprintf(w, "Its first %d tokens stay, because a pin or another conversation begins with them too.\n", c.KeptTokens)
		}
		if c.SameOpening > 0 {
			fmt.Fprintf(w, "Other conversations that began with the same request stay: %d. If one is a retry or an edit of this one, purge it by its own id.\n", c.SameOpening)
		}
	}
	printResize(w, p.Resize)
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

func printResize(w io.Writer, r admin.Resize) {
	fmt.Fprintf(w, "The store went from %s to %s.\n", size(r.BytesBefore), size(r.BytesAfter))
}
