package proxy

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/tidwall/gjson"
	"golang.org/x/sync/errgroup"

	"rekindle/backend"
	"rekindle/proxy/wire"
)

// promptList is a request with a list of prompts, for an engine whose KV can be saved and restored only a prompt
// at a time. Each prompt goes through the adapter as a request of its own, and the client gets one reply.
// It implements backend.ActiveRequest.
type promptList struct {
	x       *exchange
	list    *wire.List
	request backend.Request // without its body
	atOnce  int
	stop    context.CancelFunc

	// These are for emit.
	emitting sync.Mutex
	head     chan replyHead
	out      *io.PipeWriter
	begun    bool
	replyID  string

	mu       sync.Mutex
	identity backend.Identity
	counts   backend.Outcome
	reuse    backend.Reuse
}

type replyHead struct {
	status int
	header http.Header
}

// refusedPrompt is the engine's answer to one prompt that it would not serve. It fails the whole list, as on the bare engine.
type refusedPrompt struct {
	head replyHead
	body []byte
}

func (refusedPrompt) Error() string { return "the engine refused a prompt of the list" }

func (x *exchange) newPromptList(req *backend.Request, atOnce int) *promptList {
	l := &promptList{x: x, list: wire.NewList(req.Body), request: *req, atOnce: atOnce, head: make(chan replyHead, 1), stop: func() {}}
	l.request.Body = nil
	return l
}

// send returns once the joint reply has begun. Closing its body ends the prompts that still run, and waits for them.
func (l *promptList) send(ctx context.Context) (*http.Response, error) {
	ctx, l.stop = context.WithCancel(ctx)
	body := listBody{stop: l.stop, ended: make(chan struct{})}
	body.PipeReader, l.out = io.Pipe()
	var err error
	go func() {
		defer close(body.ended)
		defer close(l.head)
		err = l.run(ctx)
		l.out.CloseWithError(err)
	}()
	first, begun := <-l.head
	if !begun {
		body.Close()
		return nil, err
	}
	// The pipe tells an end from a break, as chunks do.
	return &http.Response{StatusCode: first.status, Header: first.header, Body: body, ContentLength: -1, TransferEncoding: []string{"chunked"}}, nil
}

type listBody struct {
	*io.PipeReader
	stop  context.CancelFunc
	ended chan struct{}
}

func (b listBody) Close() error {
	b.stop()
	err := b.PipeReader.Close()
	<-b.ended
	return err
}

func (l *promptList) run(ctx context.Context) error {
	prompts, running := errgroup.WithContext(ctx)
	prompts.SetLimit(l.atOnce)
	heads, replies := make([]replyHead, l.list.Len()), make([][]byte, l.list.Len())
	for i := range replies {
		prompts.Go(func() (err error) {
			if err = running.Err(); err == nil {
				heads[i], replies[i], err = l.ask(running, i)
			}
			return err
		})
	}
	err := prompts.Wait()
	refused, isRefusal := errors.AsType[refusedPrompt](err)
	switch {
	case isRefusal && l.begun:
		return l.emit(refused.head, slices.Concat([]byte("data: "), bytes.TrimSpace(refused.body), []byte("\n\n")))
	case isRefusal:
		return l.emit(refused.head, refused.body)
	case err != nil:
		return err
	case l.begun: // what is left of each stream is its closing event, if the API has one
		return l.emit(heads[0], replies[0])
	}
	return l.emit(heads[0], l.list.Join(replies))
}

// emit gives the reply its head, the first time, and its next bytes. The reply's reader sets the pace.
func (l *promptList) emit(head replyHead, text []byte) error {
	l.emitting.Lock()
	defer l.emitting.Unlock()
	if !l.begun {
		l.begun = true
		l.head <- head
	}
	if len(text) == 0 {
		return nil
	}
	_, err := l.out.Write(text)
	return err
}

