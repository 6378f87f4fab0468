package backend

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

// longBody is more than a socket's buffer takes at once.
const longBody = 1 << 20

func serveEngine(t *testing.T, handler http.HandlerFunc) (*httptest.Server, *Client) {
	engine := httptest.NewServer(handler)
	client := NewClient(engine.URL, "")
	t.Cleanup(engine.Close)
	t.Cleanup(client.Close)
	return engine, client
}

func forward(t *testing.T, c *Client, body string) (reply string, err error) {
	resp, err := c.Forward(t.Context(), http.MethodPost, "/v1/a%2Fb?q=1", http.Header{"X-Note": {"one", "two"}}, []byte(body))
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	return fmt.Sprint(resp.StatusCode, " ", string(text)), err
}

func tellPeer(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.RemoteAddr) }

func TestShortAndLongBodiesReachTheEngineAlike(t *testing.T) {
	engine, _ := serveEngine(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		user, password, _ := r.BasicAuth()
		w.WriteHeader(http.StatusEarlyHints)
		fmt.Fprintln(w, r.Host, r.RequestURI, r.Header["X-Note"], user, password, len(body))
	})
	host := strings.TrimPrefix(engine.URL, "http://")
	client := NewClient("http://me:secret@"+host+"/prefix/v1", "")
	defer client.Close()
	for _, size := range []int{0, 1, longBody} {
		want := fmt.Sprintf("200 %s /prefix/v1/a%%2Fb?q=1 [one two] me secret %d\n", host, size)
		if got, err := forward(t, client, strings.Repeat("x", size)); got != want || err != nil {
			t.Errorf("got %q, %v; want %q", got, err, want)
		}
	}
}

func TestAConnectionIsReusedUntilTheEngineClosesIt(t *testing.T) {
	engine, client := serveEngine(t, tellPeer)
	first, _ := forward(t, client, "")
	if second, err := forward(t, client, ""); second != first || err != nil {
		t.Errorf("%q and then %q, %v", first, second, err)
	}
	engine.CloseClientConnections()
	if third, err := forward(t, client, ""); third == first || err != nil {
		t.Errorf("%q and then %q, %v", first, third, err)
	}
}

func TestOnlyARequestThatAUsedConnectionLosesAtOnceUnansweredIsSentAgain(t *testing.T) {
	for _, c := range []struct {
		name     string
		lose     []int64 // which arrivals the engine hangs up on
		said     string  // before it does
		after    time.Duration
		ok       bool
		arrivals int64
	}{
		{"used", []int64{2}, "", 0, true, 3},
		{"used, and then a new one", []int64{2, 3}, "", 0, false, 3},
		{"new", []int64{1, 2}, "", 0, false, 2},
		{"answered in part", []int64{2}, "HTTP/1.1 2", 0, false, 2},
		{"lost late", []int64{2}, "", closeRace, false, 2},
	} {
		for _, size := range []int{1, longBody} {
			var arrivals atomic.Int64
			_, client := serveEngine(t, func(w http.ResponseWriter, r *http.Request) {
				body, _ := io.ReadAll(r.Body)
				if !slices.Contains(c.lose, arrivals.Add(1)) {
					fmt.Fprint(w, len(body))
					return
				}
				conn, _, _ := http.NewResponseController(w).Hijack()
				defer conn.Close()
				time.Sleep(c.after)
				fmt.Fprint(conn, c.said)
			})
			_, _ = forward(t, client, strings.Repeat("x", size))
			got, err := forward(t, client, strings.Repeat("x", size))
			if (got == fmt.Sprint("200 ", size)) != c.ok || arrivals.Load() != c.arrivals {
				t.Errorf("%s, %d bytes: got %q, %v after %d arrivals", c.name, size, got, err, arrivals.Load())
			}
		}
	}
}

func TestLeavingAReplyEndsTheEnginesRequest(t *testing.T) {
	ended := make(chan struct{}, 2)
	_, client := serveEngine(t, func(w http.ResponseWriter, r *http.Request) {
		w.(http.Flusher).Flush()
		<-r.Context().Done()
		ended <- struct{}{}
	})
	for _, byContext := range []bool{false, true} {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		resp, err := client.Forward(ctx, http.MethodPost, "/", http.Header{}, nil)
		if err != nil {
			t.Fatal(err)
		}
		if byContext {
			cancel()
			if _, err := io.ReadAll(resp.Body); !errors.Is(err, context.Canceled) {
				t.Errorf("the read ended with %v", err)
			}
		}
		resp.Body.Close()
		<-ended
	}
}

func TestOddRepliesAreReadOrRefusedAndLeaveNothingBehind(t *testing.T) {
	const head = "HTTP/1.1 200 OK\r\n"
	for raw, want := range map[string]string{
		"HTTP/1.0 200 OK\r\n\r\nto the close":                            "200 to the close",
		head + "Transfer-Encoding: chunked\r\n\r\n5\r\ncut":              "",
		head + "Long: " + strings.Repeat("x", maxReplyHead) + "\r\n\r\n": "",
		"not HTTP\r\n": "",
	} {
		_, client := serveEngine(t, func(w http.ResponseWriter, _ *http.Request) {
			conn, _, _ := http.NewResponseController(w).Hijack()
			defer conn.Close()
			fmt.Fprint(conn, raw)
		})
		for range 2 {
			if got, err := forward(t, client, ""); (err != nil) != (want == "") || err == nil && got != want {
				t.Errorf("%.60q: got %q, %v", raw, got, err)
			}
		}
	}
}

func TestAnErrorQuotesTheEngineOnlyIfTheCallHadNoText(t *testing.T) {
	_, client := serveEngine(t, func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, `{"error":{"message":"it said so"}}`, http.StatusBadRequest)
	})
	for body, quoted := range map[string]bool{
		`{"model":"m","filename":"f"}`: true, `{"prompt":[1,2],"n_predict":0}`: true,
		`{"content":"a secret"}`: false, `{"model":"m","messages":[{"content":"a secret"}]}`: false,
	} {
		_, err := client.Post(t.Context(), "/", []byte(body))
		if strings.Contains(err.Error(), "it said so") != quoted || strings.Count(Unredacted(err), "it said so") != 1 {
			t.Errorf("%s gave %q, and in whole %q", body, err, Unredacted(err))
		}
	}
}

func TestARefusalOfAnUnreadBodyIsHeard(t *testing.T) {
	_, client := serveEngine(t, func(w http.ResponseWriter, _ *http.Request) {
		conn, _, _ := http.NewResponseController(w).Hijack()
		fmt.Fprint(conn, "HTTP/1.1 413 Too Large\r\nContent-Length: 2\r\n\r\nno")
		conn.Close()
	})
	body := strings.Repeat("a", 8*longBody)
	for range 40 {
		if reply, err := forward(t, client, body); reply != "413 no" {
			t.Fatalf("got %q, %v", reply, err)
		}
	}
}
