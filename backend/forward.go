package backend

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"math"
	"net"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"time"

	"rekindle/internal/portable"
)

const (
	// MaxShortBody bounds a body that Forward is done with when it returns. A longer one
	// may fill the socket, and an engine that refuses it unread must still be heard.
	MaxShortBody = 256 << 10
	maxReplyHead = 1 << 20
)

// Forward sends a client's request on, and returns once the reply's headers are in.
// target is an escaped path and query. Closing the reply's body ends the request.
//
// http.Transport passes a request through two more goroutines, and copies its body
// in pieces. That makes the first token through the proxy 13 to 17% later in bench/overhead,
// so the usual request, short and over plain HTTP, is written and read by the caller's own.
func (c *Client) Forward(ctx context.Context, method, target string, header http.Header, body []byte) (*http.Response, error) {
	if c.direct == nil || method != http.MethodPost || len(body) > MaxShortBody {
		if len(body) <= MaxShortBody {
			body = bytes.Clone(body)
		}
		req, err := http.NewRequestWithContext(ctx, method, c.base+target, bytes.NewReader(body))
		if err != nil {
			return nil, err
		}
		req.Header = header
		return c.Do(req)
	}
	c.authorize(header)
	if conn := c.direct.take(); conn != nil {
		sent := time.Now()
		resp, err := conn.roundTrip(ctx, target, header, body)
		if err == nil || conn.answered() || time.Since(sent) > closeRace || ctx.Err() != nil {
			return resp, err
		}
	}
	conn, err := c.direct.dial(ctx)
	if err != nil {
		return nil, err
	}
	return conn.roundTrip(ctx, target, header, body)
}

// connPool holds the idle connections to one engine.
type connPool struct {
	address, host, pathPrefix string

	mu   sync.Mutex
	idle []*engineConn // the latest last
}

type engineConn struct {
	pool   *connPool
	socket *net.TCPConn
	limit  io.LimitedReader
	reader *bufio.Reader
	head   bytes.Buffer
	expiry *time.Timer
}

// take returns nil if no connection is idle.
func (p *connPool) take() *engineConn {
	for c := p.pop(); c != nil; c = p.pop() {
		if c.expiry.Stop() && c.isQuiet() {
			return c
		}
		c.close()
	}
	return nil
}

func (p *connPool) dial(ctx context.Context) (*engineConn, error) {
	socket, err := dialer.DialContext(ctx, "tcp", p.address)
	if err != nil {
		return nil, err
	}
	c := &engineConn{pool: p, socket: socket.(*net.TCPConn), limit: io.LimitedReader{R: socket}}
	c.reader = bufio.NewReader(&c.limit)
	return c, nil
}

func (p *connPool) pop() (c *engineConn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if n := len(p.idle); n > 0 {
		c = p.idle[n-1]
		p.idle = slices.Delete(p.idle, n-1, n)
	}
	return c
}

func (p *connPool) put(c *engineConn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.idle = append(p.idle, c)
	if c.expiry != nil {
		c.expiry.Reset(idleTimeout)
		return
	}
	c.expiry = time.AfterFunc(idleTimeout, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.idle = slices.DeleteFunc(p.idle, func(other *engineConn) bool { return other == c })
		c.close()
	})
}

func (p *connPool) closeIdle() {
	for c := p.pop(); c != nil; c = p.pop() {
		c.expiry.Stop()
		c.close()
	}
}

func (c *engineConn) close() { c.socket.Close() }

// isQuiet is false if the engine has hung up, or has sent anything, since the last reply.
func (c *engineConn) isQuiet() bool { return c.reader.Buffered() == 0 && portable.IsQuiet(c.socket) }

func (c *engineConn) roundTrip(ctx context.Context, target string, header http.Header, body []byte) (*http.Response, error) {
	reply := &replyBody{conn: c, ctx: ctx, unwatch: context.AfterFunc(ctx, c.close)}
	// An engine may answer and hang up without reading to the end.
	writeErr := c.post(target, header, body)
	resp, err := c.readHead()
	if err != nil {
		reply.Close()
		return nil, cmp.Or(ctx.Err(), writeErr, err)
	}
	reply.body, reply.reusable = resp.Body, !resp.Close && writeErr == nil
	resp.Body = reply
	return resp, nil
}

// answered reports whether a failed roundTrip read any byte.
func (c *engineConn) answered() bool { return c.limit.N < maxReplyHead }

func (c *engineConn) post(target string, header http.Header, body []byte) error {
	c.head.Reset()
	for _, s := range [...]string{
		"POST ", c.pool.pathPrefix, target, " HTTP/1.1\r\nHost: ", c.pool.host, "\r\nContent-Length: ", strconv.Itoa(len(body)), "\r\n",
	} {
		c.head.WriteString(s)
	}
	_ = header.WriteSubset(&c.head, framingHeaders) // a Buffer never fails
	c.head.WriteString("\r\n")
	_, err := (&net.Buffers{c.head.Bytes(), body}).WriteTo(c.socket)
	return err
}

var framingHeaders = map[string]bool{"Host": true, "Content-Length": true, "Transfer-Encoding": true}

// readHead passes over interim replies, such as 100 Continue.
func (c *engineConn) readHead() (*http.Response, error) {
	for c.limit.N = maxReplyHead; ; {
		resp, err := http.ReadResponse(c.reader, nil)
		if err != nil {
			return nil, err
		}
		if resp.StatusCode >= http.StatusOK {
			c.limit.N = math.MaxInt64
			return resp, nil
		}
	}
}

// replyBody owns its connection until Close, which keeps it only if the reply was read to its end.
type replyBody struct {
	conn            *engineConn
	body            io.Reader
	ctx             context.Context
	unwatch         func() bool
	reusable, ended bool
}

func (r *replyBody) Read(p []byte) (int, error) {
	if r.conn == nil {
		return 0, http.ErrBodyReadAfterClose
	}
	n, err := r.body.Read(p)
	r.ended = errors.Is(err, io.EOF)
	if err != nil && !r.ended {
		r.reusable, err = false, cmp.Or(r.ctx.Err(), err)
	}
	return n, err
}

func (r *replyBody) Close() error {
	switch conn := r.conn; {
	case conn == nil:
	case r.unwatch() && r.ended && r.reusable:
		conn.pool.put(conn)
	default:
		conn.close()
	}
	r.conn = nil
	return nil
}
