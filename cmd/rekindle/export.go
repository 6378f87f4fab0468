package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"rekindle/cache"
	"rekindle/internal/portable"
	"rekindle/internal/running"
	"rekindle/proxy"
	"rekindle/proxy/admin"
)

func newExportCommand(flags *cacheFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "export (--pin NAME | --conversation ID | --model NAME) FILE",
		Short: "Write a pin's, a conversation's or a model's KV as one file",
		Long: "Write a pin's, a conversation's or a model's KV, and nothing else, as one file for `cache import`.\n" +
			"FILE may be - for standard output. The file reveals its prompts.",
		Args: oneFile("name one FILE to write, or - for standard output"),
		RunE: func(cmd *cobra.Command, args []string) error {
			report := cmd.OutOrStdout()
			contents, toStdout, err := export(cmd, flags, args[0])
			if toStdout {
				report = cmd.ErrOrStderr()
			}
			switch {
			case err != nil:
				return err
			case flags.json:
				return printJSON(report, contents)
			}
			fmt.Fprintf(report, "Exported %s.\n", describeContents(contents))
			if contents.LeftOut > 0 {
				fmt.Fprintf(report, "The receiver must compute %d more tokens, because the pin's last block is another prompt's too. Warm and pin it again to mend that.\n", contents.LeftOut)
			}
			return nil
		},
	}
	cmd.Flags().StringArray("pin", nil, "export the pin with this `NAME`")
	cmd.Flags().StringArray("conversation", nil, "export one conversation; `ID` is the X-Request-Id of any of its requests")
	cmd.Flags().StringArray("model", nil, "export one tenant's every prompt and pin of the model with this `NAME`, or whose fingerprint begins so")
	cmd.Flags().StringArray("tenant", nil, "with --model, the `NAME` of that tenant, if there are several")
	return cmd
}

func export(cmd *cobra.Command, flags *cacheFlags, path string) (contents cache.Contents, toStdout bool, err error) {
	ctx, query := cmd.Context(), adminQuery(cmd, nil)
	what, err := admin.ParseExport(query)
	if err != nil {
		return contents, false, err
	}
	c, err := flags.load()
	if err != nil {
		return contents, false, err
	}
	if err := requireStore(c); err != nil {
		return contents, false, err
	}
	out, err := createOutput(path)
	if err != nil {
		return contents, false, err
	}
	defer out.discard()
	progress := newTransferProgress(cmd.ErrOrStderr(), "exporting")
	defer progress.clear()

	offline := func(store *cache.Store) (cache.Contents, error) {
		file, err := admin.Offline(store).Export(ctx, what, flags.tenants(c))
		if err != nil {
			return cache.Contents{}, err
		}
		defer file.Close()
		progress.begin(file.Bytes)
		return file.Contents, file.Write(ctx, io.MultiWriter(out, progress))
	}
	contents, err = untilStopped(ctx, func() (cache.Contents, error) {
		return withStoreOrOwner(ctx, c, offline, func(owner running.Proxy) (cache.Contents, error) {
			return download(ctx, owner, query, out, progress)
		})
	})
	if err == nil {
		err = out.finish()
	}
	return contents, out.File == os.Stdout, err
}

func download(ctx context.Context, owner running.Proxy, query url.Values, out io.Writer, progress *transferProgress) (contents cache.Contents, err error) {
	reply, err := streamAdmin(ctx, owner, "cache/export?"+query.Encode(), nil)
	if err != nil {
		return contents, err
	}
	defer reply.Body.Close()
	text, err := url.QueryUnescape(reply.Header.Get(proxy.ContentsHeader))
	if err := cmp.Or(err, json.Unmarshal([]byte(text), &contents)); err != nil {
		return contents, fmt.Errorf("the proxy's reply is no export: %w", err)
	}
	progress.begin(contents.Bytes)
	n, err := io.CopyBuffer(io.MultiWriter(out, progress), reply.Body, make([]byte, transferBufferBytes))
	if _, local := errors.AsType[*os.PathError](err); err != nil && !local && ctx.Err() == nil {
		err = fmt.Errorf("the export broke off after %s of %s: the proxy has stopped, or a block was damaged or purged, as its log says; export again", size(n), size(contents.Bytes))
	}
	return contents, err
}

// output is where an export goes. A plain file gets its name only once it is whole.
type output struct {
	*os.File
	name string // empty for a pipe or a device
}

func createOutput(path string) (out output, err error) {
	if target, err := filepath.EvalSymlinks(path); err == nil && path != "-" {
		path = target
	}
	info, missing := os.Stat(path)
	stdout, _ := os.Stdout.Stat() // without it, nothing is the same file
	switch {
	case path == "-" || missing == nil && os.SameFile(info, stdout):
		out.File = os.Stdout
	case missing == nil && info.IsDir():
		return out, fmt.Errorf("%s is a folder; name a file in it", path)
	case missing == nil && !info.Mode().IsRegular():
		out.File, err = os.OpenFile(path, os.O_WRONLY, 0)
	default:
		out.name = path
		if out.File, err = os.CreateTemp(filepath.Dir(path), "."+filepath.Base(path)+".*"+portable.UnfinishedSuffix); err != nil {
			return out, fmt.Errorf("%s cannot be written: %w", path, errors.Unwrap(err))
		}
	}
	if err == nil && isTerminal(out.File) {
		return out, errors.New("an export is binary data, and this is a terminal; name a FILE or send it down a pipe, and leave out ssh's -t")
	}
	return out, err
}

func (o output) finish() error {
	if o.name == "" {
		return nil
	}
	if err := errors.Join(o.Sync(), o.Close()); err != nil {
		return err
	}
	return portable.Rename(o.Name(), o.name)
}

// discard does nothing to a file that has been finished.
func (o output) discard() {
	if o.name != "" {
		o.Close()
		os.Remove(o.Name())
	}
}
