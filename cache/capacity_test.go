package cache

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"rekindle/cache/evict"
	"rekindle/cache/internal/blocks"
	"rekindle/cache/internal/boltfile"
)

// checkWhole fails on a node without its parent, a record or piece without its node, or a fault that bbolt finds.
func checkWhole(t testing.TB, s *Store) {
	t.Helper()
	check := func(tx boltfile.Tx) error {
		for err := range tx.Check() {
			t.Error(err)
		}
		var nodes, pieces int
		var cost, indexed int64
		err := blocks.EachNode(tx, func(n *blocks.Node) error {
			if n.Parent != n.Space && tx.Bucket([]byte("nodes")).Get(boltfile.Key(n.Parent)) == nil {
				t.Error("a block has lost its parent")
			}
			nodes, pieces, cost = nodes+1, pieces+len(n.Sums), cost+n.Cost()
			return nil
		})
		count := func(bucket string) (n int) {
			must(t, tx.Bucket([]byte(bucket)).ForEach(func(_, _ []byte) error { n++; return nil }))
			return n
		}
		for _, usage := range s.Usage() {
			indexed += usage.Bytes
		}
		if count("edges") != nodes || count("pieces") != pieces || count("staged") != 0 || cost != indexed {
			t.Errorf("%d nodes have %d edges, %d of %d pieces and %d of %d bytes indexed", nodes, count("edges"), count("pieces"), pieces, indexed, cost)
		}
		return err
	}
	must(t, s.budget.Prepare(ctx)) // which brings Usage up to date
	exclusively(t, s, func() { must(t, s.blocks.File.View(check)) })
}

func TestDirectoryStaysWithinItsSizeAndMostlyFull(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		size   int64
		policy string
	}{{MinSize, evict.LRU}, {4 << 20, evict.LRU}, {32 << 20, evict.LRU}, {MinSize, evict.Alive}, {32 << 20, evict.Alive}} {
		size := c.size
		t.Run(fmt.Sprint(size>>20, "MiB ", c.policy), func(t *testing.T) {
			random, s := rand.New(rand.NewPCG(uint64(size), 3)), open(t, Options{Dir: memoryDir(t), MaxSize: size, Eviction: c.policy})
			const saves = 200
			var held int64
			for i := range saves {
				p := newPrompt(i, 1+random.IntN(24), int(size>>(8+random.IntN(5))))
				if i%5 == 0 {
					p.snapshot(t, s).expectSnapshot(t, s, len(p.Tokens))
				} else {
					p.save(t, s).expect(t, s, len(p.Tokens))
				}
				s.History().Record(newRecord("a", fmt.Sprint(i)))
				if got := dirBytes(t, s.Dir()); got > size {
					t.Fatalf("after %d saves the directory has %d bytes", i, got)
				}
				if i >= saves/2 {
					held += heldBytes(t, s) / (saves / 2)
				}
			}
			checkWhole(t, s)
			t.Logf("KV is %d%% of the file's limit", 100*held/s.blocks.File.MaxSize)
			if c := s.Counters(); c.Errors+c.SavesDropped != 0 || held < s.blocks.File.MaxSize/4 {
				t.Errorf("holds %d bytes on average: %+v", held, c)
			}
		})
	}
}

func TestEvictionTakesTheEndOfTheChainUnusedLongest(t *testing.T) {
	for _, restart := range []bool{false, true} {
		s := open(t, Options{Quotas: map[string]int64{"": 1 << 20}})
		used, unused := newPrompt(1, 16, 25_000).save(t, s), newPrompt(2, 16, 25_000).save(t, s)
		used.expect(t, s, 16)
		if restart {
			s = reopen(t, s)
		}
		newPrompt(3, 12, 25_000).save(t, s).expect(t, s, 12)
		used.expect(t, s, 16)
		unused.expect(t, s, 8)
	}
}

func TestChainLargerThanTheStoreKeepsItsPrefix(t *testing.T) {
	s := open(t, Options{Dir: memoryDir(t), MaxSize: 4 << 20})
	p := newPrompt(1, 400, 25_000).save(t, s).save(t, s)
	if got := p.restore(t, s); got < 100 || dirBytes(t, s.Dir()) > 4<<20 || s.Counters().SavesDropped != 2 {
		t.Fatalf("kept %d tokens: %+v", got, s.Counters())
	}
	checkWhole(t, s)
}

func TestPayloadLargerThanTheStoreEvictsNothing(t *testing.T) {
	s := open(t, Options{MaxSize: 2 << 20})
	small := newPrompt(1, 8, 1000).save(t, s)
	newPrompt(2, 4, 1<<20).save(t, s).snapshot(t, s).expect(t, s, 0)
	small.expect(t, s, 8)
	if c := s.Counters(); c.SavesDropped != 2 || c.BlocksEvicted != 0 {
		t.Errorf("%+v", c)
	}
}

func TestTenantOverItsQuotaEvictsOnlyItsOwn(t *testing.T) {
	s := open(t, Options{Dir: memoryDir(t), Quotas: map[string]int64{"a": 1 << 20}})
	other := newPrompt(0, 40, 10_000).of("b").save(t, s)
	for i := range 10 {
		newPrompt(i, 40, 10_000).of("a").save(t, s).expect(t, s, 40)
	}
	other.expect(t, s, 40)
	if held := heldBytes(t, s) - 400_000; held > 1<<20 || held < 800_000 {
		t.Errorf("the tenant holds %d bytes", held)
	}
	s.SetQuotas(map[string]int64{"b": 100_000})
	eventually(t, "the new quota holds", func() bool { return s.Match(other.Chain).Tokens == 8 })
}

func TestUnusedEntriesExpire(t *testing.T) {
	s := open(t, Options{Dir: memoryDir(t), MaxAge: time.Second})
	idle, busy := newPrompt(1, 12, 10).save(t, s).snapshot(t, s), newPrompt(2, 12, 10).save(t, s)
	eventually(t, "the idle chain expires", func() bool {
		busy.expect(t, s, 12)
		return s.Match(idle.Chain).Tokens+s.MatchSnapshot(idle.Chain).Tokens == 0
	})
	eventually(t, "all expires", func() bool { return len(s.Namespaces("model")) == 0 })
	checkWhole(t, s)
}

func TestLoweredSizeShrinksTheDirectory(t *testing.T) {
	s := open(t, Options{Dir: memoryDir(t)})
	var last prompt
	for i := range 20 {
		last = newPrompt(i, 20, 25_000).save(t, s)
	}
	must(t, s.Close())
	s = open(t, Options{Dir: s.Dir(), MaxSize: 4 << 20})
	eventually(t, "the directory fits", func() bool { return dirBytes(t, s.Dir()) <= 4<<20 })
	last.expect(t, s, 20)
}

func TestASizeLoweredInUseShrinksTheDirectoryAndKeepsTheLatest(t *testing.T) {
	const lowered = 4 << 20
	s := open(t, Options{MaxSize: 32 << 20})
	var latest prompt
	for seed := range 16 {
		latest = newPrompt(seed, 256, 4<<10).save(t, s)
	}
	if s.SetMaxSize(64<<20) || s.SetMaxSize(MinSize) || !s.SetMaxSize(lowered) || s.Counters().MaxBytes != lowered {
		t.Fatalf("the size is now %d", s.Counters().MaxBytes)
	}
	eventually(t, "the directory shrinks", func() bool { return s.Counters().Bytes <= lowered })
	latest.expect(t, s, 256)
	newPrompt(99, 256, 4<<10).save(t, s).expect(t, s, 256)
}
