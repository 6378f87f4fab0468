package day

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"rekindle/bench"
)

// A real day's pauses are longer, but so is all that a real model does in them.
const (
	// UserPause comes between two turns.
	UserPause = 250 * time.Millisecond
	// toolPause comes between a reply and the request that has its tool's result.
	toolPause = 25 * time.Millisecond
)

// Player plays one day to one server, and remembers that server's replies.
type Player struct {
	Client *bench.Client

	mu      sync.Mutex
	replies map[string]string // by their marks, as a JSON string has them
}

// Exchange is a request as it was sent, and its reply.
type Exchange struct {
	bench.Reply
	Who  string
	Chat []byte
}

// Generated is the reply as the day's models wrote it: they begin with a space, which some parsers take off.
func (e Exchange) Generated() string { return " " + strings.TrimSpace(e.Text) }

// Play sends a part's requests for a model. It returns them in the recording's order.
func (p *Player) Play(ctx context.Context, part Part, model string) (exchanges []Exchange, err error) {
	if p.replies == nil {
		p.replies = map[string]string{}
	}
	for i, turn := range part.Turns {
		if i > 0 {
			time.Sleep(UserPause)
		}
		played, err := p.playTurn(ctx, turn, model)
		if err != nil {
			return nil, fmt.Errorf("%s, after %s: %w", turn.Who, part.After, err)
		}
		exchanges = append(exchanges, played...)
	}
	return exchanges, nil
}

// playTurn sends each request as soon as it can be written, so subagents and side requests overlap as they do in the agent.
func (p *Player) playTurn(ctx context.Context, turn Turn, model string) ([]Exchange, error) {
	exchanges, failures := make([]Exchange, len(turn.Requests)), make([]error, len(turn.Requests))
	ended := map[string]chan struct{}{}
	var sending sync.WaitGroup
	for i, request := range turn.Requests {
		var awaited []chan struct{}
		for _, mark := range marks.FindAll(request.Chat, -1) {
			if end, ok := ended[string(mark)]; ok {
				awaited = append(awaited, end)
			}
		}
		end := make(chan struct{})
		ended[request.Reply] = end
		sending.Go(func() {
			defer close(end)
			for _, earlier := range awaited {
				<-earlier
			}
			if len(awaited) > 0 {
				time.Sleep(toolPause)
			}
			exchanges[i], failures[i] = p.send(ctx, request, model)
			exchanges[i].Who = turn.Who
		})
	}
	sending.Wait()
	return exchanges, errors.Join(failures...)
}

func (p *Player) send(ctx context.Context, request Request, model string) (e Exchange, err error) {
	p.mu.Lock()
	e.Chat = marks.ReplaceAllFunc(request.Chat, func(mark []byte) []byte { return []byte(p.replies[string(mark)]) })
	p.mu.Unlock()
	if e.Chat, err = sjson.SetBytes(e.Chat, "model", model); err == nil {
		e.Chat, err = sjson.SetBytes(e.Chat, "temperature", 0)
	}
	if err != nil {
		return e, err
	}
	e.Reply, err = p.Client.Send(ctx, chatPath, e.Chat)
	quoted := gjson.AppendJSONString(nil, e.Text)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.replies[request.Reply] = string(quoted[1 : len(quoted)-1])
	return e, err
}

// Seconds gives the sum of the times to the first token, and their 95th percentile by nearest rank.
func Seconds(exchanges []Exchange) (sum, p95 float64) {
	times := make([]float64, len(exchanges))
	for i, e := range exchanges {
		times[i] = e.TTFT.Seconds()
		sum += times[i]
	}
	slices.Sort(times)
	return sum, times[(95*len(times)+99)/100-1]
}
