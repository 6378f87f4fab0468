package plugin

import (
	"bytes"
	"encoding/binary"
	"io"
	"testing"

	"rekindle/backend"
	"rekindle/cache"
)

func TestThePythonClientLoadsThroughSharedMemory(t *testing.T) {
	b := newBed(t, bedOptions{})
	b.python([]string{"REKINDLE_STORE=" + b.store.Dir()}, "tests/test_ring.py")
}

func TestTheRingIsReadyBeforeAPluginsFirstLoad(t *testing.T) {
	b := newBed(t, bedOptions{})
	b.connect("boot", b.adapter.url)
	equal(t, "there is a spare ring", b.adapter.server.spareRing.Load() != nil, true)
}

// largeLoad stores one block that is worth the ring, and returns the call that loads it.
func largeLoad(t *testing.T) (b *bed, p *fakePlugin, call message, block []byte) {
	b = newBed(t, bedOptions{})
	p, block = b.connect("boot", b.adapter.url), bytes.Repeat([]byte("kv"), minRingLoad)
	chain := cache.Chain{Namespace: cache.Namespace{Fingerprint: testFingerprint}, BlockTokens: testBlockTokens, Tokens: prompt(0, 1)}
	if err := b.store.Save(t.Context(), chain, func(int) ([]byte, error) { return block, nil }); err != nil {
		t.Fatal(err)
	}
	call = about("load", b.begin(backend.Request{}).ticket.ID)
	call.Bulk = true
	return b, p, call, block
}

func TestAPluginThatDoesNotAskForTheRingIsNotOfferedIt(t *testing.T) {
	_, p, call, block := largeLoad(t)
	equal(t, "the call's error", p.send(call, tokenBytes(prompt(0, 1))), nil)
	part, body := p.next()
	equal(t, "the answer", part.Op, "part")
	equal(t, "its body is the block", bytes.Equal(body, block), true)
}

func TestAPluginThatTakesMoreThanIsVerifiedGetsNoEnd(t *testing.T) {
	b, p, call, block := largeLoad(t)
	call.Ring = true
	equal(t, "the bytes on offer", p.call(call, prompt(0, 1)).Bytes, int64(len(block)))
	equal(t, "the answer's error", p.send(message{Op: "ring", Ring: true}, nil), nil)
	equal(t, "the count's error", binary.Write(p, binary.LittleEndian, int64(len(block)+1)), nil)
	rest, _ := io.ReadAll(p) // until the proxy hangs up
	equal(t, "an end came", bytes.Contains(rest, []byte("end")), false)
	equal(t, "the store's errors", b.store.Counters().Errors, 0)
}
