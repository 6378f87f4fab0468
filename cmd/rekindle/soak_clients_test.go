//go:build e2e

package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/bench"
)

// soakCall is one chat request, and how its client behaves.
type soakCall struct {
	model, prompt, fault string
	tokens               int
	stream               bool
	giveUp               time.Duration // 0 waits for the end
	dawdle               time.Duration // before each line is read
}

var errSoakCut = errors.New("the stream broke")

func (c soakCall) body() []byte {
	body, _ := json.Marshal(map[string]any{ // plain data
		"model": c.model, "messages": []any{map[string]string{"role": "user", "content": c.prompt}},
		"max_tokens": c.tokens, "stream": c.stream, "user": c.fault, "ignore_eos": true,
	})
	return body
}

func (s *soak) chat(ctx context.Context, c soakCall) (text string, err error) {
	req, _ := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+s.addr+"/v1/chat/completions", bytes.NewReader(c.body())) // a valid URL
	resp, err := s.http.Do(req)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK || !c.stream {
		body, err := io.ReadAll(resp.Body)
		if resp.StatusCode != http.StatusOK {
			err = fmt.Errorf("%s: %s", resp.Status, body)
		}
		return gjson.GetBytes(body, "choices.0.message.content").Str, err
	}
	for lines, done := bufio.NewReader(resp.Body), false; ; time.Sleep(c.dawdle) {
		line, err := lines.ReadString('\n')
		switch {
		case errors.Is(err, io.EOF) && done:
			return text, nil
		case errors.Is(err, io.EOF):
			return text, errors.New("an unfinished stream ended as if it were whole")
		case err != nil:
			return text, fmt.Errorf("%w: %w", errSoakCut, err)
		case strings.HasPrefix(line, `data: {"error"`):
			return text, errors.New(line)
		}
		done = done || line == "data: [DONE]\n"
		text += gjson.Get(line, "choices.0.delta.content").Str
	}
}

// call fails the test unless the reply is right, or its client left, or its engine died while it streamed.
func (s *soak) call(c soakCall, death *atomic.Int64, right func(string) bool) {
	ctx := context.Background()
	if c.giveUp > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, c.giveUp)
		defer cancel()
	}
	// A death shows a moment after it is noted.
	began := time.Now().Add(-2 * time.Second).UnixNano()
	switch text, err := s.chat(ctx, c); {
	case err == nil && right(text):
		s.count(c.model + " served")
	case err != nil && ctx.Err() != nil:
		s.count("cancelled")
	case errors.Is(err, errSoakCut) && (c.fault == "die" || death.Load() > began):
		s.count("cut by a dying engine")
	default:
		s.t.Errorf("%s: model %s, stream %t, fault %q: got %.100q, %v", time.Now().Format(time.TimeOnly), c.model, c.stream, c.fault, text, err)
	}
}

// converse asks llama.cpp about more texts than its slots or the store can hold, at growing lengths.
func (s *soak) converse(_ context.Context, random *rand.Rand) {
	words, prompt := rand.New(rand.NewPCG(random.Uint64N(1+random.Uint64N(40)), 0)), ""
	for range 200 + random.IntN(300) {
		prompt += string([]byte{' ', 'a' + byte(words.IntN(26)), 'a' + byte(words.IntN(26))}) // one token of the tiny model
	}
	c := soakCall{model: "tiny", prompt: prompt, tokens: 1 + random.IntN(24), stream: random.IntN(4) > 0}
	if random.IntN(6) == 0 {
		c.giveUp = time.Duration(1+random.IntN(60)) * time.Millisecond
	}
	s.call(c, &s.llamaDeath, func(text string) bool { return len(strings.Fields(text)) == c.tokens })
	time.Sleep(3 * s.plan.pause)
}

