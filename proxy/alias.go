package proxy

import (
	"bytes"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"strconv"
	"strings"

	"rekindle/proxy/wire"
)

// This file puts the engine's name for a model in the place of the client's, and back, in requests that are only passed on.

// formModel finds the model of an upload, such as a transcription's: its name, and where that ends in body.
func formModel(h http.Header, body []byte) (name string, end int) {
	const maxName = 1 << 10
	kind, params, _ := mime.ParseMediaType(h.Get("Content-Type")) // what is no form names no model
	if kind != "multipart/form-data" {
		return "", 0
	}
	delimiter := []byte("--" + params["boundary"])
	form := multipart.NewReader(bytes.NewReader(body), params["boundary"])
	// No part may hold the delimiter, so end moves from one to the next as the reader does.
	end = max(bytes.Index(body, delimiter), 0)
	for part, err := form.NextRawPart(); err == nil; part, err = form.NextRawPart() {
		next := bytes.Index(body[end+1:], append([]byte("\n"), delimiter...))
		end += next + 1
		if part.FormName() == "model" {
			text, _ := io.ReadAll(io.LimitReader(part, maxName)) // the engine refuses a form that is cut short
			return string(text), len(bytes.TrimSuffix(body[:end], []byte("\r")))
		}
	}
	return "", 0
}

// withEngineModel returns a request in which the model that the client asked for has the engine's name: in its JSON, its form or its query.
func withEngineModel(r *http.Request, body []byte, asked, name string) (*http.Request, []byte) {
	if query := r.URL.Query(); query.Get("model") == asked {
		query.Set("model", name)
		r = r.Clone(r.Context())
		r.URL.RawQuery = query.Encode()
	}
	if wire.ModelOf(body) == asked {
		return r, wire.WithModel(body, name)
	}
	if inForm, end := formModel(r.Header, body); inForm == asked {
		if before, found := bytes.CutSuffix(body[:end], []byte(asked)); found {
			return r, bytes.Join([][]byte{before, body[end:]}, []byte(name))
		}
	}
	return r, body
}

// showAlias has a JSON reply name the model as the client did.
func showAlias(resp *http.Response, asked string) {
	if resp.StatusCode != http.StatusOK || !strings.HasPrefix(resp.Header.Get("Content-Type"), "application/json") {
		return
	}
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxHeld))
	if err == nil && len(body) < maxHeld {
		body = wire.WithAlias(body, asked)
		resp.Header.Set("Content-Length", strconv.Itoa(len(body)))
	}
	unread(resp, body)
}
