package proxy

import (
	"crypto/sha256"
	"crypto/subtle"
	"net/http"
	"strings"

	"github.com/labstack/echo/v4"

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
}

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
		who, ok := p.keys.Load().identify(c.Request().Header)
		if !ok {
			return wire.Error{Status: http.StatusUnauthorized, Code: "invalid_api_key", Message: "Send one of rekindle's keys, as a Bearer token or in x-api-key."}
		}
		return handle(c, who)
	}
}
