//go:build e2e

package overhead

import (
	"crypto/rand"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"

	"github.com/tidwall/gjson"
)

const (
	// The stub borrows the dialect of this kind, whose ticket is a header.
	stubKind     = "mlx"
	ticketHeader = "X-Rekindle-Ticket"
	blockTokens  = 16
	blockBytes   = 2 << 20
)

type fields = map[string]any

// stubStore is the stub's plugin (docs/protocol.md). It looks every request up, and saves random bytes when told to.
type stubStore struct {
	idle  chan net.Conn
	block []byte
}

// dialStore returns nil unless a proxy has started the stub.
func dialStore() *stubStore {
	if os.Getenv("REKINDLE_BACKEND") == "" {
		return nil
	}
	s := &stubStore{idle: make(chan net.Conn, 8), block: make([]byte, blockBytes)}
	rand.Read(s.block)
	plugin := fields{"engine": stubKind, "fingerprints": []string{"stub"}, "backend": os.Getenv("REKINDLE_BACKEND")}
	// A failure here shows again in the first request.
	_ = s.with(func(conn net.Conn) error { return call(conn, fields{"op": "announce", "plugin": plugin}, nil) })
	return s
}

func (s *stubStore) with(calls func(net.Conn) error) (err error) {
	var conn net.Conn
	select {
	case conn = <-s.idle:
	default:
		if conn, err = net.Dial("unix", filepath.Join(os.Getenv("REKINDLE_STORE"), "plugin.sock")); err != nil {
			return err
		}
		err = call(conn, fields{"op": "hello", "version": 1, "boot": "stub"}, nil)
	}
	defer func() { s.idle <- conn }()
	return errors.Join(err, calls(conn))
}

func (s *stubStore) serve(r *http.Request) error {
	mebibytes, _ := strconv.Atoi(r.URL.Query().Get("save")) // absent is 0
	blocks := mebibytes << 20 / blockBytes
	tokens := make([]byte, 4*blockTokens*max(blocks, 16))
	rand.Read(tokens)
	op := func(name string, more fields) fields {
		m := fields{"op": name, "id": gjson.Get(r.Header.Get(ticketHeader), "id").Str, "fingerprint": "stub", "block_tokens": blockTokens}
		maps.Copy(m, more)
		return m
	}
	return s.with(func(conn net.Conn) error {
		err := call(conn, op("match", fields{"begin": true, "blocks": true}), tokens)
		if err == nil && blocks > 0 {
			err = call(conn, op("save", nil), tokens)
			for i := 1; i < blocks && err == nil; i++ {
				err = sendFrame(conn, fields{"op": "block"}, s.block)
			}
			err = errors.Join(err, call(conn, fields{"op": "block"}, s.block))
		}
		return errors.Join(err, call(conn, op("done", nil), nil))
	})
}

func sendFrame(conn net.Conn, header fields, body []byte) error {
	text, _ := json.Marshal(header) // plain data
	lengths := binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint32(nil, uint32(len(text))), uint64(len(body)))
	_, err := (&net.Buffers{lengths, text, body}).WriteTo(conn)
	return err
}

// call sends a frame and waits for the answer, which has no body.
func call(conn net.Conn, header fields, body []byte) error {
	if err := sendFrame(conn, header, body); err != nil {
		return err
	}
	var lengths [12]byte
	if _, err := io.ReadFull(conn, lengths[:]); err != nil {
		return err
	}
	_, err := io.CopyN(io.Discard, conn, int64(binary.LittleEndian.Uint32(lengths[:])))
	return err
}
