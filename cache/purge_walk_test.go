package cache

import (
	"bytes"
	"context"
	"io"
	"os"
	"slices"
	"testing"

	"rekindle/cache/internal/blocks"
	"rekindle/cache/internal/boltfile"
	"rekindle/cache/internal/origin"
)

func TestAConversationsPurgeReadsOnlyTheFirstBlockOfEachOther(t *testing.T) {
	s, system := open(t, Options{Dir: memoryDir(t)}), newChat(12)
	for i := range 5 {
		system.with(20+i, 400).save(t, s)
	}
	system.with(10, 10).ask(t, s, "mine", 11)
	read := 0
	must(t, s.budget.PurgeTrees(ctx, func(_ map[uint64]blocks.Namespace, tree blocks.Walker) ([]uint64, error) {
		disk := origin.Disk{Spaces: []uint64{system.Namespace.Root().Key}, Children: func(key uint64) ([]*blocks.Node, error) {
			children, err := tree.Children(key)
			read += len(children)
			return children, err
		}}
		local, _, err := s.origins.BeginPurge("mine").Choose(disk, nil, nil)
		if len(local) != 4 || read != 3+4+5 {
			t.Errorf("it read %d blocks and chose %d", read, len(local))
		}
		return nil, err
	}))
}

func TestAConversationIsFoundWhereItsTokensAreCutIntoOtherBlocks(t *testing.T) {
	for _, blockTokens := range []int{1, 3, 16} {
		s, system := open(t, Options{Dir: memoryDir(t)}), newChat(12)
		mine, other := system.with(10, 9).ask(t, s, "mine", 11).with(12, 40), system.with(20, 40)
		for _, c := range []*chat{&mine, &other} {
			c.Namespace.Fingerprint, c.BlockTokens = "another engine's", blockTokens
			c.save(t, s)
		}
		_, err := s.PurgeConversation(ctx, "mine")
		must(t, err)
		if mine.reach(s) > 21 || other.reach(s) != len(other.Tokens) {
			t.Errorf("in blocks of %d, %d of its tokens are left, and %d of the other's", blockTokens, mine.reach(s), other.reach(s))
		}
	}
}

func TestSavesCommitBetweenTheStepsOfALargePurge(t *testing.T) {
	s := open(t, Options{Dir: memoryDir(t)})
	large, small := newPrompt(1, 4*5000, 1).of("a"), newPrompt(9, 8, 100)
	must(t, s.Save(ctx, large.Chain, func(int) ([]byte, error) { return []byte("four"), nil }))
	// The purge asks its context between two steps. If it held the write lock then, the save would be dropped.
	left := len(large.Tokens)
	watching := watchedContext{ctx, func() {
		if tokens := s.Match(large.Chain).Tokens; tokens > 0 && tokens < left {
			left = tokens
			must(t, s.Save(ctx, small.Chain, small.block, DropIfBusy))
		}
	}}
	must(t, s.Purge(watching, new("a")))
	small.expect(t, s, 8)
	large.expect(t, s, 0)
	checkWhole(t, s)
}

type watchedContext struct {
	context.Context
	asked func()
}

func (c watchedContext) Err() error {
	c.asked()
	return nil
}

func TestAPurgeEndsOnlyItsOwnSnapshotsThatAreStreamingIn(t *testing.T) {
	for _, id := range []string{"mine", "other"} {
		s, system := open(t, Options{Dir: memoryDir(t), MaxSize: 16 << 20}), newChat(12)
		system.with(10, 7).ask(t, s, "mine", 11)
		system.with(20, 7).ask(t, s, "other", 21)
		p := system.cut(12, 7) // it ends within the first block after the shared path
		p.tokenBytes = 200_000
		system.snapshot(t, s)
		state := p.kv(0, len(p.Tokens))
		gap := readerFunc(func([]byte) (int, error) {
			_, err := s.PurgeConversation(ctx, "mine")
			if err != nil || bytes.Contains(readFile(t, kvPath(s)), state[1<<20:][:64]) != (id == "other") {
				t.Errorf("the pieces of %q fared wrongly, or the purge failed: %v", id, err)
			}
			return 0, io.EOF
		})
		source := io.MultiReader(bytes.NewReader(state[:len(state)-1]), gap, bytes.NewReader(state[len(state)-1:]))
		must(t, s.SaveSnapshot(ForRequest(ctx, id), p.Chain, int64(len(state)), source))
		if saved := s.MatchSnapshot(p.Chain).Tokens == 13; saved != (id == "other") || s.Counters().SavesDropped+s.Counters().Errors != 0 {
			t.Errorf("the snapshot of %q was saved: %v; %+v", id, saved, s.Counters())
		}
		checkWhole(t, s)
	}
}

