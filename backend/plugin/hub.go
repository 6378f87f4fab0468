package plugin

import (
	"errors"
	"fmt"
	"net"
	"sync"

	"rekindle/backend"
	"rekindle/cache"
)

const minTokenBytes = 16

// Config is the [plugins] table of the config file.
type Config struct {
	// Listen is a TCP address for plugins on other hosts. The Unix socket is always open.
	Listen string `toml:"listen,omitempty"`
	Token  string `toml:"token,omitempty"`
}

// Validate names what is wrong with the table.
func (c Config) Validate() error {
	if c.Listen == "" {
		if c.Token != "" {
			return errors.New(`plugins.token has no use without plugins.listen; add one, such as ":8081"`)
		}
		return nil
	}
	if _, _, err := net.SplitHostPort(c.Listen); err != nil {
		return fmt.Errorf(`plugins.listen: %w; give one such as ":8081"`, err)
	}
	if len(c.Token) < minTokenBytes {
		return fmt.Errorf("plugins.listen needs a plugins.token of at least %d characters; `openssl rand -hex 16` makes one", minTokenBytes)
	}
	return nil
}

// Hub gives the adapters of one store one protocol server, which lives as long as any of them.
type Hub struct {
	config  Config
	mu      sync.Mutex
	servers map[cache.KV]*server
}

// NewHub opens nothing until an adapter needs it.
func NewHub(config Config) *Hub {
	return &Hub{config: config, servers: map[cache.KV]*server{}}
}

func (h *Hub) join(env backend.Env, url string) *server {
	h.mu.Lock()
	defer h.mu.Unlock()
	s := h.servers[env.Store]
	if s == nil {
		s = newServer(env.Store, h.config, env.Log)
		h.servers[env.Store] = s
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.backends[url]++
	return s
}

func (h *Hub) leave(s *server, url string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	s.mu.Lock()
	s.backends[url]--
	if s.backends[url] == 0 {
		delete(s.backends, url)
	}
	unused := len(s.backends) == 0
	s.mu.Unlock()
	if unused {
		delete(h.servers, s.store)
		s.close()
	}
}
