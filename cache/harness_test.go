package cache

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/cespare/xxhash/v2"
	"go.uber.org/goleak"
)

var ctx = context.Background()

// children are the parts that this test binary can play in a process of its own.
var children = map[string]func(){}

const childVariable = "REKINDLE_TEST_CHILD"

func TestMain(m *testing.M) {
	if play := children[os.Getenv(childVariable)]; play != nil {
		play()
		return
	}
	code := m.Run()
	stopSeaweed()
	if err := goleak.Find(); code == 0 && err != nil {
		fmt.Println(err)
		code = 1
	}
	os.Exit(code)
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// open fills in a temporary directory and 64 MiB. The store is closed with the test, if not before.
func open(t testing.TB, opts Options) *Store {
	t.Helper()
	if opts.Dir == "" {
		opts.Dir = t.TempDir()
	}
	if opts.MaxSize == 0 {
		opts.MaxSize = 64 << 20
	}
	s, err := Open(opts)
	must(t, err)
	t.Cleanup(func() { s.Close() })
	return s
}

func reopen(t testing.TB, s *Store) *Store {
	t.Helper()
	must(t, s.Close())
	return open(t, s.opts)
}

// memoryDir is for tests of many commits, where waiting for the disk would prove nothing.
func memoryDir(t testing.TB) string {
	dir, err := os.MkdirTemp("/dev/shm", "rekindle-test-")
	if err != nil {
		return t.TempDir()
	}
	t.Cleanup(func() { os.RemoveAll(dir) })
	return dir
}

// exclusively runs work while nothing else writes KV.
func exclusively(t testing.TB, s *Store, work func()) {
	t.Helper()
	must(t, s.budget.Exclusively(ctx, func() error { work(); return nil }))
}

func kvPath(s *Store) string { return filepath.Join(s.Dir(), "kv.db") }

func dirBytes(t testing.TB, dir string) (total int64) {
	entries, err := os.ReadDir(dir)
	must(t, err)
	for _, e := range entries {
		if info, err := e.Info(); err == nil {
			total += info.Size()
		}
	}
	return total
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}

// prompt is a chain with made-up KV. As in a model, a token's KV depends on
// the namespace and on every token up to it, so KV from elsewhere never passes.
type prompt struct {
	Chain
	tokenBytes int
}

// newPrompt has blocks of 4 tokens, and shares no token with one of another seed.
func newPrompt(seed, tokens, tokenBytes int) prompt {
	p := prompt{Chain{Namespace: Namespace{Fingerprint: "model", Label: "a model"}, BlockTokens: 4, Tokens: make([]int32, tokens)}, tokenBytes}
	for i := range p.Tokens {
		p.Tokens[i] = int32(seed<<12 + i)
	}
	return p
}

func (p prompt) of(tenant string) prompt {
	p.Namespace.Tenant = tenant
	return p
}

// cut keeps n tokens and adds more.
func (p prompt) cut(n int, more ...int32) prompt {
	p.Tokens = slices.Concat(p.Tokens[:n], more)
	return p
}

func appendTokens(b []byte, tokens []int32) []byte {
	for _, t := range tokens {
		b = binary.BigEndian.AppendUint32(b, uint32(t))
	}
	return b
}

func (p prompt) kv(from, to int) []byte {
	h := xxhash.New()
	_, _ = h.WriteString(p.Namespace.Fingerprint + "\x00" + p.Namespace.Tenant + "\x00" + p.Namespace.Salt)
	_, _ = h.Write(appendTokens(nil, p.Tokens[:from]))
	kv := make([]byte, 0, (to-from)*p.tokenBytes+8)
	for i := from; i < to; i++ {
		_, _ = h.Write(appendTokens(nil, p.Tokens[i:i+1]))
		end, random := len(kv)+p.tokenBytes, rand.NewPCG(h.Sum64(), 0)
		for len(kv) < end {
			kv = binary.LittleEndian.AppendUint64(kv, random.Uint64())
		}
		kv = kv[:end]
	}
	return kv
}

func (p prompt) block(i int) ([]byte, error) {
	return p.kv(i*p.Sized().BlockTokens, min((i+1)*p.Sized().BlockTokens, len(p.Tokens))), nil
}

func (p prompt) save(t testing.TB, s *Store) prompt {
	t.Helper()
	must(t, s.Save(ctx, p.Chain, p.block))
	return p
}

func (p prompt) trySnapshot(s *Store) error {
	state := p.kv(0, len(p.Tokens))
	return s.SaveSnapshot(ctx, p.Chain, int64(len(state)), bytes.NewReader(state))
}

func (p prompt) snapshot(t testing.TB, s *Store) prompt {
	t.Helper()
	must(t, p.trySnapshot(s))
	return p
}

// restore returns how many tokens the store gave back. A wrong byte, or an error that is not the store's own, fails the test.
func (p prompt) restore(t testing.TB, s *Store) (tokens int) {
	t.Helper()
	m := s.Match(p.Chain)
	n, err := s.Load(ctx, m, func(i int, payload []byte) error {
		b := m.Blocks[i]
		if len(payload) != b.Tokens*p.tokenBytes || !bytes.HasPrefix(payload, p.kv(tokens, tokens+b.Used)) {
			t.Errorf("block %d has the wrong bytes", i)
		}
		tokens += b.Used
		return nil
	})
	if (err != nil && !AlreadyCounted(err)) || m.First(n).Tokens != tokens {
		t.Errorf("Load reports %d tokens after handing over %d: %v", m.First(n).Tokens, tokens, err)
	}
	return tokens
}

func (p prompt) restoreSnapshot(t testing.TB, s *Store) int {
	t.Helper()
	m := s.MatchSnapshot(p.Chain)
	if len(m.Blocks) == 0 {
		return 0
	}
	var state bytes.Buffer
	err := s.LoadSnapshot(ctx, m, &state)
	want := p.kv(0, m.Tokens)
	if !bytes.HasPrefix(want, state.Bytes()) || (err == nil && state.Len() != len(want)) {
		t.Errorf("the snapshot at %d has the wrong bytes", m.Tokens)
	}
	if err == nil {
		return m.Tokens
	}
	if !AlreadyCounted(err) {
		t.Errorf("LoadSnapshot: %v", err)
	}
	return 0
}

func (p prompt) expect(t testing.TB, s *Store, want int) {
	t.Helper()
	if got := p.restore(t, s); got != want {
		t.Fatalf("restored %d tokens, want %d (%+v)", got, want, s.Counters())
	}
}

func (p prompt) expectSnapshot(t testing.TB, s *Store, want int) {
	t.Helper()
	if got := p.restoreSnapshot(t, s); got != want {
		t.Fatalf("restored a snapshot of %d tokens, want %d (%+v)", got, want, s.Counters())
	}
}

// flipIn flips a bit in every copy of some bytes in a file.
func flipIn(t testing.TB, path string, needle []byte) {
	t.Helper()
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	must(t, err)
	defer f.Close()
	data, err := io.ReadAll(f)
	must(t, err)
	if !bytes.Contains(data, needle) {
		t.Fatalf("%s does not hold the bytes to damage", path)
	}
	for at := bytes.Index(data, needle); at >= 0; at = bytes.Index(data, needle) {
		data[at] ^= 1
		_, err = f.WriteAt(data[at:at+1], int64(at))
		must(t, err)
	}
}
