package cache

import (
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"rekindle/cache/internal/blocks"
	"rekindle/cache/internal/boltfile"
)

// randomEdit grows, hashes or edits an earlier prompt. Three token values make near misses common.
func randomEdit(random *rand.Rand, earlier []prompt) prompt {
	p := newPrompt(0, 0, 24).of([]string{"", "b"}[random.IntN(2)])
	if len(earlier) > 0 && random.IntN(8) > 0 {
		p = earlier[random.IntN(len(earlier))]
	}
	more := make([]int32, random.IntN(10))
	for i := range more {
		more[i] = []int32{0, 7, -1}[random.IntN(3)]
	}
	return p.cut(min(len(p.Tokens), random.IntN(2*len(p.Tokens)+1)), more...)
}

func longestShared(saved []prompt, p prompt) (most int) {
	for _, q := range saved {
		if q.Namespace == p.Namespace {
			most = max(most, SharedTokens(q.Tokens, p.Tokens))
		}
	}
	return most
}

func furthestSnapshot(saved []prompt, p prompt) (most int) {
	for _, q := range saved {
		if q.Namespace == p.Namespace && SharedTokens(q.Tokens, p.Tokens) == len(q.Tokens) {
			most = max(most, len(q.Tokens))
		}
	}
	return most
}

// distinctBytes is the KV of every block that no other stored block contains.
func distinctBytes(saved []prompt) (total int64) {
	seen := map[string]bool{}
	for _, p := range saved {
		for start := 0; start < len(p.Tokens); start += 4 {
			upTo := p.cut(min(start+4, len(p.Tokens)))
			outgrown := len(upTo.Tokens)%4 != 0 && slices.ContainsFunc(saved, func(q prompt) bool {
				return len(q.Tokens) > len(upTo.Tokens) && longestShared([]prompt{q}, upTo) == len(upTo.Tokens)
			})
			if name := p.Namespace.Tenant + "/" + string(appendTokens(nil, upTo.Tokens)); !outgrown && !seen[name] {
				seen[name] = true
				total += int64((len(upTo.Tokens) - start) * p.tokenBytes)
			}
		}
	}
	return total
}

func heldBytes(t testing.TB, s *Store) (total int64) {
	holdings, err := s.List(ctx)
	must(t, err)
	for _, h := range holdings {
		total += h.Bytes
	}
	return total
}

func TestStoreGivesTheLongestSavedPrefixAndHoldsEachBlockOnce(t *testing.T) {
	for seed := range uint64(20) {
		random, s := rand.New(rand.NewPCG(seed, 1)), open(t, Options{Dir: memoryDir(t)})
		var saved []prompt
		for range 120 {
			p := randomEdit(random, saved)
			p.expect(t, s, longestShared(saved, p))
			saved = append(saved, p.save(t, s))
			p.expect(t, s, len(p.Tokens))
			switch random.IntN(40) {
			case 0:
				s = reopen(t, s)
			case 1:
				must(t, s.Compact(ctx))
			}
		}
		if got, want := heldBytes(t, s), distinctBytes(saved); got != want || s.Counters().Errors != 0 {
			t.Fatalf("seed %d: the store holds %d bytes, want %d (%+v)", seed, got, want, s.Counters())
		}
	}
}

func TestStoreGivesTheFurthestSnapshotThatIsAPrefix(t *testing.T) {
	for seed := range uint64(10) {
		random, s := rand.New(rand.NewPCG(seed, 2)), open(t, Options{Dir: memoryDir(t)})
		var saved []prompt
		for range 120 {
			p := randomEdit(random, saved)
			p.expectSnapshot(t, s, furthestSnapshot(saved, p))
			saved = append(saved, p.snapshot(t, s))
			p.expect(t, s, 0)
		}
	}
}

func TestTurnAsksOnlyForItsNewBlocks(t *testing.T) {
	s, p := open(t, Options{}), newPrompt(1, 18, 100)
	p.cut(10).save(t, s)
	var asked []int
	must(t, s.Save(ctx, p.Chain, func(i int) ([]byte, error) {
		asked = append(asked, i)
		return p.block(i)
	}))
	p.save(t, s).cut(13).save(t, s)
	if written := s.Counters().BytesWritten; !slices.Equal(asked, []int{2, 3, 4}) || written != 2000 {
		t.Fatalf("asked for blocks %v and wrote %d bytes", asked, written)
	}
}

func TestPayloadsOfManyPiecesComeBackWhole(t *testing.T) {
	s := open(t, Options{MaxSize: 128 << 20})
	p := newPrompt(1, 22, blocks.PieceBytes/2+3).save(t, s).snapshot(t, s).snapshot(t, s)
	if got, want := s.Counters().BytesWritten, int64(2*22*p.tokenBytes); got != want {
		t.Errorf("wrote %d bytes, want %d", got, want)
	}
	s = reopen(t, s)
	p.expect(t, s, 22)
	p.cut(22, 5).expectSnapshot(t, s, 22)
}

func TestTrimmedMatchLoadsOnlyItsBlocks(t *testing.T) {
	s := open(t, Options{})
	m := s.Match(newPrompt(1, 18, 10).save(t, s).Chain).First(4).From(2)
	var loaded []int
	_, err := s.Load(ctx, m, func(i int, _ []byte) error {
		loaded = append(loaded, i)
		return nil
	})
	if err != nil || m.Tokens != 16 || m.Bytes() != 80 || !slices.Equal(loaded, []int{2, 3}) {
		t.Fatalf("loaded blocks %v of %d tokens and %d bytes: %v", loaded, m.Tokens, m.Bytes(), err)
	}
}

