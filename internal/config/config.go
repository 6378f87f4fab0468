// Package config reads and checks the config file, and says which of its changes need a restart.
package config

import (
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"rekindle/backend"
	"rekindle/backend/plugin"
	"rekindle/cache"
	"rekindle/cache/evict"
	"rekindle/proxy"
	"rekindle/proxy/wire"
)

// Config is the config file. config.toml explains every key. A running proxy takes up the fields that are tagged `reload`.
type Config struct {
	Listen       string   `toml:"listen"`
	TLSCert      string   `toml:"tls_cert" reload:"yes"`
	TLSKey       string   `toml:"tls_key" reload:"yes"`
	MaxBody      ByteSize `toml:"max_body" reload:"yes"`
	StartTimeout Duration `toml:"start_timeout" reload:"yes"`
	KeepAlive    Duration `toml:"keep_alive" reload:"yes"`
	Routes       []string `toml:"routes"`
	Record       string   `toml:"record"`

	KeepResponses    ByteSize `toml:"keep_responses"`
	MaxRequestMemory ByteSize `toml:"max_request_memory" reload:"yes"`
	CORSOrigins      []string `toml:"cors_origins" reload:"yes"`

	Cache     Cache            `toml:"cache"`
	Shared    Shared           `toml:"shared"`
	Stabilise wire.Stabilisers `toml:"stabilise" reload:"yes"`
	Backends  []backend.Config `toml:"backend" reload:"yes"`
	Plugins   plugin.Config    `toml:"plugins"`
	Keys      []Key            `toml:"key" reload:"yes"`
}

// Cache is the [cache] table.
type Cache struct {
	Dir            string    `toml:"dir"`
	MaxSize        ByteSize  `toml:"max_size"`              // 0 leaves it to the store
	MinFree        *ByteSize `toml:"min_free" reload:"yes"` // nil leaves it to the store
	MaxAge         Duration  `toml:"max_age"`
	Persist        bool      `toml:"persist"`
	Prewarm        bool      `toml:"prewarm"`
	Recompute      *bool     `toml:"recompute"` // nil is as Prewarm
	Eviction       string    `toml:"eviction"`
	MaxDailyWrites ByteSize  `toml:"max_daily_writes" reload:"yes"`

	PrefillNextTurn bool `toml:"prefill_next_turn" reload:"yes"`
}

// Recomputes reports whether KV that no longer fits is computed again.
func (c Cache) Recomputes() bool {
	if c.Recompute == nil {
		return c.Prewarm
	}
	return *c.Recompute
}

// StoreMinFree is the value for cache.Options, to which 0 is the default.
func (c Cache) StoreMinFree() int64 {
	if c.MinFree == nil {
		return 0
	}
	return max(int64(*c.MinFree), 1)
}

// Key is one [[key]] table.
type Key struct {
	Tenant   string   `toml:"tenant"`
	Token    string   `toml:"token"`
	TokenEnv string   `toml:"token_env"`
	Admin    bool     `toml:"admin"`
	Quota    ByteSize `toml:"quota"`
}

// Default is the config of an empty file, with no path resolved yet.
func Default() Config {
	return Config{
		Listen: "127.0.0.1:8080", MaxBody: proxy.DefaultMaxBody, MaxRequestMemory: proxy.DefaultMaxRequestMemory,
		StartTimeout: Duration{proxy.DefaultStartTimeout}, KeepAlive: Duration{proxy.DefaultKeepAlive},
		Stabilise: wire.Stabilisers{DropBillingHeader: true},
		Cache:     Cache{Persist: true, Prewarm: true, PrefillNextTurn: true, Eviction: evict.Standard},
	}
}

// OrHere falls back on a config.toml in the working directory.
func OrHere(path string) string {
	const here = "config.toml"
	if _, err := os.Stat(here); path == "" && err == nil {
		return here
	}
	return path
}

// Load reads and checks a config file. With no path it gives the defaults. kinds are those that a backend may have.
func Load(path string, kinds []string) (Config, error) {
	c := Default()
	file := &tomlFile{}
	var err error
	if path != "" {
		if file, err = readTOML(path, &c); err != nil {
			return c, err
		}
	}
	if err := c.Check(kinds); err != nil {
		return c, file.locate(err)
	}
	return c, c.ResolvePaths()
}

