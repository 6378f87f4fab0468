package proxy

import (
	"net/http"

	"github.com/labstack/echo/v4"

	"rekindle/proxy/wire"
)

func (p *Proxy) addAdminRoutes(prefix string) {
	store := p.store
	post := func(path string, do func(echo.Context) (any, error)) {
		p.echo.POST(prefix+"/admin/"+path, p.keyed(func(c echo.Context, who caller) error {
			if !who.admin && (!who.local || c.Request().Header.Get("Origin") != "") {
				return wire.Error{Status: http.StatusForbidden, Code: "admin_only", Message: "This needs an admin key or, where no keys are set, a request from this machine."}
			}
			result, err := do(c)
			if err != nil {
				return err
			}
			return c.JSON(http.StatusOK, result)
		}))
	}
	post("doctor", func(c echo.Context) (any, error) { return p.Doctor(c.Request().Context()), nil })
	post("forget", func(c echo.Context) (any, error) { return struct{}{}, p.pool.Forget(c.Request().Context()) })
	post("cache/ls", func(c echo.Context) (any, error) { return p.list(c.Request().Context()) })
	post("cache/warm", p.warm)
	post("cache/unpin", func(c echo.Context) (any, error) { return p.unpin(c.Request().Context(), c.QueryParam("name")) })
	post("cache/verify", func(c echo.Context) (any, error) { return store.Verify(c.Request().Context()) })
	post("cache/compact", func(c echo.Context) (any, error) {
		return p.resize(func() error { return store.Compact(c.Request().Context()) })
	})
	post("cache/purge", func(c echo.Context) (any, error) {
		return p.purge(c.Request().Context(), c.QueryString())
	})
}

// Resize is the result of a purge or a compaction.
type Resize struct {
	BytesBefore int64 `json:"bytes_before"`
	BytesAfter  int64 `json:"bytes_after"`
}

func (p *Proxy) resize(do func() error) (Resize, error) {
	before := p.store.Counters().Bytes
	err := do()
	return Resize{before, p.store.Counters().Bytes}, err
}