func TestOtherNamespacesKVIsAMiss(t *testing.T) {
	s, p := open(t, Options{}), newPrompt(1, 10, 10)
	p.Namespace = Namespace{Fingerprint: "f", Tenant: "t", Salt: "s"}
	p.save(t, s).snapshot(t, s)
	for _, other := range []Namespace{{Fingerprint: "g", Tenant: "t", Salt: "s"}, {Fingerprint: "f", Tenant: "u", Salt: "s"}, {Fingerprint: "f", Tenant: "t"}, {Fingerprint: "f", Tenant: "ts"}, {Fingerprint: "ft", Salt: "s"}} {
		q := p
		q.Namespace = other
		q.expect(t, s, 0)
		q.expectSnapshot(t, s, 0)
	}
	p.Namespace.Label = "renamed"
	p.expect(t, s, 10)
}

func TestBlockUnderACollidingKeyIsAMiss(t *testing.T) {
	wanted := newPrompt(1, 4, 10)
	for name, other := range map[string]prompt{"other tokens": newPrompt(2, 4, 10), "other tenant": wanted.of("b")} {
		t.Run(name, func(t *testing.T) {
			s := open(t, Options{})
			forged := *s.blocks.Match(other.save(t, s).Sized())[0].Node()
			forged.Key = wanted.Namespace.Root().Child(blocks.KindBlock, wanted.Tokens).Key
			exclusively(t, s, func() {
				w, err := s.blocks.Writer(ctx)
				must(t, err)
				must(t, w.Commit(blocks.Batch{Chain: other.Sized(), Path: []uint64{forged.Key}, Nodes: []blocks.Pending{{Node: &forged}}, At: time.Now()}))
			})
			s = reopen(t, s)
			wanted.expect(t, s, 0)
			if s.Save(ctx, wanted.Chain, wanted.block) == nil {
				t.Error("a save replaced another chain's block")
			}
			other.expect(t, s, 4)
		})
	}
}

func TestOneNamespaceInTwoBlockLengthsStaysWhole(t *testing.T) {
	s, p := open(t, Options{}), newPrompt(1, 30, 10)
	for i, size := range []int{8, 4, 16, 2} {
		p.BlockTokens = size
		p.cut(15+5*i).save(t, s).expect(t, s, 15+5*i)
	}
	checkWhole(t, reopen(t, s))
}

func TestFailedSaveKeepsItsGoodPrefixAndNoHalfSnapshot(t *testing.T) {
	s, p := open(t, Options{MaxSize: 16 << 20}), newPrompt(1, 12, 10)
	broken := errors.New("the engine went away")
	err := s.Save(ctx, p.Chain, func(i int) ([]byte, error) {
		if i == 2 {
			return nil, broken
		}
		return p.block(i)
	})
	if !errors.Is(err, broken) {
		t.Fatalf("Save: %v", err)
	}
	p.expect(t, s, 8)
	if err := s.SaveSnapshot(ctx, p.Chain, 9<<20, strings.NewReader(strings.Repeat("x", 5<<20))); !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Fatalf("SaveSnapshot: %v", err)
	}
	p.expectSnapshot(t, s, 0)
	must(t, s.Compact(ctx))
	if size := s.blocks.File.Size(); size > 1<<20 {
		t.Errorf("the half snapshot still takes %d bytes", size)
	}
}

func TestRecentListsTheLatestChainsOfEachNamespace(t *testing.T) {
	s := open(t, Options{})
	first, second := newPrompt(1, 30, 10), newPrompt(2, 9, 10)
	first.cut(10).save(t, s)
	second.snapshot(t, s)
	first.save(t, s)
	other := first.of("b").save(t, s)
	s = reopen(t, s)
	if got := s.Namespaces("model"); !slices.Equal(got, []Namespace{other.Namespace, first.Namespace}) {
		t.Errorf("namespaces: %v", got)
	}
	got := s.Recent(first.Namespace, 5)
	if len(got) != 2 || !slices.Equal(got[0].Tokens, first.Tokens) || !slices.Equal(got[1].Tokens, second.Tokens) || got[0].BlockTokens != 4 {
		t.Errorf("chains: %v", got)
	}
}

func TestLoadDoesNotWaitForACommit(t *testing.T) {
	s := open(t, Options{})
	p := newPrompt(1, 8, 5000).save(t, s)
	exclusively(t, s, func() {
		file, err := s.blocks.File.Writable(ctx)
		must(t, err)
		must(t, file.Update(func(boltfile.Tx) error {
			p.expect(t, s, 8)
			return nil
		}))
	})
}

func TestLoadsBesideEvictionAndCompactionGetRightBytes(t *testing.T) {
	s := open(t, Options{Dir: memoryDir(t), MaxSize: 2 << 20, MaxAge: time.Hour})
	var users sync.WaitGroup
	for user := range 4 {
		users.Go(func() {
			for i := range 100 {
				p := newPrompt((i*7+user)%12, 10+i%30, 8000)
				p.restore(t, s)
				err := s.Save(ctx, p.Chain, p.block)
				if i%25 == 24 {
					err = errors.Join(err, s.Compact(ctx))
				}
				if err != nil {
					t.Error(err)
				}
			}
		})
	}
	users.Wait()
	if c := s.Counters(); c.Errors != 0 || c.BlocksEvicted == 0 || c.BytesRead == 0 {
		t.Errorf("%+v", c)
	}
}
