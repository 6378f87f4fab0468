package main

import (
	"cmp"
	"log/slog"
	"reflect"
	"strings"

	"rekindle/cache"
	"rekindle/proxy"
)

// reloader applies the config file to a running proxy.
type reloader struct {
	flags       *sourceFlags
	inEffect    config // as far as the keys go that fixedAtStart keeps
	proxy       *proxy.Proxy
	store       *cache.Store
	certificate *certificateFiles
	log         *slog.Logger
}

// reload changes nothing if it fails.
func (r *reloader) reload() ([]proxy.Key, error) {
	c, err := r.flags.load()
	if err != nil {
		return nil, err
	}
	opts := proxyOptions(c, r.store, r.log)
	opts.Keys, err = c.proxyKeys()
	if err == nil {
		err = r.certificate.reload(c)
	}
	if err != nil {
		return nil, err
	}
	r.proxy.Update(opts)
	r.store.SetQuotas(c.quotas())
	r.store.SetMaxDailyWrites(int64(c.Cache.MaxDailyWrites))
	r.store.SetMinFree(c.Cache.minFree())
	if r.store.SetMaxSize(int64(c.Cache.MaxSize)) {
		r.inEffect.Cache.MaxSize = c.Cache.MaxSize
	}
	for _, key := range changedKeys(r.inEffect.fixedAtStart(), c.fixedAtStart()) {
		r.log.Warn("this key has changed, and keeps its old value until a restart", "key", key)
	}
	return opts.Keys, nil
}

// fixedAtStart blanks the keys that reload applies. So a new key needs a restart, and says so, until it is listed here.
func (c config) fixedAtStart() config {
	var blank config
	c.Cache.MaxDailyWrites, c.Cache.MinFree = 0, nil
	c.Backends, c.Keys, c.TLSCert, c.TLSKey, c.CORSOrigins, c.Stabilise = nil, nil, "", "", nil, blank.Stabilise
	c.MaxBody, c.MaxRequestMemory, c.StartTimeout, c.KeepAlive = 0, 0, duration{}, duration{}
	c.Cache.PrefillNextTurn = false
	return c
}

// changedKeys names the keys in which two configs differ.
func changedKeys(before, after config) (keys []string) {
	var compare func(table string, a, b reflect.Value)
	compare = func(table string, a, b reflect.Value) {
		for i := range a.NumField() {
			field := a.Type().Field(i)
			name, _, _ := strings.Cut(cmp.Or(field.Tag.Get("toml"), strings.ToLower(field.Name)), ",")
			switch {
			case reflect.DeepEqual(a.Field(i).Interface(), b.Field(i).Interface()):
			case field.Anonymous:
				compare(table, a.Field(i), b.Field(i))
			case table == "" && field.Type.Kind() == reflect.Struct:
				compare(name+".", a.Field(i), b.Field(i))
			default:
				keys = append(keys, table+name)
			}
		}
	}
	compare("", reflect.ValueOf(before), reflect.ValueOf(after))
	return keys
}
