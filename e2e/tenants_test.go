//go:build e2e

package e2e

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench/rig"
	"rekindle/bench/rig/rigtest"
)

func keyOf(tenant string) string { return "secret-" + tenant }

// withTenants adds a key for each tenant, and an admin's that comes from the environment.
func withTenants(options rig.Options, tenants ...string) rig.Options {
	keys := []map[string]any{{"admin": true, "token_env": "ADMIN_KEY"}}
	for _, tenant := range tenants {
		keys = append(keys, map[string]any{"tenant": tenant, "token": keyOf(tenant), "quota": "100MiB"})
	}
	options.Settings, options.APIKey, options.Env = map[string]any{"key": keys}, keyOf("admin"), []string{"ADMIN_KEY=" + keyOf("admin")}
	return options
}

func statsAs(t *testing.T, r *rig.Rig, key string) gjson.Result {
	t.Helper()
	client := backend.NewClient(r.URL, key)
	defer client.Close()
	raw, err := client.Get(t.Context(), "/stats")
	must(t, err)
	return gjson.ParseBytes(raw)
}

var bodyByAPI = map[string]string{
	"/v1/chat/completions": `{"max_tokens":4,"temperature":0,"messages":[{"role":"user","content":%q}]}`,
	"/v1/completions":      `{"max_tokens":4,"temperature":0,"prompt":%q}`,
	"/v1/responses":        `{"max_output_tokens":4,"temperature":0,"input":%q}`,
	"/v1/messages":         `{"max_tokens":4,"temperature":0,"messages":[{"role":"user","content":%q}]}`,
}

// cachedFor sends a prompt as a tenant, and returns the count of cached tokens in the reply.
func cachedFor(t *testing.T, r *rig.Rig, tenant, api, prompt string) int64 {
	t.Helper()
	client := backend.NewClient(r.URL, keyOf(tenant))
	defer client.Close()
	reply, err := client.Post(t.Context(), api, fmt.Appendf(nil, bodyByAPI[api], prompt))
	must(t, err)
	count := gjson.GetBytes(reply, "usage.[prompt_tokens_details.cached_tokens,input_tokens_details.cached_tokens,cache_read_input_tokens].0")
	if recorded := statsAs(t, r, keyOf(tenant)).Get("recent.0.cached_tokens"); !count.Exists() || recorded.Int() != count.Int() {
		t.Errorf("/stats has %s cached tokens, and the reply is %s", recorded, reply)
	}
	return count.Int()
}

func TestASecondTenantGetsNoCachedTokensFromTheFirstsPrompt(t *testing.T) {
	const tokens = 150
	for name, flags := range map[string][]string{"default slots": nil, "one slot": {"-np", "1"}} {
		t.Run(name, func(t *testing.T) {
			// A stranger has never sent anything, so that not even the template's opening is its own.
			tenants := []string{"first"}
			for api := range bodyByAPI {
				tenants = append(tenants, "early"+api, "late"+api)
			}
			r := start(t, withTenants(rig.Options{Backends: []backend.Config{enginetest.LlamaCpp(t, "dense-a.gguf", flags...)}, Prewarm: true}, tenants...))
			promptFor := func(api string) string { return tinyText(uint64(len(api))+uint64(api[len(api)-2]), tokens) }
			check := func(api, stranger string) {
				if got := cachedFor(t, r, stranger, api, promptFor(api)); got != 0 {
					t.Errorf("%s got %d cached tokens from another tenant", stranger, got)
				}
				for _, tenant := range []string{"first", stranger} {
					if got := cachedFor(t, r, tenant, api, promptFor(api)); got < tokens-1 {
						t.Errorf("on %s, %s got only %d cached tokens of its own", api, tenant, got)
					}
				}
			}
			for _, api := range []string{"/v1/messages", "/v1/chat/completions", "/v1/completions", "/v1/responses"} {
				cachedFor(t, r, "first", api, promptFor(api))
				check(api, "early"+api)
			}
			crash(t, r)
			for api := range bodyByAPI {
				check(api, "late"+api)
			}
			if wantNoCacheTrouble(t, r); strings.Contains(r.Log(), "secret-") {
				t.Error("a key is in the log")
			}
		})
	}
}

