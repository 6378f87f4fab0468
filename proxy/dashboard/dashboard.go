// Package dashboard is the page at /, which draws /stats.
//
// Invariants: its files are static and hold no figures, so they need no key; the
// page reaches nothing but its own origin; and what /stats says is only ever set as text.
package dashboard

import (
	"embed"
	"net/http"
	"path"
)

//go:embed page
var files embed.FS

// Routes gives the file behind each path. The page names them relatively, so it works under a path prefix too.
var Routes = routes()

var contentTypes = map[string]string{
	".html": "text/html; charset=utf-8", ".css": "text/css; charset=utf-8", ".js": "text/javascript; charset=utf-8", ".svg": "image/svg+xml",
}

// Trusted types make the browser refuse innerHTML and its kin.
const policy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

func routes() map[string]http.Handler {
	const index = "index.html"
	all := map[string]http.Handler{"/": file(index)}
	entries, _ := files.ReadDir("page") // it is embedded
	for _, entry := range entries {
		if name := entry.Name(); name != index {
			all["/dashboard/"+name] = file(name)
		}
	}
	return all
}

func file(name string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		h := w.Header()
		h.Set("Content-Type", contentTypes[path.Ext(name)])
		h.Set("Content-Security-Policy", policy)
		h.Set("X-Content-Type-Options", "nosniff")
		h.Set("Referrer-Policy", "no-referrer")
		h.Set("Cache-Control", "no-cache")
		content, err := files.ReadFile("page/" + name)
		if err != nil {
			http.NotFound(w, r)
			return
		}
		_, _ = w.Write(content) // a client that has left needs no error
	})
}
