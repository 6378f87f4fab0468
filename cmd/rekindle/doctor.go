package main

import (
	"cmp"
	"fmt"
	"io"
	"log/slog"
	"slices"

	"github.com/spf13/cobra"

	"rekindle/backend"
	"rekindle/cache"
	"rekindle/internal/config"
	"rekindle/proxy"
	"rekindle/proxy/admin"
)

func newDoctorCommand() *cobra.Command {
	flags := sourceFlags{mayLackBackends: true} // then it asks about those of the running proxy
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Prove a save and a restore on each backend, or name what is missing",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			c, err := flags.load()
			if err != nil {
				return err
			}
			findings, err := withStore(cmd.Context(), c, "doctor", func(store *cache.Store, log *slog.Logger) ([]admin.Finding, error) {
				opts := proxyOptions(c, store, log)
				opts.Prewarm, opts.Recompute, opts.NoAdopt = false, false, true
				for _, k := range c.Keys { // it listens nowhere, and only their tenants matter
					opts.Keys = append(opts.Keys, proxy.Key{Tenant: k.Tenant, Token: opts.ControlToken})
				}
				p := proxy.New(opts)
				defer p.Close(cmd.Context())
				return p.Admin().Doctor(cmd.Context()), nil
			})
			if err != nil {
				return err
			}
			findings = findingsFor(c, findings)
			if len(findings) == 0 {
				return errNoBackend
			}
			if asJSON {
				err = printJSON(cmd.OutOrStdout(), map[string]any{"backends": findings})
			} else {
				printFindings(cmd.OutOrStdout(), findings)
			}
			for _, f := range findings {
				if !f.OK {
					return fmt.Errorf("%s: %s", f.Backend, printable(f.Problem))
				}
			}
			return err
		},
	}
	flags.addTo(cmd)
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

// findingsFor answers for the backends that were asked about: a running proxy checks its own.
func findingsFor(c config.Config, found []admin.Finding) (findings []admin.Finding) {
	if len(c.Backends) == 0 {
		return found
	}
	for _, b := range backend.Distinguish(c.Backends) {
		name := b.Name()
		f := admin.Finding{Backend: name, Problem: fmt.Sprintf("the proxy that is using %s does not have this backend; reload or stop it, or give another --cache-dir", c.Cache.Dir)}
		if at := slices.IndexFunc(found, func(f admin.Finding) bool { return f.Backend == name }); at >= 0 {
			f = found[at]
		}
		findings = append(findings, f)
	}
	return findings
}

func printFindings(w io.Writer, findings []admin.Finding) {
	for _, f := range findings {
		verdict := "ok"
		if !f.OK {
			verdict, f.Details = "FAILED", append(f.Details, f.Problem)
		}
		fmt.Fprintf(w, "%s (%s): %s\n", f.Backend, cmp.Or(f.Kind, "kind unknown"), verdict)
		for _, detail := range f.Details {
			fmt.Fprintf(w, "  %s\n", printable(detail))
		}
	}
}