// flipEdge flips a bit at some offset in the edge of one of c's blocks, in every copy.
func flipEdge(t *testing.T, s *Store, c Chain, block, offset int) {
	var edge []byte
	for i, st := range c.Steps(blocks.KindBlock) {
		if i == block {
			edge = slices.Concat(boltfile.Key(st.Parent.Key), []byte{byte(blocks.KindBlock)}, appendTokens(nil, st.Tokens), boltfile.Key(st.Self.Key))
		}
	}
	file := readFile(t, kvPath(s))
	f, err := os.OpenFile(kvPath(s), os.O_RDWR, 0)
	must(t, err)
	defer f.Close()
	if !bytes.Contains(file, edge) {
		t.Fatal("the file has no such edge")
	}
	for at := bytes.Index(file, edge); at >= 0; at = bytes.Index(file, edge) {
		file[at+offset] ^= 1
		_, err = f.WriteAt(file[at+offset:][:1], int64(at+offset))
		must(t, err)
	}
}

func TestADamagedEdgeHidesNothingFromAPurge(t *testing.T) {
	for name, purge := range map[string]func(*Store) error{
		"conversation": func(s *Store) error { _, err := s.PurgeConversation(ctx, "mine"); return err },
		"model":        func(s *Store) error { _, err := s.PurgeModel(ctx, "a model"); return err },
		"tenant":       func(s *Store) error { return s.Purge(ctx, new("")) },
	} {
		for _, block := range []int{0, 2, 3} {
			for i, offset := range []int{0, 7, 8, 12, 32} { // in its parent, its kind, its tokens and its child
				s, kept := open(t, Options{Dir: memoryDir(t)}), newPrompt(30, 20, 100).of("another")
				kept.Namespace.Fingerprint, kept.Namespace.Label = "another", "another"
				mine := newChat(6).with(10, 7).ask(t, s, "mine", 11)
				kept.save(t, s)
				if i%2 == 1 {
					s = reopen(t, s)
					must(t, s.budget.Prepare(ctx))
				}
				flipEdge(t, s, mine.Chain, block, offset)
				must(t, purge(s))
				if n := mine.traces(filesIn(t, s.Dir()), 1); n > 0 {
					t.Errorf("with byte %d of edge %d damaged, the %s's purge left %d tokens", offset, block, name, n)
				}
				kept.expect(t, s, 20)
				checkWhole(t, s)
			}
		}
	}
}

func TestAPurgeFindsAChainWhoseNamespaceWentWithTheLastSoundOne(t *testing.T) {
	for name, purge := range map[string]func(*Store) error{
		"model":  func(s *Store) error { _, err := s.PurgeModel(ctx, "a model"); return err },
		"tenant": func(s *Store) error { return s.Purge(ctx, new("a")) },
	} {
		s := open(t, Options{Dir: memoryDir(t)})
		sound, hidden := newPrompt(1, 3, 512).of("a").snapshot(t, s), newPrompt(2, 8, 512).of("a").save(t, s)
		flipEdge(t, s, hidden.Chain, 0, 7)
		must(t, s.RemoveSnapshots(ctx, sound.Chain, 3))
		err := purge(s) // the model is refused as unknown if the repair has dropped the chain already
		if n := (chat{prompt: hidden}).traces(filesIn(t, s.Dir()), 1); n > 0 {
			t.Errorf("the %s's purge left %d tokens: %v", name, n, err)
		}
	}
}

func TestPurgingAModelThatHasBeenEvictedErasesItsBytes(t *testing.T) {
	s := open(t, Options{Dir: memoryDir(t)})
	evicted := chat{prompt: newPrompt(1, 40, 5000).save(t, s)}
	s.SetQuotas(map[string]int64{"": 1})
	must(t, s.budget.Upkeep(ctx))
	before := evicted.traces(filesIn(t, s.Dir()), 1)
	_, err := s.PurgeModel(ctx, "a model")
	refused(t, err, "no model")
	if after := evicted.traces(filesIn(t, s.Dir()), 1); before == 0 || after > 0 {
		t.Errorf("the files had %d tokens, and have %d", before, after)
	}
}
