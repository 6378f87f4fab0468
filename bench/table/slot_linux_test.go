//go:build e2e

package table_test

import (
	"bufio"
	endian "encoding/binary"
	"os"
	"path/filepath"
	"testing"

	openai "github.com/sashabaranov/go-openai"
	"github.com/tidwall/gjson"
)

// fillSlot gives the engine KV for all of a prompt but its end, in seconds where a CPU's prefill takes many minutes.
// The engine computes the first tokens, and their rows are repeated for the rest. So the KV has its
// true size and layout, but not the prompt's values, on which the time of a restore does not depend.
func fillSlot(b *testing.B, c *contender, request openai.ChatCompletionRequest) {
	const computed, end = 64, 8
	call := func(api string, body object) gjson.Result {
		reply, err := c.engine.Post(b.Context(), api, body)
		must(b, err)
		return gjson.ParseBytes(reply)
	}
	text := call("/apply-template", object{"messages": request.Messages}).Get("prompt").Str
	var tokens []uint32
	for _, token := range call("/tokenize", object{"content": text, "add_special": true}).Get("tokens").Array() {
		tokens = append(tokens, uint32(token.Uint()))
	}
	call("/completion", object{"prompt": tokens[:computed], "n_predict": 1})
	c.slot(b, "save")

	path := filepath.Join(c.slotDir, plainFile)
	short, err := os.ReadFile(path)
	must(b, err)
	file, err := os.Create(path)
	must(b, err)
	defer file.Close()
	long := bufio.NewWriterSize(file, 1<<20)
	stretchSlot(b, long, short, tokens[:len(tokens)-end])
	must(b, long.Flush())
	c.slot(b, "restore")
}

// stretchSlot writes a slot file for more tokens than it has. backend/llamacpp/internal/slotfile has the layout.
func stretchSlot(b *testing.B, out *bufio.Writer, slot []byte, tokens []uint32) {
	const wrapped, cellBytes = 0xFFFFFFFF, 12
	refuse := func(unless bool) {
		if !unless {
			b.Fatal("only the slot file of a full-attention model with flash attention can be stretched; set PREFILL=1")
		}
	}
	take := func(n int) (taken []byte) {
		refuse(n <= len(slot))
		taken, slot = slot[:n], slot[n:]
		return taken
	}
	word := func() uint32 { return endian.LittleEndian.Uint32(take(4)) }
	put := func(values ...any) {
		for _, value := range values {
			must(b, endian.Write(out, endian.LittleEndian, value))
		}
	}
	count := uint32(len(tokens))

	magic, version := word(), word()
	head := take(4 * int(word()))
	if endian.LittleEndian.Uint32(head) == wrapped {
		put(magic, version, count+4, head[:8], count, tokens, uint32(0))
	} else {
		put(magic, version, count, tokens)
	}
	streams, rows := word(), int(word())
	refuse(streams == 1)
	put(streams, count)
	cell := take(rows * cellBytes)[:cellBytes]
	for position := range count {
		put(position, cell[4:])
	}
	transposed, layers := word(), word()
	refuse(transposed == 0)
	put(transposed, layers)
	if version >= 4 {
		put(take(8))
	}
	for range 2 * layers {
		section := take(12)
		put(section)
		rowBytes := int(endian.LittleEndian.Uint32(section[4:]))
		sample := take(rows * rowBytes)
		for left := len(tokens); left > 0; left -= rows {
			_, err := out.Write(sample[:min(left, rows)*rowBytes])
			must(b, err)
		}
	}
	// What may follow is an empty list of checkpoints.
	refuse(len(slot) <= 12)
	put(slot)
}
