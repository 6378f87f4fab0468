package main

import (
	"log/slog"

	"rekindle/cache"
	"rekindle/internal/config"
	"rekindle/proxy"
)

// reloader applies the config file to a running proxy.
type reloader struct {
	flags       *sourceFlags
	inEffect    config.Config // as far as the keys go that need a restart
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
	opts.Keys, err = c.ProxyKeys()
	if err == nil {
		err = r.certificate.reload(c)
	}
	if err != nil {
		return nil, err
	}
	r.proxy.Update(opts)
	r.store.SetQuotas(c.Quotas())
	r.store.SetMaxDailyWrites(int64(c.Cache.MaxDailyWrites))
	r.store.SetMinFree(c.Cache.StoreMinFree())
	if r.store.SetMaxSize(int64(c.Cache.MaxSize)) {
		r.inEffect.Cache.MaxSize = c.Cache.MaxSize
	}
	for _, key := range config.NeedRestart(r.inEffect, c) {
		r.log.Warn("this key has changed, and keeps its old value until a restart", "key", key)
	}
	return opts.Keys, nil
}
