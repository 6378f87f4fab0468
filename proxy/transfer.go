package proxy

import (
	"encoding/json"
	"errors"
	"net/http"
	"net/url"
	"strconv"

	"github.com/labstack/echo/v4"

	"rekindle/cache"
	"rekindle/proxy/admin"
	"rekindle/proxy/wire"
)

// ContentsHeader comes with an export, and has its cache.Contents as JSON that is escaped like a query.
const ContentsHeader = "X-Rekindle-Contents"

// UnverifiedCode is the error's code for cache.ErrUnverified.
const UnverifiedCode = "import_unverified"

// export serves /admin/cache/export. A failure midway leaves the reply shorter than its Content-Length.
func (p *Proxy) export(c echo.Context) (any, error) {
	ctx := c.Request().Context()
	what, err := admin.ParseExport(c.QueryParams())
	if err != nil {
		return nil, err
	}
	file, err := p.admin.Export(ctx, what, p.keys.Load().tenants())
	if err != nil {
		return nil, err
	}
	defer file.Close()
	contents, _ := json.Marshal(file.Contents) // plain data
	header := c.Response().Header()
	header.Set(ContentsHeader, url.QueryEscape(string(contents)))
	header.Set(echo.HeaderContentType, echo.MIMEOctetStream)
	header.Set(echo.HeaderContentLength, strconv.FormatInt(file.Bytes, 10))
	if err := file.Write(ctx, c.Response()); err != nil {
		if ctx.Err() == nil {
			p.options().Log.Warn("an export broke off", "cause", err)
		}
		breakConnection()
	}
	return nil, nil
}

// importFile serves /admin/cache/import. The body is streamed, so max_body does not bound it.
func (p *Proxy) importFile(c echo.Context) (any, error) {
	// A query that cannot be read must not pass for one without a tenant.
	query, err := url.ParseQuery(c.QueryString())
	if err != nil {
		return nil, wire.Error{Status: http.StatusBadRequest, Code: "invalid_value", Message: "The query cannot be read: " + err.Error()}
	}
	opts, err := admin.ParseImport(query)
	if err != nil {
		return nil, err
	}
	result, err := p.admin.Import(c.Request().Context(), c.Request().Body, opts, p.keys.Load().tenants())
	switch {
	case errors.Is(err, cache.ErrUnverified):
		return nil, wire.Error{Status: http.StatusUnprocessableEntity, Code: UnverifiedCode, Message: err.Error()}
	case errors.Is(err, cache.ErrRefused):
		return nil, wire.Error{Status: http.StatusUnprocessableEntity, Code: "import_refused", Message: err.Error()}
	case err != nil && !errors.Is(err, admin.ErrBadOrder):
		return nil, wire.Error{Status: http.StatusInternalServerError, Code: "import_failed", Message: err.Error()}
	}
	return result, err
}
