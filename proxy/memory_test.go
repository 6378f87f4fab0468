package proxy

import (
	"net/http"
	"strings"
	"testing"

	"rekindle/proxy/wire"
)

func TestRequestsShareABoundedMemoryUntilTheirFirstToken(t *testing.T) {
	arrived, prefilled, ended := make(chan struct{}, 8), make(chan struct{}), make(chan struct{})
	defer close(ended)
	b := newBench(t, func(w http.ResponseWriter, r *http.Request) {
		if r.ContentLength > 1<<20 {
			arrived <- struct{}{}
			<-prefilled
			emit(w, tokenEvent)
			emit(w, tokenEvent)
			<-ended
		}
		emit(w, wholeStream)
	}, func(o *Options) { o.MaxRequestMemory = 16 << 20 })
	large := chatBody("m", strings.Repeat("x", 1400)) // alone it may have more than its share
	first := make(chan *http.Response)
	go func() { first <- b.open(t.Context(), chatPath, large) }()
	<-arrived
	for _, path := range []string{chatPath, "/v1/embeddings"} {
		if resp, text := b.post(path, large); resp.StatusCode != http.StatusTooManyRequests || !strings.Contains(text, "max_request_memory") {
			t.Errorf("a second large request to %s got %d %s", path, resp.StatusCode, text)
		}
	}
	const declaresAWindowOf64MiB = "\x28\xb5\x2f\xfd\x00\x80\x11\x00\x00{}"
	if resp, text := b.post(chatPath, declaresAWindowOf64MiB, "Content-Encoding", "zstd"); resp.StatusCode != http.StatusTooManyRequests {
		t.Errorf("a short body with a large window got %d %s", resp.StatusCode, text)
	}
	b.servedBy(streamRequest)
	close(prefilled)
	b.expect(<-first, tokenEvent+tokenEvent)
	if resp := b.open(t.Context(), chatPath, large); resp.StatusCode != http.StatusOK {
		t.Errorf("once the first had its first token, the next got %d", resp.StatusCode)
	}
}

func TestTooManyMessagesAreRefusedInEveryAPIAndHoldNoMemory(t *testing.T) {
	b := newBench(t, answers(http.StatusOK, "{}"))
	list := func(field string, n int) string {
		return `{"model":"m","` + field + `":[` + strings.Repeat(`{},`, n-1) + `{}]}`
	}
	for path, field := range map[string]string{chatPath: "messages", "/v1/messages/count_tokens": "messages", "/v1/responses": "input"} {
		if resp, text := b.post(path, list(field, wire.MaxMessages+1)); resp.StatusCode != http.StatusRequestEntityTooLarge || !strings.Contains(text, "100001 messages") {
			t.Errorf("%s got %d %s", path, resp.StatusCode, text)
		}
	}
	if resp, _ := b.post(chatPath, list("messages", wire.MaxMessages)); resp.StatusCode != http.StatusOK || b.proxy.requestMemory.Load() != 0 {
		t.Errorf("the most messages got %d, and left %d bytes reserved", resp.StatusCode, b.proxy.requestMemory.Load())
	}
}
