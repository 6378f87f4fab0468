package proxy

import (
	"bytes"
	"net/http"
	"runtime"
	"strings"
	"testing"

	"github.com/klauspost/compress/zlib"
	"github.com/klauspost/compress/zstd"
)

func TestBombsAndDeepNestingAreRefusedInLittleMemory(t *testing.T) {
	const mebibytes, limit, mayAllocate = 512, 4 << 20, 48 << 20
	blank := bytes.Repeat([]byte(" "), 1<<20)
	var deflated bytes.Buffer
	deflater, _ := zlib.NewWriterLevel(&deflated, zlib.BestSpeed)
	for range mebibytes {
		_, _ = deflater.Write(blank)
	}
	deflater.Close()
	encoder, _ := zstd.NewWriter(nil)
	nested := `{"messages":` + strings.Repeat("[", limit-100)
	const gibibyteWindow = "\x28\xb5\x2f\xfd\x00\xa0\x09\x00\x00{"

	b := newBench(t, answers(http.StatusOK, "{}"), func(o *Options) { o.MaxBody, o.Stabilise.SortTools = limit, true })
	for _, c := range []struct {
		path, encoding, body string
		status               int
	}{
		{chatPath, "gzip", strings.Repeat(gzipped(string(blank)), mebibytes), 413},
		{chatPath, "deflate", deflated.String(), 413},
		{"/v1/embeddings", "zstd", strings.Repeat(string(encoder.EncodeAll(blank, nil)), mebibytes), 413},
		{chatPath, "zstd", gibibyteWindow, 400},
		{chatPath, "identity", nested, 400},
		{"/v1/messages/count_tokens", "identity", nested, 200}, // it is only passed on
	} {
		if len(c.body) > limit {
			t.Fatalf("%s: the bomb is refused by its length alone", c.encoding)
		}
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		resp, got := b.post(c.path, c.body, "Content-Encoding", c.encoding)
		runtime.ReadMemStats(&after)
		if allocated := after.TotalAlloc - before.TotalAlloc; resp.StatusCode != c.status || allocated > mayAllocate {
			t.Errorf("%s to %s: got %d %s, with %d MiB allocated", c.encoding, c.path, resp.StatusCode, got, allocated>>20)
		}
	}
}
