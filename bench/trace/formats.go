package trace

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/cespare/xxhash/v2"
	"github.com/tidwall/gjson"
)

const formatsHint = "a trace has one JSON object a line, in the Mooncake, Bailian or WEKA format, or an OpenAI request"

const (
	formatMooncake = "Mooncake"
	formatBailian  = "Bailian"
	formatWEKA     = "WEKA"
	formatOpenAI   = "OpenAI"

	mooncakeBlockTokens = 512
	bailianBlockTokens  = 16
	wekaBlockTokens     = 64
	// wekaStagger separates the starts of conversations, each of which has its own clock.
	wekaStagger = 30 * time.Second
)

// parser turns records into requests. The first record sets the format.
type parser struct {
	format      string
	timed       bool
	records     int
	blockTokens int // of Mooncake records that do not give it; 0 until one has shown it
}

func (p *parser) nextConversationStart() time.Duration {
	return time.Duration(p.records) * wekaStagger
}

func (p *parser) parse(record []byte) ([]Request, error) {
	if !gjson.ValidBytes(record) {
		return nil, fmt.Errorf("not valid JSON: %w", json.Unmarshal(record, &struct{}{}))
	}
	object := gjson.ParseBytes(record)
	f := fieldsOf(object)
	var format string
	var requests []Request
	switch {
	case f.has("requests"):
		format, requests = formatWEKA, p.weka(f)
	case f.has("body"), f.has("messages"), f.has("prompt"), f.has("input"):
		format, requests = formatOpenAI, []Request{openAI(f, object)}
	case f.has("hash_ids") && f.has("chat_id") && f.has("turn"):
		format, requests = formatBailian, []Request{bailian(f)}
	case f.has("hash_ids"), f.has("input_length"):
		format, requests = formatMooncake, []Request{p.mooncake(f)}
	default:
		return nil, errors.New(`no "hash_ids", "requests", "messages", "prompt" or "body"; ` + formatsHint)
	}
	timed := format == formatWEKA || requests[0].Timed
	if p.records == 0 {
		p.format, p.timed = format, timed
	}
	p.records++
	switch {
	case f.err != nil:
		return nil, f.err
	case format != p.format:
		return nil, fmt.Errorf("a record in the %s format, in a trace in the %s format; keep to one format", format, p.format)
	case timed != p.timed:
		return nil, errors.New(`only some records have a "timestamp"; give all of them one, or none`)
	}
	return requests, nil
}

func timestamp(f *fields, unit time.Duration) (at time.Duration, timed bool) {
	if !f.has("timestamp") {
		return 0, false
	}
	return f.time("timestamp", unit), true
}

// hashed reads what Mooncake and Bailian records have in common.
func hashed(f *fields, timeUnit time.Duration) Request {
	req := Request{InputTokens: f.tokens("input_length"), OutputTokens: f.tokensOr("output_length", 1), Blocks: f.blocks(0)}
	req.At, req.Timed = timestamp(f, timeUnit)
	return req
}

// bailian reads a record of Alibaba's Qwen traces, in which "chat_id" names one request.
func bailian(f *fields) Request {
	req := hashed(f, time.Second)
	req.BlockTokens = f.tokensOr("block_size", bailianBlockTokens)
	checkBlocks(f, req)
	name := func(field string) uint64 { return xxhash.Sum64String(idText(f.values[field])) }
	req.Tip, req.Follows = name("chat_id"), []uint64{name("parent_chat_id")}
	return req
}

// blockTokensOf finds the power of two that cuts a prompt into its ids, the last of which may be short.
// With two ids or more there is at most one. Some traces give a short last block no id, which is tried second.
func blockTokensOf(req Request) int {
	found := mooncakeBlockTokens
	for size := maxTokens; size > 0; size /= 2 {
		if (req.InputTokens+size-1)/size == len(req.Blocks) {
			return size
		}
		if req.InputTokens/size == len(req.Blocks) {
			found = size
		}
	}
	return found
}

func (p *parser) mooncake(f *fields) Request {
	req := hashed(f, time.Millisecond)
	if p.blockTokens == 0 && len(req.Blocks) > 1 && !f.has("block_size") {
		p.blockTokens = mooncakeBlockTokens
		if !fits(req, mooncakeBlockTokens) {
			p.blockTokens = blockTokensOf(req)
		}
	}
	req.BlockTokens = f.tokensOr("block_size", cmp.Or(p.blockTokens, mooncakeBlockTokens))
	checkBlocks(f, req)
	if f.err != nil {
		return req
	}
	// The format names no conversations. A next turn repeats the last whole block;
	// if that is the first, it is a system prompt that strangers repeat too.
	if whole := min(len(req.Blocks), req.InputTokens/req.BlockTokens); whole > 1 {
		req.Tip = req.Blocks[whole-1]
	}
	req.Follows = req.Blocks
	return req
}

func fits(req Request, blockTokens int) bool {
	whole, begun := req.InputTokens/blockTokens, (req.InputTokens+blockTokens-1)/blockTokens
	return whole <= len(req.Blocks) && len(req.Blocks) <= begun
}

// checkBlocks refuses ids that do not cover the prompt: their block size is not the one assumed.
func checkBlocks(f *fields, req Request) {
	if req.BlockTokens == 0 {
		f.fail(`"block_size" must be at least 1`)
		return
	}
	if n := len(req.Blocks); n > 0 && !fits(req, req.BlockTokens) {
		f.fail(`%d hash ids do not fit %d tokens in blocks of %d; correct the length, or give "block_size"`, n, req.InputTokens, req.BlockTokens)
	}
}

func (p *parser) weka(f *fields) []Request {
	c := conversation{
		id:          link(uint64(p.records), 1),
		start:       p.nextConversationStart(),
		blockTokens: f.tokensOr("block_size", wekaBlockTokens),
	}
	switch scope := strings.ToLower(strings.TrimSpace(f.values["hash_id_scope"].String())); scope {
	case "global":
	case "local", "":
		c.seed = c.id
	default:
		f.fail(`"hash_id_scope" is %.40q; it must be "local" or "global"`, scope)
	}
	return c.requests(f)
}

// conversation is a WEKA line, or a sub-agent within one.
type conversation struct {
	id, seed    uint64
	start       time.Duration
	blockTokens int
}

func (c conversation) requests(parent *fields) []Request {
	list := parent.values["requests"]
	if !list.IsArray() {
		parent.fail(`"requests" must be a list`)
		return nil
	}
	var requests []Request
	n := 0
	for _, item := range list.ForEach {
		n++
		f := fieldsOf(item)
		at := f.time("t", time.Second)
		if at > time.Duration(1<<62)-c.start {
			f.fail(`"t" is too far from the conversation's start`)
		}
		if f.has("requests") {
			sub := c
			sub.id = link(c.id, uint64(n))
			// A sub-agent that seems to begin before it was called has its own clock.
			if f.values["requests"].Get("0.t").Float() < at.Seconds() {
				sub.start += at
			}
			requests = append(requests, sub.requests(f)...)
		} else {
			req := Request{
				At: c.start + at, Timed: true,
				InputTokens: f.tokens("in"), OutputTokens: f.tokensOr("out", 1),
				Blocks: f.blocks(c.seed), BlockTokens: c.blockTokens,
				Tip: c.id, Follows: []uint64{c.id},
			}
			checkBlocks(f, req)
			requests = append(requests, req)
		}
		if f.err != nil {
			parent.fail("request %d: %w", n, f.err)
			return nil
		}
	}
	return requests
}
