package proxy

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/tidwall/gjson"
)

func withAlias(o *Options) { o.Backends[0].Models = map[string]string{"coder": "real"} }

func TestAnAliasIsListedWithItsModelsContextSize(t *testing.T) {
	for _, list := range []string{`{"id":"other","meta":{"n_ctx":1}},{"id":"real","meta":{"n_ctx":7}}`, `{"id":"any name","meta":{"n_ctx":7}}`} {
		engine := httptest.NewServer(answers(http.StatusOK, `{"data":[`+list+`]}`))
		t.Cleanup(engine.Close)
		for _, alias := range []string{"coder", "*"} {
			b := newBench(t, nil, func(o *Options) {
				o.Backends[0].URL, o.Backends[0].Models = engine.URL, map[string]string{alias: "real"}
			})
			if _, entry := b.statusAndText(http.MethodGet, "/v1/models/coder"); gjson.Get(entry, "[id,meta.n_ctx]").Raw != `["coder",7]` {
				t.Errorf("as %s, of %s, got %s", alias, list, entry)
			}
		}
	}
}

func TestAReplyNamesTheModelAsItsClientDid(t *testing.T) {
	const whole = `{"model":"real","data":[]}`
	for _, c := range []struct {
		path  string
		reply http.HandlerFunc
	}{
		{chatPath, answers(http.StatusOK, whole)}, {"/v1/embeddings", answers(http.StatusOK, whole)},
		{chatPath, streams("data: " + whole + "\n\n" + doneEvent)},
		{messagesPath, streams(`data: {"type":"message_start","message":` + whole + "}\n\n")},
		{responsesPath, streams(`data: {"type":"response.created","response":` + whole + "}\n\n")},
	} {
		b := newBench(t, c.reply, withAlias)
		if _, got := b.post(c.path, `{"model":"coder"}`); !strings.Contains(got, `{"model":"coder","data":[]}`) || b.lastReceived() != `{"model":"real"}` {
			t.Errorf("%s: got %s for %s", c.path, got, b.lastReceived())
		}
	}
}

func TestAnUploadGetsTheEnginesNameForItsModel(t *testing.T) {
	part := func(name, value string) string {
		return "--x\r\nContent-Disposition: form-data; name=" + name + "\r\n\r\n" + value + "\r\n"
	}
	b := newBench(t, answers(http.StatusOK, `{"text":"coder"}`), withAlias)
	for _, form := range []string{part("file", "coder") + part("model", "%s") + "--x--\r\n", "a preamble\r\n" + part("model", "%s") + part("file", "coder") + "--x--"} {
		_, got := b.post("/v1/audio/transcriptions", fmt.Sprintf(form, "coder"), "Content-Type", "multipart/form-data; boundary=x")
		if b.lastReceived() != fmt.Sprintf(form, "real") || got != `{"text":"coder"}` {
			t.Errorf("got %s for %q", got, b.lastReceived())
		}
	}
}

func FuzzUploads(f *testing.F) {
	f.Add([]byte("--x\r\nContent-Disposition: form-data; name=model\r\n\r\ncoder\r\n--x--"))
	f.Fuzz(func(t *testing.T, form []byte) {
		r := httptest.NewRequest(http.MethodPost, "/", nil)
		r.Header.Set("Content-Type", "multipart/form-data; boundary=x")
		if _, sent := withEngineModel(r, form, "coder", "coder"); string(sent) != string(form) && !gjson.ValidBytes(sent) && !strings.Contains(string(form), "{") {
			t.Errorf("got %q", sent)
		}
	})
}

func TestARepeatedOrEscapedKeyIsReadAsTheEngineReadsIt(t *testing.T) {
	b := newBench(t, answers(http.StatusOK, "{}"), func(o *Options) { o.Backends[0].Models = map[string]string{"alias": "m"} })
	for _, path := range []string{chatPath, "/v1/embeddings"} {
		for _, model := range []string{`"model":"other","model":"alias"`, `"mod\u0065l":"alias"`, `"model":"alias","mod\u0065l":"alias"`} {
			resp, text := b.post(path, `{`+model+`,"messages":[]}`)
			if got := b.lastReceived(); resp.StatusCode != http.StatusOK || got != `{"model":"m","messages":[]}` {
				t.Errorf("%s with %s: %d %s; the engine got %s", path, model, resp.StatusCode, text, got)
			}
		}
	}
}