func TestTenantsShareNothingOnAnEngineThatHidesItsSlots(t *testing.T) {
	r := start(t, withTenants(rig.Options{Backends: []backend.Config{enginetest.LlamaCpp(t, "dense-a.gguf", "--no-slots")}}, "first", "second"))
	for api := range bodyByAPI {
		cachedFor(t, r, "first", api, tinyText(1, 150))
		if got := cachedFor(t, r, "second", api, tinyText(1, 150)); got != 0 {
			t.Errorf("on %s, the second got %d cached tokens", api, got)
		}
	}
}

func TestAPlainServerThatIgnoresTheSaltServesOnlyItsFirstTenant(t *testing.T) {
	const api = "/v1/chat/completions"
	plain := enginetest.LlamaCpp(t, "dense-a.gguf")
	plain.Kind = "openai"
	r := start(t, withTenants(rig.Options{Backends: []backend.Config{plain}}, "first", "second"))
	cachedFor(t, r, "first", api, tinyText(1, 150))
	second := backend.NewClient(r.URL, keyOf("second"))
	defer second.Close()
	_, err := second.Post(t.Context(), api, fmt.Appendf(nil, bodyByAPI[api], tinyText(1, 150)))
	if err == nil || !strings.Contains(backend.Unredacted(err), "403") || !strings.Contains(r.Log(), "under another cache_salt") {
		t.Errorf("the second tenant got %v", err)
	}
	wantRefusal(t, "tenants_share_cache", "doctor", "--config", r.ConfigPath)
}

func TestATenantsKVGoesWhenPurgedOrExpired(t *testing.T) {
	const api = "/v1/completions"
	r := start(t, withTenants(rig.Options{Backends: []backend.Config{enginetest.LlamaCpp(t, "dense-a.gguf")}}, "kept", "purged"))
	prompt := tinyText(1, 150)
	diskUse := func(tenant string) int64 { return statsAs(t, r, keyOf(tenant)).Get("cache.bytes").Int() }
	for _, tenant := range []string{"purged", "kept"} { // an engine's first tenant is noted apart
		cachedFor(t, r, tenant, api, prompt)
	}
	must(t, r.Settle(t.Context()))
	if own := statsAs(t, r, keyOf("purged")).Get("cache"); own.Get("bytes").Int() == 0 || own.Get("max_bytes").Int() != 100<<20 {
		t.Errorf("the tenant's share is %s", own)
	}

	_, err := runCommand(t, "cache", "purge", "--tenant", "purged", "--config", r.ConfigPath)
	must(t, err)
	if history, err := os.ReadFile(filepath.Join(r.StoreDir, "history.db")); err != nil || bytes.Contains(history, []byte("purged")) {
		t.Errorf("history.db has the tenant's name, or %v", err)
	}
	must(t, r.Forget(t.Context()))
	must(t, r.Settle(t.Context()))
	if used, lost, kept := diskUse("purged"), cachedFor(t, r, "purged", api, prompt), cachedFor(t, r, "kept", api, prompt); used != 0 || lost != 0 || kept != 149 {
		t.Errorf("the purged tenant has %d bytes and %d cached tokens; the other has %d tokens", used, lost, kept)
	}

	crash(t, r, func() { r.Settings["cache"] = map[string]any{"max_age": "1s"} })
	until(t, func() bool {
		return statsAs(t, r, keyOf("kept")).Get("cache.max_bytes").Int() > 0 && diskUse("kept") == 0
	})
	if got := cachedFor(t, r, "kept", api, prompt); got != 0 {
		t.Errorf("an expired prompt had %d cached tokens", got)
	}
}

