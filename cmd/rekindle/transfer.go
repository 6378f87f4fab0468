package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/schollz/progressbar/v3"
	"github.com/spf13/cobra"
	"golang.org/x/term"

	"rekindle/cache"
	"rekindle/internal/config"
	"rekindle/proxy/admin"
)

// This file has what `cache export` and `cache import` share.

const transferBufferBytes = 1 << 20

func oneFile(advice string) cobra.PositionalArgs {
	return func(_ *cobra.Command, args []string) error {
		if len(args) != 1 || args[0] == "" {
			return errors.New(advice)
		}
		return nil
	}
}

// tenants lists those of a config that load has given.
func (f *cacheFlags) tenants(c config.Config) admin.Tenants {
	tenants := admin.Tenants{Unknown: f.path == ""}
	for _, key := range c.Keys {
		if key.Tenant != "" && !slices.Contains(tenants.Names, key.Tenant) {
			tenants.Names = append(tenants.Names, key.Tenant)
		}
	}
	return tenants
}

// untilStopped does not wait long for work after a signal, since it may be stuck on a pipe. To the store that is a kill.
func untilStopped[T any](ctx context.Context, work func() (T, error)) (none T, _ error) {
	var result T
	done := make(chan error, 1)
	go func() {
		var err error
		result, err = work()
		done <- err
	}()
	select {
	case err := <-done:
		if err == nil || ctx.Err() == nil {
			return result, err
		}
	case <-ctx.Done():
		select {
		case err := <-done:
			if err == nil {
				return result, nil
			}
		case <-time.After(2 * time.Second):
		}
	}
	return none, errors.New("stopped before the end")
}

func describeContents(c cache.Contents) string {
	text := fmt.Sprintf("%s tokens of %s (%s)", humanize.Comma(int64(c.Tokens)), printable(strings.Join(c.Models, ", ")), size(c.Bytes))
	if len(c.Pins) > 0 {
		text += ", pinned as " + printable(strings.Join(c.Pins, ", "))
	}
	return text
}

func isTerminal(w any) bool {
	file, ok := w.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// transferProgress counts the bytes that are written to it, and shows them on a terminal.
type transferProgress struct {
	to   io.Writer
	verb string
	bar  atomic.Pointer[progressbar.ProgressBar]
}

func newTransferProgress(to io.Writer, verb string) *transferProgress {
	return &transferProgress{to: to, verb: verb}
}

func (p *transferProgress) begin(total int64) {
	if isTerminal(p.to) {
		p.bar.Store(progressbar.NewOptions64(total, progressbar.OptionSetWriter(p.to), progressbar.OptionSetDescription(p.verb),
			progressbar.OptionSetWidth(20), progressbar.OptionShowBytes(true), progressbar.OptionUseIECUnits(true), progressbar.OptionShowCount(),
			progressbar.OptionClearOnFinish(), progressbar.OptionThrottle(100*time.Millisecond), progressbar.OptionSetRenderBlankState(true)))
	}
}

func (p *transferProgress) Write(b []byte) (int, error) {
	if bar := p.bar.Load(); bar != nil {
		_ = bar.Add(len(b)) // a bar that cannot be drawn stops nothing
	}
	return len(b), nil
}

func (p *transferProgress) clear() {
	if bar := p.bar.Swap(nil); bar != nil {
		_ = bar.Clear() // as in Write
	}
}
