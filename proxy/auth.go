package proxy

import (
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"net/http"
	"slices"
	"strings"

	"github.com/labstack/echo/v4"

	"rekindle/proxy/admin"
	"rekindle/proxy/wire"
)

// Key lets the holder of a token act as a tenant. An admin also sees every tenant, and may use /admin.
type Key struct {
	Tenant string
	Token  string
	Admin  bool
}

// caller is who sent a request.
type caller struct {
	tenant string
	admin  bool
	// keyed means that the request's credentials were for rekindle, and must go no further.
	keyed bool
	// local means that it has no key, and is a program on this machine.
	local bool
	// page means that it has no key, and is a web page that cors_origins does not list.
	page bool
}

// readsText reports whether the caller may have text that could quote a prompt. With a key, it sees only its own requests anyway.
func (c caller) readsText() bool { return c.keyed || c.local }

// sees is the tenant whose figures the caller gets, or nil for all.
func (c caller) sees() *string {
	if c.admin || !c.keyed {
		return nil
	}
	return &c.tenant
}

type keyring struct {
	required bool
	digests  [][sha256.Size]byte // of equal length whatever the token's, so comparing leaks nothing
	callers  []caller
}

func newKeyring(keys []Key, controlToken string) *keyring {
	ring := &keyring{required: len(keys) > 0}
	for _, k := range append([]Key{{Token: controlToken, Admin: true}}, keys...) {
		if token := strings.TrimSpace(k.Token); token != "" { // a header cannot carry outer spaces
			ring.digests = append(ring.digests, sha256.Sum256([]byte(token)))
			ring.callers = append(ring.callers, caller{tenant: k.Tenant, admin: k.Admin, keyed: true})
		}
	}
	return ring
}

func (k *keyring) tenants() (t admin.Tenants) {
	for _, who := range k.callers {
		if who.tenant != "" && !slices.Contains(t.Names, who.tenant) {
			t.Names = append(t.Names, who.tenant)
		}
	}
	return t
}

func (k *keyring) identify(h http.Header) (who caller, ok bool) {
	scheme, bearer, _ := strings.Cut(h.Get("Authorization"), " ")
	if !strings.EqualFold(scheme, "Bearer") {
		bearer = ""
	}
	for _, token := range []string{strings.TrimSpace(bearer), h.Get("X-Api-Key")} {
		if token == "" || ok {
			continue
		}
		digest := sha256.Sum256([]byte(token))
		for i := range k.digests {
			if subtle.ConstantTimeCompare(digest[:], k.digests[i][:]) == 1 {
				who, ok = k.callers[i], true
			}
		}
	}
	return who, ok || !k.required
}

// keyed wraps a handler that needs a key if any is set.
func (p *Proxy) keyed(handle func(echo.Context, caller) error) echo.HandlerFunc {
	return func(c echo.Context) error {
		r := c.Request()
		if guestOf(r) != "" && !IsOwnRoute(r.URL.Path) { // its run has checked the engine's key
			return handle(c, caller{})
		}
		who, ok := p.keys.Load().identify(r.Header)
		if !ok {
			return wire.Error{Status: http.StatusUnauthorized, Code: "invalid_api_key", Message: "Send one of rekindle's keys, as a Bearer token or in x-api-key."}
		}
		if !who.keyed {
			configured := len(p.options().CORSOrigins) > 0
			listed := configured && c.Response().Header().Get(echo.HeaderAccessControlAllowOrigin) != ""
			who.local, who.page = fromThisMachine(r), fromForeignPage(r) && !listed
			if who.page && configured && r.Header.Get("Origin") != "" {
				return wire.Error{Status: http.StatusForbidden, Code: "origin_not_allowed", Message: "This page's origin is not under cors_origins in rekindle's config."}
			}
		}
		return p.tell(who, handle(c, who))
	}
}

// tell gives an error as its caller may see it. What a tenant is not told goes to the log.
func (p *Proxy) tell(who caller, err error) error {
	e, ours := errors.AsType[wire.Error](err)
	if !ours || e.ForTenant == "" || who.sees() == nil {
		return err
	}
	p.log.Warn("a tenant's request was refused", "tenant", who.tenant, "why", e.Message)
	e.Message = e.ForTenant
	return e
}

// ownPage wraps a handler of rekindle's own figures, which no other site may read.
func (p *Proxy) ownPage(handle func(echo.Context, caller) error) echo.HandlerFunc {
	return p.keyed(func(c echo.Context, who caller) error {
		if !who.keyed && underForeignName(c.Request()) {
			return wire.Error{Status: http.StatusForbidden, Code: "foreign_host", Message: "With no keys set, rekindle shows its figures only under " +
				"an address or a local name, such as localhost. To read them under this name, add a [[key]] to its config."}
		}
		c.Response().Header().Set("Cache-Control", "no-store")
		return handle(c, who)
	})
}