// writeCertificate returns a client that trusts only the new certificate.
func writeCertificate(t *testing.T, certPath, keyPath string) *http.Client {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must(t, err)
	template := &x509.Certificate{IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, NotAfter: time.Now().Add(time.Hour)}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	must(t, err)
	private, err := x509.MarshalPKCS8PrivateKey(key)
	must(t, err)
	certPEM, trusted := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), x509.NewCertPool()
	must(t, os.WriteFile(certPath, certPEM, 0o600))
	must(t, os.WriteFile(keyPath, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private}), 0o600))
	trusted.AppendCertsFromPEM(certPEM)
	return &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: trusted}, DisableKeepAlives: true}}
}

func TestSIGHUPReloadsBackendsKeysAndTheCertificateDuringAStream(t *testing.T) {
	released := make(chan struct{})
	fake := func(name string, held <-chan struct{}) string {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Method != http.MethodPost {
				return
			}
			_, _ = io.Copy(io.Discard, r.Body)
			w.Header().Set("Content-Type", "text/event-stream")
			fmt.Fprintf(w, "data: {\"choices\":[{\"text\":%q}]}\n\n", name)
			w.(http.Flusher).Flush()
			if held != nil {
				select {
				case <-held:
				case <-r.Context().Done():
				}
			}
			fmt.Fprint(w, "data: [DONE]\n\n")
		}))
		t.Cleanup(server.Close)
		return server.URL
	}
	oldEngine, newEngine := fake("old engine", released), fake("new engine", nil)
	certPath, keyPath := filepath.Join(t.TempDir(), "cert.pem"), filepath.Join(t.TempDir(), "key.pem")
	client := writeCertificate(t, certPath, keyPath)
	options := withTenants(rig.Options{Binary: rigtest.Binary, Backends: []backend.Config{{URL: oldEngine, Kind: "openai"}}}, "leaver")
	options.Settings["tls_cert"], options.Settings["tls_key"] = certPath, keyPath
	r, err := rig.New(options)
	must(t, err)
	defer r.Close()
	must(t, r.StartProxy())
	logged := func(text string) { until(t, func() bool { return strings.Contains(r.Log(), text) }) }
	logged("listening")

	ask := func(tenant string) *http.Response {
		req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "https"+strings.TrimPrefix(r.URL, "http")+"/v1/completions", strings.NewReader(`{"prompt":"x","stream":true}`))
		must(t, err)
		req.Header.Set("X-Api-Key", keyOf(tenant))
		resp, err := client.Do(req)
		must(t, err)
		return resp
	}
	wantReply := func(resp *http.Response, parts ...string) {
		t.Helper()
		defer resp.Body.Close()
		text, err := io.ReadAll(resp.Body)
		for _, part := range parts {
			if err != nil || !bytes.Contains(text, []byte(part)) {
				t.Errorf("got %q and %v, want %q", text, err, part)
			}
		}
	}
	reload := func(config string) {
		must(t, os.WriteFile(r.ConfigPath, []byte(config), 0o600))
		must(t, syscall.Kill(r.Proxy().PID(), syscall.SIGHUP))
	}
	stream := ask("leaver")
	config, err := os.ReadFile(r.ConfigPath)
	must(t, err)
	client = writeCertificate(t, certPath, keyPath)
	reload(strings.NewReplacer(oldEngine, newEngine, "leaver", "joiner").Replace(string(config)))
	logged("reloaded backends and keys")
	wantReply(ask("joiner"), "new engine", "[DONE]")
	wantReply(ask("leaver"), "invalid_api_key")

	reload("record = 'trace'\n" + strings.NewReplacer(oldEngine, newEngine, "leaver", "joiner").Replace(string(config)))
	logged(`until a restart" key=record`)

	reload("[[key]]\ntenant = 'a'\ntoken = secret-unquoted\n")
	logged("the old one stays")
	wantReply(ask("joiner"), "new engine", "[DONE]")
	close(released)
	if wantReply(stream, "old engine", "[DONE]"); strings.Contains(r.Log(), "secret-") {
		t.Errorf("a key is in the log: %s", r.Log())
	}
}
