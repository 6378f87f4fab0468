package slotfile

import (
	"io"
	"os"
	"slices"

	"rekindle/backend/internal/memfile"
	"rekindle/cache"
)

// Parts is the leading tokens of a slot file, cut up as one form stores them.
type Parts struct {
	Form   Form
	Tokens int
	file   *File
	states []state // in order
}

// Cut takes the first tokens, and every state among them that a slot can be rebuilt from.
func (f *File) Cut(form Form, tokens int, checkpoints bool) *Parts {
	f = f.readAs(form.Rows)
	p := &Parts{Form: form, Tokens: tokens, file: f}
	if !form.Stateful {
		return p
	}
	if checkpoints {
		p.states = slices.Clone(f.checkpoints)
	}
	p.states = slices.DeleteFunc(append(p.states, f.live()), func(s state) bool {
		return s.tokens > tokens || f.Tokens[s.tokens-1] < 0 || form.WithDraft && f.draft.state.size > 0 && s.draft.size == 0
	})
	slices.SortStableFunc(p.states, func(a, b state) int { return a.tokens - b.tokens })
	for i := range p.states {
		if !form.WithDraft {
			p.states[i].draft, p.states[i].speculator = span{}, span{}
		}
	}
	return p
}

// Reader gives the whole file.
func (f *File) Reader() io.Reader { return span{0, f.Size}.in(f.r) }

// Block returns a block's payload: the target's rows, and then the draft's.
func (p *Parts) Block(index int) (payload []byte, err error) { return p.appendBlock(nil, index) }

func (p *Parts) appendBlock(payload []byte, index int) (_ []byte, err error) {
	from := index * cache.DefaultBlockTokens
	to := min(from+cache.DefaultBlockTokens, p.Tokens)
	payload = slices.Grow(payload, (to-from)*int(p.Form.TokenBytes()))
	if p.Form.Rows != nil {
		payload, err = p.file.target.rows.appendBlock(payload, from, to)
	}
	if p.Form.Draft != nil && err == nil {
		payload, err = p.file.draft.rows.appendBlock(payload, from, to)
	}
	return payload, err
}

// Snapshots lists the positions that have one, in order.
func (p *Parts) Snapshots() (positions []int) {
	for _, s := range p.states {
		positions = append(positions, s.tokens)
	}
	return slices.Compact(positions)
}

// Snapshot returns the payload of the last one within so many tokens. The live state wins over a checkpoint at its place.
func (p *Parts) Snapshot(tokens int) (size int64, payload io.Reader) {
	return p.stateBy(tokens).payload(p.file.r)
}

func (p *Parts) stateBy(tokens int) (last state) {
	for _, s := range p.states {
		if s.tokens <= tokens {
			last = s
		}
	}
	return last
}

// Prefix is the longest that a slot can be rebuilt with, of at most so many tokens.
func (p *Parts) Prefix(tokens int) int {
	tokens = min(tokens, p.Tokens)
	switch {
	case p.Form.Stateful:
		return p.stateBy(tokens).tokens
	case p.Form.Whole && tokens < p.Tokens:
		return 0
	}
	return tokens
}

// Bytes is about the size of what Write makes.
func (p *Parts) Bytes(tokens int) int64 {
	if p.Form.Whole {
		return p.file.Size
	}
	snapshot, _ := p.Snapshot(tokens)
	return p.Form.FileBytes(tokens, snapshot)
}

// Write makes a slot file of a length that Prefix has given.
func (p *Parts) Write(file *os.File, tokens int) error {
	memfile.Reserve(file, p.Bytes(tokens))
	if p.Form.Whole {
		_, err := io.Copy(file, p.file.Reader())
		return err
	}
	w, err := NewWriter(file, p.Form, p.file.First(tokens), func(w io.Writer) error {
		_, payload := p.Snapshot(tokens)
		_, err := io.Copy(w, payload)
		return err
	})
	var payload []byte
	for i := 0; err == nil && w.left > 0 && w.tokenBytes > 0; i++ {
		if payload, err = p.appendBlock(payload[:0], i); err == nil {
			err = w.Add(payload, int(int64(len(payload))/w.tokenBytes))
		}
	}
	if err != nil {
		return err
	}
	return w.Finish()
}
