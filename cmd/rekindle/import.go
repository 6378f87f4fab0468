package main

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"github.com/spf13/cobra"

	"rekindle/cache"
	"rekindle/internal/config"
	"rekindle/internal/running"
	"rekindle/proxy/admin"
)

func newImportCommand(flags *cacheFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "import FILE",
		Short: "Verify and store a file of cache export",
		Long: "Verify and store a file of `cache export`: all of it, or none. FILE may be - for standard input.\n" +
			"Its KV shapes the model's answers, so import only what you would trust as a model file.",
		Args: oneFile("name one FILE of `rekindle cache export`, or - for standard input"),
		RunE: func(cmd *cobra.Command, args []string) error {
			c, err := flags.load()
			if err != nil {
				return err
			}
			result, err := importFile(cmd, flags, c, args[0])
			switch {
			case err != nil:
				return err
			case flags.json:
				return printJSON(cmd.OutOrStdout(), result)
			}
			printImported(cmd.OutOrStdout(), c, result)
			return nil
		},
	}
	cmd.Flags().StringArray("pin", nil, "keep all of it through eviction and max_age under this `NAME`, in place of the file's own pins")
	cmd.Flags().StringArray("tenant", nil, "the `NAME` of the tenant who will use it, if there are several")
	return cmd
}

func importFile(cmd *cobra.Command, flags *cacheFlags, c config.Config, path string) (result cache.Imported, err error) {
	ctx, query := cmd.Context(), adminQuery(cmd, nil)
	opts, err := admin.ParseImport(query)
	if err != nil {
		return result, err
	}
	opts.WithinDefaults = flags.path == ""
	if !c.Cache.Persist {
		return result, errors.New("cache.persist is off, so nothing can be stored; turn it on")
	}
	// A machine may be given its KV before anything has run on it, so a missing store is made.
	if _, err := os.Stat(c.Cache.Dir); !errors.Is(err, fs.ErrNotExist) {
		if err := requireStore(c); err != nil {
			return result, err
		}
	}
	progress := newTransferProgress(cmd.ErrOrStderr(), "importing")
	defer progress.clear()
	send := func() (cache.Imported, error) {
		in, length, err := openInput(path)
		if err != nil {
			return cache.Imported{}, err
		}
		defer in.Close()
		// The store is opened only once an export has begun to arrive, which may be after ssh has asked for a password.
		buffered := bufio.NewReader(in)
		start, err := buffered.Peek(cache.ExportHeaderBytes)
		if err != nil && !errors.Is(err, io.EOF) {
			return cache.Imported{}, err
		}
		if length, err = cache.CheckExport(start, length); err != nil {
			return cache.Imported{}, err
		}
		progress.begin(length)
		source := io.TeeReader(buffered, progress)
		offline := func(store *cache.Store) (cache.Imported, error) {
			return admin.Offline(store).Import(ctx, source, opts, flags.tenants(c))
		}
		return withStoreOrOwner(ctx, c, offline, func(owner running.Proxy) (result cache.Imported, err error) {
			reply, err := streamAdmin(ctx, owner, "cache/import?"+query.Encode(), source)
			if err != nil {
				return result, err
			}
			defer reply.Body.Close()
			err = json.NewDecoder(reply.Body).Decode(&result)
			return result, err
		})
	}
	return untilStopped(ctx, func() (cache.Imported, error) {
		result, err := send()
		if !errors.Is(err, cache.ErrUnverified) || path == "-" {
			return result, err
		}
		if info, missing := os.Stat(path); missing != nil || !info.Mode().IsRegular() {
			return result, err
		}
		// A plain file can be read twice, so it needs no copy.
		progress.clear()
		if err := verifyFile(path, progress); err != nil {
			return result, err
		}
		opts.Verified = true
		query.Set("verified", "true")
		return send()
	})
}

func verifyFile(path string, progress *transferProgress) error {
	in, length, err := openInput(path)
	if err != nil {
		return err
	}
	defer in.Close()
	progress.begin(length)
	defer progress.clear()
	return cache.VerifyExport(bufio.NewReader(io.TeeReader(in, progress)))
}

// openInput gives a length of -1 for anything but a plain file.
func openInput(path string) (in *os.File, length int64, err error) {
	if in = os.Stdin; path != "-" {
		if in, err = os.Open(path); err != nil {
			return nil, 0, err
		}
	}
	if isTerminal(in) {
		return nil, 0, errors.New("an export cannot be typed; name a FILE, or pipe `rekindle cache export … -` into this command")
	}
	if info, err := in.Stat(); err == nil && info.Mode().IsRegular() && in != os.Stdin {
		return in, info.Size(), nil
	}
	return in, -1, nil
}

func printImported(w io.Writer, c config.Config, result cache.Imported) {
	owner := ""
	if result.Tenant != "" {
		owner = " for the tenant " + printable(result.Tenant)
	}
	fmt.Fprintf(w, "Imported %s%s.\n", describeContents(result.Contents), owner)
	switch result.Fit {
	case cache.Fits:
	case cache.NoEngine:
		fmt.Fprintf(w, "No engine has run on %s yet. One with this model will use it.\n", printable(c.Cache.Dir))
	case cache.Recomputed:
		next := "The engine computes its pins and latest prompts again while it is idle."
		if !c.Cache.Recomputes() {
			next = "Set cache.recompute = true to have its pins and latest prompts computed again."
		}
		fmt.Fprintf(w, "Its KV does not fit the engine here (%s). %s\n", printable(result.Changes), next)
	}
}