func (s *soak) callFake(_ context.Context, random *rand.Rand) {
	c := soakCall{model: "fake", prompt: bench.Text(random.Uint64(), 1<<random.IntN(14)), tokens: 1 + random.IntN(30), stream: true}
	switch random.IntN(12) {
	case 0:
		c.fault = "die"
	case 1:
		c.fault = "stall"
	case 2:
		c.fault, c.giveUp = "hang", 100*time.Millisecond
	case 3:
		c.giveUp = time.Duration(1+random.IntN(5000)) * time.Microsecond
	case 4, 5, 6:
		c.stream = false
	}
	s.callAndCompare(c)
}

func (s *soak) callAndCompare(c soakCall) {
	s.call(c, &s.fakeDeath, func(text string) bool { return text == strings.Repeat(soakToken(c.prompt), c.tokens) })
}

// readSlowly asks for more than the sockets can hold. A patient soak's client sometimes reads nothing at all.
func (s *soak) readSlowly(ctx context.Context, random *rand.Rand) {
	c := soakCall{model: "fake", prompt: bench.Text(random.Uint64(), 100), fault: "flood", tokens: 40, stream: true, dawdle: s.plan.pause / 2}
	if !s.canOutwait(ctx) || random.IntN(3) > 0 {
		s.callAndCompare(c)
		return
	}
	c.tokens = 1000
	body := c.body()
	s.linger(ctx, fmt.Sprintf(soakHead+"%s", len(body), body), clientTimeout+5*time.Second)
}

const (
	soakHead      = "POST /v1/chat/completions HTTP/1.1\r\nHost: soak\r\nContent-Length: %d\r\n\r\n"
	clientTimeout = time.Minute
)

func (s *soak) canOutwait(ctx context.Context) bool {
	end, _ := ctx.Deadline()
	return time.Until(end) > clientTimeout+10*time.Second
}

// neverFinish stops within its request's headers or body.
func (s *soak) neverFinish(ctx context.Context, random *rand.Rand) {
	request := fmt.Sprintf(soakHead+`{"model":"fake","messages":[`, 1<<20)
	if random.IntN(2) == 0 {
		request = request[:40]
	}
	s.linger(ctx, request, s.plan.pause)
}

// linger sends a request and does nothing for a while. If the round has time for it, the proxy must be the one to hang up.
func (s *soak) linger(ctx context.Context, request string, idle time.Duration) {
	conn, err := net.Dial("tcp", s.addr)
	if err != nil {
		s.t.Error(err)
		return
	}
	defer conn.Close()
	outwait := s.canOutwait(ctx)
	fmt.Fprint(conn, request)
	if time.Sleep(idle); !outwait {
		s.count("clients that left mid-request")
		return
	}
	_ = conn.SetReadDeadline(time.Now().Add(clientTimeout + 30*time.Second)) // the read fails too
	if _, err := io.Copy(io.Discard, conn); errors.Is(err, os.ErrDeadlineExceeded) {
		s.t.Errorf("the proxy kept a client that stopped after %.60q", request)
	}
	s.count("clients that the proxy dropped")
}

func (s *soak) observe(_ context.Context, random *rand.Rand) {
	paths := []string{"/stats", "/stats", "/metrics", "/v1/models", "/readyz", "/healthz"}
	s.fetch(http.MethodGet, paths[random.IntN(len(paths))])
	s.count("looks at the figures")
	// A compaction holds the store twice.
	if size := treeBytes(filepath.Join(s.dir, "store")); size > 2*soakStoreBytes+soakSaveBytes {
		s.t.Errorf("the store's directory has %d bytes", size)
	}
	time.Sleep(4 * s.plan.pause)
}

func (s *soak) fetch(method, path string) string {
	req, _ := http.NewRequest(method, "http://"+s.addr+path, nil) // a valid URL
	resp, err := s.http.Do(req)
	if err != nil {
		s.t.Errorf("%s: %v", path, err)
		return ""
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err != nil || resp.StatusCode != http.StatusOK {
		s.t.Errorf("%s: %s %.300s %v", path, resp.Status, body, err)
	}
	return string(body)
}
