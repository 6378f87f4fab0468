package admin

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"rekindle/cache"
)

// ErrBadOrder is in the error of an export or an import that does not say clearly what to do, or for whom.
var ErrBadOrder = errors.New("bad order")

type badOrder struct{ error }

func (badOrder) Is(target error) bool { return target == ErrBadOrder }

// Tenants are those that have a key.
type Tenants struct {
	Names []string
	// Unknown means that the config has not been read, so that any name may be right.
	Unknown bool
}

// Choose checks whose KV an admin means. Tenants share none, so a prompt that is stored for the wrong one would never hit.
func (t Tenants) Choose(named string) (string, error) {
	switch {
	case slices.Contains(t.Names, named) || named == "" && len(t.Names) == 0 || named != "" && t.Unknown:
		return named, nil
	case named == "" && len(t.Names) == 1:
		return t.Names[0], nil
	case len(t.Names) == 0:
		return "", badOrder{fmt.Errorf("no key has a tenant, so there is no %.200q; leave --tenant out", named)}
	}
	return "", badOrder{fmt.Errorf("tenants share no KV, so name one of them with --tenant: %s", strings.Join(t.Names, ", "))}
}

// tenantFor goes by the tenants that have KV, where the keys are not known.
func (a *Admin) tenantFor(ctx context.Context, tenants Tenants, named string) (string, error) {
	if tenants.Unknown && named == "" {
		holdings, err := a.store.List(ctx)
		if err != nil {
			return "", err
		}
		for _, h := range holdings {
			if h.Tenant == "" {
				return "", nil
			}
			if h.Tenant != cache.DoctorTenant && !slices.Contains(tenants.Names, h.Tenant) {
				tenants.Names = append(tenants.Names, h.Tenant)
			}
		}
	}
	return tenants.Choose(named)
}

// single takes each of these parameters at most once, and no other.
func single(query map[string][]string, names ...string) (values map[string]string, ok bool) {
	values = map[string]string{}
	for name, given := range query {
		if !slices.Contains(names, name) || len(given) != 1 || given[0] == "" {
			return nil, false
		}
		values[name] = given[0]
	}
	return values, true
}

// ParseExport reads what a query names under "pin", "conversation", or "model" and perhaps "tenant".
func ParseExport(query map[string][]string) (cache.Selection, error) {
	values, ok := single(query, "pin", "conversation", "model", "tenant")
	what := cache.Selection{Pin: values["pin"], Conversation: strings.TrimSpace(values["conversation"]), Model: values["model"], Tenant: values["tenant"]}
	if withTenant := what.Tenant != ""; !ok || !withTenant && len(values) != 1 || withTenant && (len(values) != 2 || what.Model == "") {
		return what, badOrder{errors.New("say what to export with one of --pin NAME, --conversation ID and --model NAME; only --model takes a --tenant")}
	}
	return what, nil
}

// Export readies a file, which must be closed.
func (a *Admin) Export(ctx context.Context, what cache.Selection, tenants Tenants) (_ *cache.Export, err error) {
	if what.Model != "" {
		if what.Tenant, err = a.tenantFor(ctx, tenants, what.Tenant); err != nil {
			return nil, err
		}
	}
	if a.running != nil && what.Pin == "" { // the latest turn may not be stored yet
		settling, cancel := context.WithTimeout(ctx, 10*time.Second)
		defer cancel()
		a.running.Pool.AwaitSaves(settling)
	}
	return a.store.Export(ctx, what)
}

// ParseImport reads a query's "tenant" and "pin", and "verified", with which the sender says that it has checked the whole file.
func ParseImport(query map[string][]string) (cache.ImportOptions, error) {
	values, ok := single(query, "pin", "tenant", "verified")
	opts := cache.ImportOptions{Tenant: values["tenant"], Pin: values["pin"], Verified: values["verified"] == "true"}
	if !ok {
		return opts, badOrder{errors.New("an import takes at most one --pin NAME and one --tenant NAME, and neither may be empty")}
	}
	if err := cache.CheckPinName(opts.Pin); opts.Pin != "" && err != nil {
		return opts, badOrder{errors.New(err.Error())}
	}
	return opts, nil
}

// Import stores a file that Export made, for the tenant that opts names.
func (a *Admin) Import(ctx context.Context, file io.Reader, opts cache.ImportOptions, tenants Tenants) (result cache.Imported, err error) {
	if a.running != nil && !a.running.Persist {
		return result, badOrder{errors.New("cache.persist is off, so nothing can be stored; turn it on and restart the proxy")}
	}
	if opts.Tenant, err = a.tenantFor(ctx, tenants, opts.Tenant); err != nil {
		return result, err
	}
	defer a.census.forget()
	return a.store.Import(ctx, file, opts)
}
