// Package plugin serves the block protocol (docs/protocol.md) to plugins that
// run inside an engine, and holds the adapter logic that such engines share.
//
// Invariants:
//  1. A plugin names a request only by its ticket. The tenant, the salt and the
//     right to save come from the proxy's own record of that ticket.
//  2. A request's first call arrives before its reply ends, so its save is
//     pending from Finish until it is committed, declined or dropped.
//  3. Every wait on a plugin has a deadline, and every size a limit.
package plugin

import (
	"bufio"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"net"
	"time"
)

const (
	version        = 1
	revision       = 4 // counts the additions to this version, which a plugin may ask about
	lengthsBytes   = 4 + 8
	maxHeaderBytes = 64 << 10
	maxTokens      = 1 << 24
	stallTimeout   = 20 * time.Second // of one read or write within a call
)

// message is a frame's header. Each op uses a few of its fields.
type message struct {
	Op    string `json:"op"`
	Error string `json:"error,omitempty"`

	Version  int           `json:"version,omitempty"`
	Revision int           `json:"revision,omitempty"`
	Token    string        `json:"token,omitempty"`
	Boot     string        `json:"boot,omitempty"`
	Plugin   *announcement `json:"plugin,omitempty"`

	ID          string   `json:"id,omitempty"`
	Fingerprint string   `json:"fingerprint,omitempty"`
	Variant     string   `json:"variant,omitempty"`
	Ranks       []string `json:"ranks,omitempty"`
	BlockTokens int      `json:"block_tokens,omitempty"`
	Have        int      `json:"have,omitempty"`
	Begin       bool     `json:"begin,omitempty"`
	Blocks      bool     `json:"blocks,omitempty"`
	Snapshot    bool     `json:"snapshot,omitempty"`
	Behind      bool     `json:"behind,omitempty"`
	Lookahead   int      `json:"lookahead,omitempty"`
	Bulk        bool     `json:"bulk,omitempty"`
	Transient   bool     `json:"transient,omitempty"`

	Ring  bool  `json:"ring,omitempty"`
	Size  int   `json:"size,omitempty"`
	Bytes int64 `json:"bytes,omitempty"`

	SystemEnd      int     `json:"system_end,omitempty"`
	LastMessageEnd int     `json:"last_message_end,omitempty"`
	Fork           int     `json:"fork,omitempty"`
	Aligned        bool    `json:"aligned,omitempty"`
	StateBytes     int64   `json:"state_bytes,omitempty"`
	TokenBytes     int64   `json:"token_bytes,omitempty"`
	Places         []place `json:"places,omitempty"`

	First   int     `json:"first,omitempty"`
	Count   int     `json:"count,omitempty"`
	Tokens  int     `json:"tokens,omitempty"`
	Used    int     `json:"used,omitempty"`
	Seconds float64 `json:"seconds,omitempty"`
	Ago     float64 `json:"ago,omitempty"`
	Dropped bool    `json:"dropped,omitempty"`
	Wanted  bool    `json:"wanted,omitempty"`
	Failed  string  `json:"failed,omitempty"`
}

// readHeader reads a frame up to its body, and returns the body's size.
func readHeader(r io.Reader) (m message, bodyBytes int64, err error) {
	var lengths [lengthsBytes]byte
	if _, err := io.ReadFull(r, lengths[:]); err != nil {
		return m, 0, err
	}
	headerBytes, body := binary.LittleEndian.Uint32(lengths[:]), binary.LittleEndian.Uint64(lengths[4:])
	if headerBytes > maxHeaderBytes || body > math.MaxInt64 {
		return m, 0, fmt.Errorf("not a frame of rekindle's block protocol, whose headers are at most %d bytes", maxHeaderBytes)
	}
	header := make([]byte, headerBytes)
	if _, err := io.ReadFull(r, header); err != nil {
		return m, 0, err
	}
	if err := json.Unmarshal(header, &m); err != nil {
		return m, 0, fmt.Errorf("a frame's header: %w", err)
	}
	if min(m.BlockTokens, m.Have, m.First, m.Count, m.Tokens, m.Used, m.Lookahead, m.SystemEnd, m.LastMessageEnd, m.Fork) < 0 || max(m.BlockTokens, m.Tokens) > maxTokens || m.Seconds < 0 {
		return m, 0, fmt.Errorf("a frame's counts must be from 0 to %d", maxTokens)
	}
	return m, int64(body), nil
}

func readTokens(r io.Reader, bodyBytes int64) ([]int32, error) {
	if bodyBytes%4 != 0 || bodyBytes/4 > maxTokens {
		return nil, fmt.Errorf("a body of %d bytes is not a list of at most %d int32 tokens", bodyBytes, maxTokens)
	}
	tokens := make([]int32, bodyBytes/4)
	return tokens, binary.Read(r, binary.LittleEndian, tokens)
}

func writeFrame(w io.Writer, m message, body []byte) error {
	return beginFrame(w, m, int64(len(body)), body)
}

// beginFrame writes a frame as far as the start of its body. The caller writes the rest.
func beginFrame(w io.Writer, m message, bodyBytes int64, start []byte) error {
	header, err := json.Marshal(m)
	if err != nil {
		return err
	}
	lengths := binary.LittleEndian.AppendUint32(make([]byte, 0, lengthsBytes+len(header)), uint32(len(header)))
	lengths = binary.LittleEndian.AppendUint64(lengths, uint64(bodyBytes))
	parts := net.Buffers{append(lengths, header...)}
	if len(start) > 0 {
		parts = append(parts, start)
	}
	_, err = parts.WriteTo(w)
	return err
}

// stream is a connection that may idle between calls, but not stall within one.
type stream struct {
	conn   net.Conn
	reader *bufio.Reader
}

func newStream(conn net.Conn) *stream { return &stream{conn, bufio.NewReader(conn)} }

func (s *stream) awaitCall() error {
	_ = s.conn.SetReadDeadline(time.Time{}) // the read fails too
	_, err := s.reader.Peek(1)
	return err
}

func (s *stream) Read(p []byte) (int, error) {
	_ = s.conn.SetReadDeadline(time.Now().Add(stallTimeout)) // the read fails too
	return s.reader.Read(p)
}

func (s *stream) Write(p []byte) (int, error) {
	_ = s.conn.SetWriteDeadline(time.Now().Add(stallTimeout)) // the write fails too
	return s.conn.Write(p)
}

func (s *stream) send(m message, body []byte) error {
	_ = s.conn.SetWriteDeadline(time.Now().Add(stallTimeout)) // the write fails too
	return writeFrame(s.conn, m, body)
}

// expect reads the header of a frame that a call's order of events demands.
func (s *stream) expect(op string, maxBodyBytes int64) (int64, error) {
	m, size, err := readHeader(s)
	if err == nil && (m.Op != op || size > maxBodyBytes) {
		err = fmt.Errorf("got %.20q with %d bytes where %q with at most %d was due", m.Op, size, op, maxBodyBytes)
	}
	return size, err
}

// partWriter sends each write as one part of a snapshot.
type partWriter struct{ *stream }

func (w partWriter) Write(p []byte) (int, error) {
	if err := w.send(message{Op: "part"}, p); err != nil {
		return 0, err
	}
	return len(p), nil
}
