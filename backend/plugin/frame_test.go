package plugin

import (
	"bytes"
	"io"
	"net"
	"reflect"
	"testing"

	"rekindle/backend"
)

func frame(m message, body []byte) []byte {
	var out bytes.Buffer
	_ = writeFrame(&out, m, body)
	return out.Bytes()
}

func FuzzAFrameIsRefusedOrReadsBackTheSame(f *testing.F) {
	f.Add(frame(about("match", "id"), tokenBytes(prompt(0, 1))))
	f.Add(frame(message{Op: "announce", Plugin: &announcement{Fingerprints: []string{"a"}}}, nil))
	f.Add(frame(message{Op: "load", First: -1}, []byte{1}))
	f.Add([]byte("GET / HTTP/1.1\r\n\r\n"))
	f.Fuzz(func(t *testing.T, data []byte) {
		r := bytes.NewReader(data)
		m, size, err := readHeader(r)
		if err != nil {
			return
		}
		if size < 0 || m.First < 0 || m.BlockTokens < 0 {
			t.Fatalf("accepted %+v with a body of %d", m, size)
		}
		if tokens, err := readTokens(r, size); err == nil && int64(len(tokens))*4 != size {
			t.Fatalf("%d bytes gave %d tokens", size, len(tokens))
		}
		again, _, err := readHeader(bytes.NewReader(frame(m, nil)))
		if len(m.Ranks) == 0 {
			m.Ranks = nil
		}
		if err == nil && !reflect.DeepEqual(m, again) {
			t.Fatalf("%+v read back as %+v", m, again)
		}
	})
}

func FuzzNoStreamBreaksTheServer(f *testing.F) {
	const id = "ticket"
	tokens := tokenBytes(prompt(0, 2))
	late := about("load", id)
	late.First = 9
	block := frame(message{Op: "block"}, []byte("kv"))
	f.Add(bytes.Join([][]byte{frame(about("save", id), tokens), block, block, frame(about("load", id), tokens), frame(late, tokens)}, nil))
	f.Add(bytes.Join([][]byte{frame(about("save_snapshot", id), tokens), frame(message{Op: "part"}, []byte("kv")), frame(about("load_snapshot", id), tokens)}, nil))
	f.Add(bytes.Join([][]byte{frame(about("match", id), nil), frame(about("load_snapshot", "other"), nil), frame(message{Op: "announce"}, nil)}, nil))
	b := newBed(f, bedOptions{})
	b.connect("boot", b.adapter.url)
	active := b.begin(backend.Request{})
	b.adapter.server.mu.Lock()
	b.adapter.server.requests[id] = active
	b.adapter.server.mu.Unlock()
	f.Fuzz(func(t *testing.T, data []byte) {
		conn, err := net.Dial("unix", b.socket())
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
		_, _ = conn.Write(append(frame(message{Op: "hello", Version: version}, nil), data...))
		_ = conn.(*net.UnixConn).CloseWrite()
		if reply, _, err := readHeader(conn); err != nil || reply.Op != "hello" {
			t.Fatalf("the greeting got %+v, %v", reply, err)
		}
		_, _ = io.Copy(io.Discard, conn) // a panic in the server ends the test
	})
}
