// Package trace reads recorded traffic: Mooncake, Bailian and WEKA traces, and OpenAI
// requests as bare bodies or Batch API lines, plain or compressed.
//
// Invariants: requests come out in order of time, from time zero. Memory holds
// a bounded window of the file, never all of it. Every refusal names the file,
// the line and the cause.
package trace

import (
	"cmp"
	"container/heap"
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"
	"time"
)

// Request is one request of a trace.
type Request struct {
	Line int           // where its record starts
	At   time.Duration // since the first request
	// Timed is false if the trace does not say when the request was sent.
	Timed bool

	// InputTokens is an estimate for a request with a Body.
	InputTokens, OutputTokens int
	// Blocks names the prompt's runs of BlockTokens tokens: equal names mean an
	// equal prefix. The last may be short, or cover less than the whole prompt.
	Blocks      []uint64
	BlockTokens int

	// A request is the next turn of an earlier one whose Tip is among its Follows. 0 is no tip.
	Tip     uint64
	Follows []uint64

	// Path and Body are set if the trace holds the request itself.
	Path string
	Body []byte
}

// A recorder writes a request when it ends, so a file is only roughly in order
// of arrival. The reader sorts within a window, and sends stragglers late.
const (
	windowRequests = 4096
	windowBytes    = 16 << 20
	maxLateness    = time.Hour
)

// File is a trace on disk: one file, or a folder of them.
type File struct {
	Path  string
	Limit int // read only this many requests; 0 is all
	// Progress, if set, is told how much of the file has been read, once that has taken a while.
	Progress func(percent int)
}

// Requests reads the file from its start. An error ends the sequence.
func (f File) Requests() iter.Seq2[Request, error] {
	return func(yield func(Request, error) bool) {
		names, size, err := listFiles(f.Path)
		if err != nil {
			yield(Request{}, fmt.Errorf("cannot read the trace: %w", err))
			return
		}
		g := &gauge{size: size, began: time.Now(), show: f.Progress}
		read(f.Path, &files{unread: names, open: g.open}, f.Limit)(yield)
	}
}

// Count checks the whole trace and counts its requests. It gives 0 for a pipe, which can be read only once.
func (f File) Count(ctx context.Context) (n int, err error) {
	if info, err := os.Stat(f.Path); err == nil && !info.Mode().IsRegular() && !info.IsDir() {
		return 0, nil
	}
	for _, err := range f.Requests() {
		if err := cmp.Or(err, context.Cause(ctx)); err != nil {
			return 0, err
		}
		n++
	}
	return n, nil
}

// gauge reads one file after another, and shows how far it has got.
type gauge struct {
	io.Closer
	countingReader
	size  int64
	began time.Time
	show  func(percent int)
}

func (g *gauge) open(name string) (io.ReadCloser, error) {
	file, err := os.Open(name)
	g.Closer, g.src = file, file
	return g, err
}

func (g *gauge) Read(p []byte) (int, error) {
	const aWhile = 2 * time.Second
	if g.show != nil && g.size > 0 && time.Since(g.began) > aWhile {
		g.show(int(min(100, 100*g.count/g.size)))
	}
	return g.countingReader.Read(p)
}

func read(name string, records *files, limit int) iter.Seq2[Request, error] {
	return func(yield func(Request, error) bool) {
		defer records.close()
		m := merger{records: records}
		for n := 0; limit == 0 || n < limit; n++ {
			req, err := m.next()
			switch {
			case errors.Is(err, io.EOF) && n > 0:
				return
			case errors.Is(err, io.EOF):
				err = fmt.Errorf("%s: holds no requests; %s", name, formatsHint)
			}
			if !yield(req, err) || err != nil {
				return
			}
		}
	}
}

// merger puts the records' requests in order of time.
type merger struct {
	records *files
	parser  parser
	ended   bool

	file      string // the latest with times of its own
	fileStart time.Duration

	waiting      queue
	waitingBytes int
	pushed       int

	started     bool
	origin, now time.Duration
}

func (m *merger) next() (Request, error) {
	for !m.ended && m.needsMore() {
		if err := m.readRecord(); err != nil {
			return Request{}, err
		}
	}
	if len(m.waiting) == 0 {
		return Request{}, io.EOF
	}
	first := heap.Pop(&m.waiting).(queued)
	req := first.Request
	m.waitingBytes -= req.Size()
	if !m.started {
		m.started, m.origin, m.now = true, req.At, req.At
	}
	if late := m.now - req.At; late > maxLateness {
		return Request{}, place{first.file, req.Line}.fault(fmt.Errorf("its time is %v before that of earlier lines; sort the trace by time", late))
	}
	m.now = max(m.now, req.At)
	req.At = m.now - m.origin
	return req, nil
}

// needsMore reports whether an unread record could hold the next request.
func (m *merger) needsMore() bool {
	switch {
	case len(m.waiting) == 0:
		return true
	case m.parser.format == formatWEKA:
		return m.parser.nextConversationStart() < m.waiting[0].At
	default:
		return m.waiting[0].Timed && len(m.waiting) < windowRequests && m.waitingBytes < windowBytes
	}
}

func (m *merger) readRecord() error {
	record, at, err := m.records.next()
	if errors.Is(err, io.EOF) {
		m.ended = true
		return nil
	}
	if err != nil {
		return err
	}
	requests, err := m.parser.parse(record)
	if err != nil {
		return at.fault(err)
	}
	if at.file != m.file && m.parser.format != formatWEKA && m.parser.timed {
		// Separate traces use the same ids for other text, so merging them would invent hits.
		if m.file != "" && requests[0].At <= m.fileStart {
			return at.fault(fmt.Errorf("its time does not carry on from %s, so they are separate traces; give one of them", m.file))
		}
		m.file, m.fileStart = at.file, requests[0].At
	}
	for _, req := range requests {
		req.Line = at.line
		m.pushed++
		m.waitingBytes += req.Size()
		heap.Push(&m.waiting, queued{req, at.file, m.pushed})
	}
	return nil
}

// Size is about how many bytes of memory the request holds.
func (r Request) Size() int { return len(r.Body) + 8*len(r.Blocks) }

type queued struct {
	Request
	file  string
	order int
}

type queue []queued

func (q queue) Len() int      { return len(q) }
func (q queue) Swap(i, j int) { q[i], q[j] = q[j], q[i] }
func (q *queue) Push(v any)   { *q = append(*q, v.(queued)) }

func (q queue) Less(i, j int) bool {
	if q[i].At != q[j].At {
		return q[i].At < q[j].At
	}
	return q[i].order < q[j].order
}

func (q *queue) Pop() any {
	last := len(*q) - 1
	v := (*q)[last]
	(*q)[last], *q = queued{}, (*q)[:last]
	return v
}
