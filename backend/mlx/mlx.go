// Package mlx adapts mlx_lm.server, whose KV reaches the store through the launcher in rekindle_mlx.
//
// Invariant: the ticket travels in a header, so a server without the launcher gets the client's own body.
package mlx

import (
	"context"
	"embed"
	"encoding/json"
	"net/http"
	"strings"

	"rekindle/backend"
	"rekindle/backend/openai"
	"rekindle/backend/plugin"
)

const (
	kind         = "mlx"
	ticketHeader = "X-Rekindle-Ticket"
	errandPath   = "/rekindle/errand"
)

//go:embed rekindle_mlx/*.py
var sources embed.FS

// Launcher runs mlx_lm.server with the store behind its prompt cache.
var Launcher = plugin.Launcher{Module: "rekindle_mlx", Sources: sources, Script: "mlx_lm.server"}

// Engine is mlx_lm.server, with its launchers served by hub.
func Engine(hub *plugin.Hub) backend.Engine {
	return backend.Engine{
		Kind:        kind,
		Detect:      detect,
		Relocate:    relocate,
		TakesSlot:   openai.Engine.TakesSlot,
		Translation: backend.Translation{ByDefault: true},
		New: func(env backend.Env) backend.Adapter {
			return hub.Adapter(env, kind, Dialect(env.Client), openai.Engine.New(env))
		},
	}
}

func relocate(command []string) (*backend.Relocation, error) {
	line := Launcher.Read(command, "mlx_lm.server", "mlx_lm server")
	if line == nil {
		return nil, nil
	}
	return line.Relocation("127.0.0.1", "8080")
}

// detect knows the server, which never names itself, by Python's own HTTP server and its CORS headers.
func detect(ctx context.Context, env backend.Env) bool {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, env.Client.Base()+"/health", nil)
	if err != nil {
		return false
	}
	resp, err := env.Client.Do(req)
	if err != nil {
		return false
	}
	defer resp.Body.Close()
	return strings.HasPrefix(resp.Header.Get("Server"), "BaseHTTP/") && resp.Header.Get("Access-Control-Allow-Methods") == "*"
}

// Dialect carries tickets to any launcher that is built on rekindle_mlx.
func Dialect(client *backend.Client) plugin.Dialect { return dialect{client} }

type dialect struct{ client *backend.Client }

func (dialect) Tag(req *backend.Request, ticket plugin.Ticket) {
	text, _ := json.Marshal(ticket) // strings and a bool
	req.Header.Set(ticketHeader, string(text))
}

func (d dialect) Errand(ctx context.Context, ticket plugin.Ticket, tokens []int32) error {
	body, err := json.Marshal(tokens)
	if err != nil {
		return err
	}
	req := &backend.Request{Path: errandPath, Body: body, Header: http.Header{}}
	d.Tag(req, ticket)
	_, err = d.client.Send(ctx, req)
	return err
}

func (dialect) Model(context.Context) (string, error) { return "default_model", nil }