// Check refuses values that make no sense, and tidies the spelling of some.
func (c *Config) Check(kinds []string) error {
	if err := checkListen(c.Listen); err != nil {
		return badValue("listen", "%v", err)
	}
	switch {
	case c.TLSCert == "" && c.TLSKey != "":
		return badValue("tls_key", "needs tls_cert beside it")
	case c.TLSCert != "" && c.TLSKey == "":
		return badValue("tls_cert", "needs tls_key beside it")
	case c.MaxBody < 1<<10 || c.MaxBody > 2<<30:
		return badValue("max_body", "must be between 1KiB and 2GiB")
	case c.MaxRequestMemory < 16<<20:
		return badValue("max_request_memory", `must be at least 16MiB; write a size with its unit, such as "2GiB"`)
	case c.Shared.MaxSize != 0 && c.Shared.MaxSize < minShare:
		return tooSmall("shared.max_size", c.Shared.MaxSize)
	case c.StartTimeout.Duration == 0:
		return badValue("start_timeout", "must be longer than 0")
	case c.KeepResponses != 0 && c.KeepResponses < 64<<10:
		return badValue("keep_responses", `must be at least 64KiB, or "0B" to keep none`)
	case c.Cache.MaxSize != 0 && c.Cache.MaxSize < cache.MinSize:
		return badValue("cache.max_size", "must be at least 1MiB")
	case c.Cache.MaxDailyWrites != 0 && c.Cache.MaxDailyWrites < minShare:
		return tooSmall("cache.max_daily_writes", c.Cache.MaxDailyWrites)
	case !slices.Contains(evict.Policies(), c.Cache.Eviction):
		return badValue("cache.eviction", "%q is not one of %s", c.Cache.Eviction, strings.Join(evict.Policies(), ", "))
	}
	for _, start := range c.Stabilise.DropLines {
		if strings.TrimSpace(start) == "" || strings.Contains(start, "\n") {
			return badValue("stabilise.drop_lines", `%q begins no line; give a line's first words, such as "Current time:"`, start)
		}
	}
	for i, origin := range c.CORSOrigins {
		// A browser sends an origin in lower case and with no slash at its end, whatever its address bar shows.
		c.CORSOrigins[i] = strings.TrimSuffix(strings.ToLower(strings.TrimSpace(origin)), "/")
		scheme, host, _ := strings.Cut(c.CORSOrigins[i], "://")
		if c.CORSOrigins[i] != "*" && (scheme == "" || host == "" || strings.ContainsAny(host, "/?#, ")) {
			return badValue("cors_origins", `%q is no origin; write one such as "https://chat.example.com", or "*" for all`, origin)
		}
	}
	for _, route := range c.Routes {
		if !strings.HasPrefix(route, "/") || strings.ContainsAny(strings.TrimSuffix(route, "*"), "*:? ") {
			return badValue("routes", `%q is no route; write a path such as "/v1/classify", or "/v1/files/*" for all below one`, route)
		}
	}
	if err := c.Plugins.Validate(); err != nil {
		return badValue("plugins", "%v", err)
	}
	if _, err := c.Shared.Options(); err != nil {
		return err
	}
	return errors.Join(c.checkBackends(kinds), c.checkKeys())
}

// minShare is less than any model's KV for a short prompt. A smaller limit is a number whose unit was forgotten.
const minShare = 64 << 10

func tooSmall(key string, size ByteSize) error {
	return badValue(key, `is %d bytes, which holds no prompt's KV; write its unit, such as "%dMiB", or leave it out for no limit`, size, size)
}

func checkListen(address string) error {
	_, port, err := net.SplitHostPort(address)
	if _, bad := strconv.ParseUint(port, 10, 16); err != nil || bad != nil {
		return fmt.Errorf(`%q is no address; write HOST:PORT, such as "127.0.0.1:8080"`, address)
	}
	return nil
}

// CheckURL refuses what is no engine's URL.
func CheckURL(raw string) error {
	u, err := url.Parse(raw)
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" || u.RawQuery != "" || u.Fragment != "" {
		return errors.New(`is no engine's URL; write one such as "http://127.0.0.1:8000"`)
	}
	return nil
}

// isOwnAddress catches an easy mistake: llama-server's default port is rekindle's too.
func isOwnAddress(engineURL, listen string) bool {
	u, _ := url.Parse(engineURL) // both have been checked
	host, port, _ := net.SplitHostPort(listen)
	local := []string{"", "localhost", "127.0.0.1", "::1", "0.0.0.0", "::"}
	return u.Port() == port && (u.Hostname() == host || slices.Contains(local, host) && slices.Contains(local, u.Hostname()))
}

