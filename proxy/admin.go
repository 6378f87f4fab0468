package proxy

import (
	"errors"
	"net/http"
	"net/url"

	"github.com/labstack/echo/v4"

	"rekindle/cache"
	"rekindle/proxy/admin"
	"rekindle/proxy/wire"
)

// Admin operates the proxy's store.
func (p *Proxy) Admin() *admin.Admin { return p.admin }

func (p *Proxy) addAdminRoutes(prefix string) {
	post := func(path string, do func(echo.Context) (any, error)) {
		p.echo.POST(prefix+"/admin/"+path, p.keyed(func(c echo.Context, who caller) error {
			if !who.admin && (!who.local || c.Request().Header.Get("Origin") != "") {
				return wire.Error{Status: http.StatusForbidden, Code: "admin_only", Message: "This needs an admin key or, where no keys are set, a request from this machine."}
			}
			result, err := do(c)
			switch {
			case errors.Is(err, admin.ErrBadSelection):
				return wire.Error{Status: http.StatusBadRequest, Code: "unknown_parameter", Message: err.Error()}
			case errors.Is(err, admin.ErrBadOrder):
				return wire.Error{Status: http.StatusBadRequest, Code: "invalid_value", Message: err.Error()}
			case errors.Is(err, cache.ErrRefused):
				return wire.Error{Status: http.StatusNotFound, Code: "not_in_store", Message: err.Error()}
			case err != nil || c.Response().Committed:
				return err
			}
			return c.JSON(http.StatusOK, result)
		}))
	}
	post("doctor", func(c echo.Context) (any, error) { return p.admin.Doctor(c.Request().Context()), nil })
	post("forget", func(c echo.Context) (any, error) { return struct{}{}, p.pool.Forget(c.Request().Context()) })
	post("cache/ls", func(c echo.Context) (any, error) { return p.admin.List(c.Request().Context()) })
	post("cache/warm", p.warm)
	post("cache/export", p.export)
	post("cache/import", p.importFile)
	post("cache/unpin", func(c echo.Context) (any, error) { return p.admin.Unpin(c.Request().Context(), c.QueryParam("name")) })
	post("cache/verify", func(c echo.Context) (any, error) { return p.admin.Verify(c.Request().Context()) })
	post("cache/compact", func(c echo.Context) (any, error) { return p.admin.Compact(c.Request().Context()) })
	post("cache/purge", func(c echo.Context) (any, error) {
		// A query that cannot be read must not pass for none, which purges everything.
		selection, err := url.ParseQuery(c.QueryString())
		if err != nil || len(selection) == 0 && c.QueryString() != "" {
			return nil, admin.ErrBadSelection
		}
		return p.admin.Purge(c.Request().Context(), selection)
	})
}