// ask has the engine answer one prompt. It emits a stream's events as they come, and returns the rest of the reply.
func (l *promptList) ask(ctx context.Context, i int) (head replyHead, rest []byte, err error) {
	x, req, format := l.x, l.request, l.x.request.Format
	one, err := format.Parse(l.list.Body(i), req.Tenant)
	if err != nil {
		return head, nil, err
	}
	req.Body, req.Hashes, req.Prompts, req.Header = one.Body, one.Hashes, 1, req.Header.Clone()
	one.Release()
	admitted, err := x.lease.Adapter().Begin(ctx, req)
	if err != nil {
		return head, nil, err
	}
	reader := format.NewReader(false, admitted.Prefilled)
	reader.AddPrefillTime(admitted.PrefillTook)
	reader.ExpectOneOf(x.request)
	sent := time.Now()
	finish := sync.OnceFunc(func() { l.add(admitted, reader.Reply, sent) })
	defer finish()

	req = admitted.Apply(req)
	resp, err := send(ctx, x.lease, x.original, req.Header, req.Body)
	if err != nil {
		return head, nil, err
	}
	defer resp.Body.Close()
	head = replyHead{resp.StatusCode, resp.Header}
	if resp.StatusCode == http.StatusOK && isEventStream(resp) {
		rest, err = l.relay(i, head, resp.Body, &reader, admitted, finish)
		return head, rest, err
	}
	switch rest, err = io.ReadAll(resp.Body); {
	case err != nil:
		return head, nil, err
	case resp.StatusCode != http.StatusOK:
		return head, nil, refusedPrompt{head, rest}
	}
	return head, reader.Whole(rest), nil
}

// relay emits one prompt's events. It calls finish before the last, so that a client with the whole reply finds every save pending.
func (l *promptList) relay(i int, head replyHead, body io.Reader, reader *wire.Reader, active backend.ActiveRequest, finish func()) (closing []byte, err error) {
	responding := sync.OnceFunc(active.Responding)
	for lines := bufio.NewReader(body); ; {
		line, err := lines.ReadBytes('\n')
		if errors.Is(err, io.EOF) {
			return nil, io.ErrUnexpectedEOF // a whole stream has ended at its last event
		} else if err != nil {
			return nil, err
		}
		line, event := reader.Line(nil, line)
		data := wire.EventData(line)
		switch event {
		case wire.Token:
			responding()
		case wire.Last:
			finish()
		case wire.Other:
		}
		switch {
		case reader.Failed:
			return nil, refusedPrompt{head, []byte(reader.Failure)}
		case string(data) == "[DONE]":
			return []byte("data: [DONE]\n\n"), nil
		case data != nil:
			err = l.emit(head, slices.Concat([]byte("data: "), l.list.Renumber(data, i, l.firstID(data)), []byte("\n\n")))
		case bytes.HasPrefix(line, []byte(":")): // the engine's keep-alive
			err = l.emit(head, []byte(":\n\n"))
		}
		if err != nil || event == wire.Last {
			return nil, err
		}
	}
}

// firstID is the id of the first event that had one, which all then carry.
func (l *promptList) firstID(event []byte) string {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.replyID = cmp.Or(l.replyID, gjson.GetBytes(event, "id").Str)
	return l.replyID
}

// add ends one prompt.
func (l *promptList) add(active backend.Admission, reply wire.Reply, sent time.Time) {
	reuse := active.Finish(backend.Outcome{
		Complete: reply.Finished && !reply.Failed, Prefill: reply.Prefill, Recomputed: reply.Recomputed,
		PromptTokens: reply.PromptTokens, CachedTokens: reply.CachedTokens, CompletionTokens: reply.CompletionTokens,
	})
	l.mu.Lock()
	defer l.mu.Unlock()
	l.identity = active.Identity()
	l.counts.PromptTokens += max(reply.PromptTokens, 0)
	l.counts.CachedTokens += max(reply.CachedTokens, 0)
	l.counts.CompletionTokens += max(reply.CompletionTokens, 0)
	l.counts.Prefill += reply.Prefill + active.PrefillTook
	l.reuse.Restored += min(reuse.Restored, max(reply.CachedTokens, 0))
	l.reuse.Held += reuse.Held
	l.reuse.Took += reuse.Took
	if first := sent.Add(reply.Prefill); reply.Prefill > 0 && (l.reuse.FirstToken.IsZero() || first.Before(l.reuse.FirstToken)) {
		l.reuse.FirstToken = first
	}
}

// total gives a reply the counts of all its prompts. The engine's own usage for a list, which the client gets, is that of just one.
func (l *promptList) total(reply *wire.Reply, elapsed time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if c := l.counts; c.PromptTokens > 0 {
		reply.PromptTokens, reply.CachedTokens, reply.CompletionTokens = c.PromptTokens, c.CachedTokens, c.CompletionTokens
		reply.Prefill = min(c.Prefill, elapsed) // prompts that share a batch each count its time
	}
}

func (l *promptList) Identity() backend.Identity {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.identity
}

func (*promptList) Responding() {}

func (l *promptList) Finish(backend.Outcome) backend.Reuse {
	l.stop()
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.reuse
}

func (*promptList) PromptTokens() []int32 { return nil }
