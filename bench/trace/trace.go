// Package trace reads recorded traffic: Mooncake and WEKA traces, and OpenAI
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

// File is a trace on disk.
type File struct {
	Path  string
	Limit int // read only this many requests; 0 is all
	// Progress, if set, is told how much of the file has been read, once that has taken a while.
	Progress func(percent int)
}

// Requests reads the file from its start. An error ends the sequence.
func (f File) Requests() iter.Seq2[Request, error] {
	return func(yield func(Request, error) bool) {
		file, err := os.Open(f.Path)
		if err != nil {
			yield(Request{}, fmt.Errorf("cannot read the trace: %w", err))
			return
		}
		defer file.Close()
		var src io.Reader = file
		if info, err := file.Stat(); err == nil && info.Size() > 0 && f.Progress != nil {
			src = &gauge{countingReader{src: file}, info.Size(), time.Now(), f.Progress}
		}
		read(f.Path, src, f.Limit)(yield)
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

type gauge struct {
	countingReader
	size  int64
	began time.Time
	show  func(percent int)
}

func (g *gauge) Read(p []byte) (int, error) {
	const aWhile = 2 * time.Second
	if time.Since(g.began) > aWhile {
		g.show(int(min(100, 100*g.count/g.size)))
	}
	return g.countingReader.Read(p)
}

func read(name string, src io.Reader, limit int) iter.Seq2[Request, error] {
	return func(yield func(Request, error) bool) {
		text, closeText, err := openText(src)
		if err != nil {
			yield(Request{}, fmt.Errorf("%s: %w", name, err))
			return
		}
		defer closeText()
		m := merger{records: newSplitter(text)}
		for n := 0; limit == 0 || n < limit; n++ {
			req, err := m.next()
			switch {
			case errors.Is(err, io.EOF) && n > 0:
				return
			case errors.Is(err, io.EOF):
				err = fmt.Errorf("%s: holds no requests; %s", name, formatsHint)
			case err != nil:
				err = fmt.Errorf("%s: %w", name, err)
			}
			if !yield(req, err) || err != nil {
				return
			}
		}
	}
}

// lineError is a fault in the record that starts on a line.
type lineError struct {
	line  int
	cause error
}

func (e lineError) Error() string { return fmt.Sprintf("line %d: %v", e.line, e.cause) }
func (e lineError) Unwrap() error { return e.cause }

// merger puts the records' requests in order of time.
type merger struct {
	records *splitter
	parser  parser
	ended   bool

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
	req := heap.Pop(&m.waiting).(queued).Request
	m.waitingBytes -= req.Size()
	if !m.started {
		m.started, m.origin, m.now = true, req.At, req.At
	}
	if late := m.now - req.At; late > maxLateness {
		return Request{}, lineError{req.Line, fmt.Errorf("its time is %v before that of earlier lines; sort the trace by time", late)}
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
	record, line, err := m.records.next()
	if errors.Is(err, io.EOF) {
		m.ended = true
		return nil
	}
	var requests []Request
	if err == nil {
		requests, err = m.parser.parse(record)
	}
	if err != nil {
		return lineError{line, err}
	}
	for _, req := range requests {
		req.Line = line
		m.pushed++
		m.waitingBytes += req.Size()
		heap.Push(&m.waiting, queued{req, m.pushed})
	}
	return nil
}

// Size is about how many bytes of memory the request holds.
func (r Request) Size() int { return len(r.Body) + 8*len(r.Blocks) }

type queued struct {
	Request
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