func (c *Config) checkBackends(kinds []string) error {
	kinds = append([]string{"auto"}, kinds...)
	for i := range c.Backends {
		b := &c.Backends[i]
		key := func(name string) string { return fmt.Sprintf("backend.%d.%s", i, name) }
		if err := CheckURL(b.URL); err != nil {
			return badValue(key("url"), "%v", err)
		}
		b.Kind, b.Group = strings.ToLower(b.Kind), strings.TrimSpace(b.Group)
		switch {
		case isOwnAddress(b.URL, c.Listen):
			return badValue(key("url"), "is rekindle's own address, %s; give the engine another port, or change listen", c.Listen)
		case b.Kind != "" && !slices.Contains(kinds, b.Kind):
			return badValue(key("kind"), "%q is not one of %s", b.Kind, strings.Join(kinds, ", "))
		case b.MaxRequests < 0:
			return badValue(key("max_requests"), "cannot be negative")
		case len(b.Command) > 0 && b.Command[0] == "":
			return badValue(key("command"), "must begin with the program to run")
		}
		if name, problem := checkGrouping(*b, c.Backends[:i]); problem != "" {
			return badValue(key(name), "%s", problem)
		}
	}
	return nil
}

func (c *Config) checkKeys() error {
	seen := map[string]bool{}
	for i, k := range c.Keys {
		key := func(name string) string { return fmt.Sprintf("key.%d.%s", i, name) }
		k.Token = strings.TrimSpace(k.Token)
		switch {
		case k.Quota != 0 && k.Quota < minShare:
			return tooSmall(key("quota"), k.Quota)
		case (k.Token == "") == (k.TokenEnv == ""):
			return badValue(key("token"), "give either token or token_env")
		case k.Tenant == "" && !k.Admin:
			return badValue(key("tenant"), "is missing; name the tenant, or set admin = true")
		case k.Token != "" && seen[k.Token]:
			return badValue(key("token"), "is an earlier key's too; each key needs its own")
		}
		seen[k.Token] = true
	}
	return nil
}

// ProxyKeys reads the tokens that come from the environment. Only serving needs them.
func (c *Config) ProxyKeys() (keys []proxy.Key, err error) {
	for _, k := range c.Keys {
		if k.TokenEnv != "" {
			k.Token = strings.TrimSpace(os.Getenv(k.TokenEnv))
			if k.Token == "" {
				return nil, fmt.Errorf("the environment variable %s, a key's token_env, is not set", k.TokenEnv)
			}
		}
		if slices.ContainsFunc(keys, func(other proxy.Key) bool { return other.Token == k.Token }) {
			return nil, fmt.Errorf("the key of tenant %q has the same token as an earlier one; each key needs its own", k.Tenant)
		}
		keys = append(keys, proxy.Key{Tenant: k.Tenant, Token: k.Token, Admin: k.Admin})
	}
	return keys, nil
}

// Quotas gives each tenant the largest of its keys' quotas.
func (c *Config) Quotas() map[string]int64 {
	quotas := map[string]int64{}
	for _, k := range c.Keys {
		quotas[k.Tenant] = max(quotas[k.Tenant], int64(k.Quota))
	}
	return quotas
}

// ResolvePaths makes directories absolute. Like those in a command, relative ones start from the working directory.
func (c *Config) ResolvePaths() (err error) {
	if c.Cache.Dir == "" {
		c.Cache.Dir = os.Getenv("REKINDLE_STORE")
	}
	if c.Cache.Dir == "" {
		base, err := os.UserCacheDir()
		if err != nil {
			return fmt.Errorf("%w; set cache.dir in a config file, or REKINDLE_STORE", err)
		}
		c.Cache.Dir = filepath.Join(base, "rekindle")
	}
	paths := []*string{&c.Cache.Dir, &c.TLSCert, &c.TLSKey, &c.Record}
	for i := range c.Backends {
		paths = append(paths, &c.Backends[i].SlotDir)
		for j, arg := range c.Backends[i].Command {
			c.Backends[i].Command[j] = expandHome(arg)
		}
	}
	for _, path := range paths {
		if *path != "" && err == nil {
			*path, err = filepath.Abs(expandHome(*path))
		}
	}
	return err
}

func expandHome(path string) string {
	rest, ok := strings.CutPrefix(path, "~/")
	if home, err := os.UserHomeDir(); ok && err == nil {
		return filepath.Join(home, rest)
	}
	return path
}
